"""Arithmetic on pointers and on the integers that become their offsets. Its functions take and give a
`Sum`."""

from __future__ import annotations

from typing import Any

import numpy as np

from fmha_harness.simulator import arithmetic
from fmha_harness.simulator.arithmetic import Function
from fmha_harness.simulator.errors import NotSimulated
from fmha_harness.simulator.ir import Operation
from fmha_harness.simulator.numbers import Array, size_of
from fmha_harness.simulator.values import Sum, Value, dense, lost_by, terms_of, with_terms

_LEAST_LAZY_TILE = 256
_MAY_WRAP = ("arith.addi", "arith.subi", "arith.muli", "arith.shli")
_RESIZING = ("arith.extsi", "arith.extui", "arith.trunci")


def build(operation: Operation, *, follows_wraps: bool) -> Function | None:
    """None for any other operation. `follows_wraps` notes in each result how far it is from the exact one."""
    name = operation.name
    if name == "tt.addptr":
        return _advance
    if name == "tt.ptr_to_int":
        size = size_of(operation.operand_types[0].element)
        return lambda pointer: dense(pointer) * size
    if name == "tt.int_to_ptr":
        return lambda address: _resized(Sum((dense(address),)), 1, operation)
    if name == "tt.bitcast" and operation.type.is_pointer:
        return lambda pointer: _resized(pointer, size_of(operation.operand_types[0].element), operation)
    if name == "ub.poison" and operation.type.is_pointer:
        return lambda: Sum((np.zeros((1,) * (1 + len(operation.type.shape)), np.int64),))
    if follows_wraps and name in (*_MAY_WRAP, *_RESIZING) and operation.operand_types[0].element != "i1":
        return _following_wraps(operation)
    if name == "arith.addi" and len(operation.type.shape) > 1 and operation.type.size >= _LEAST_LAZY_TILE:
        return None if operation.type.element not in ("i32", "i64") else _add_lazily
    return None


def _advance(pointer: Sum, offset: Value) -> Sum:
    lost, more = pointer.lost, lost_by(offset)
    if more is not None:
        lost = more if lost is None else lost + more
    wide = tuple(term.astype(np.int64, copy=False) for term in terms_of(offset))
    return Sum(with_terms(pointer.terms, wide), pointer.origin, lost)


def _add_lazily(left: Value, right: Value) -> Value:
    terms = with_terms(terms_of(left), terms_of(right))
    return terms[0] if len(terms) == 1 else Sum(terms)


def _resized(pointer: Sum, size: int, operation: Operation) -> Sum:
    """The same addresses, counted in elements of the operation's type."""
    new_size = size_of(operation.type.element)
    if size >= new_size:
        return pointer.map(lambda term: term * (size // new_size))
    addresses = dense(pointer)
    if (addresses % (new_size // size)).any():
        raise NotSimulated(f"a pointer that is not aligned to its {new_size}-byte elements")
    return Sum((addresses // (new_size // size),), pointer.origin, pointer.lost)


def _following_wraps(operation: Operation) -> Function:
    actual = arithmetic.BUILDERS[operation.name](operation)
    exactly: Any = arithmetic.plain_function(operation.name) if operation.name in _MAY_WRAP else np.positive

    def compute(*operands: Value) -> Value:
        result = actual(*map(dense, operands))
        if operation.name == "arith.extui" and lost_by(operands[0]) is None:
            return result  # type: ignore[no-any-return]
        lost = exactly(*map(_exact, operands)) - result
        return Sum((result,), lost=lost) if lost.any() else result

    return compute


def _exact(value: Value) -> Array:
    wide, lost = dense(value).astype(np.int64), lost_by(value)
    return wide if lost is None else wide + lost
