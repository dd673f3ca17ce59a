"""The operations that work on a whole tile: changes of shape, matrix products, reductions and scans."""

from __future__ import annotations

import re
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from fmha_harness.simulator.arithmetic import Builder, Function, plain_function
from fmha_harness.simulator.ir import Operation
from fmha_harness.simulator.numbers import Array, is_narrow, rounding
from fmha_harness.simulator.values import Value, combined, dense, mapped, whole

Combine = Callable[[list[Array]], list[Array]]
"""From the left operands and then the right ones, with the programs along their last axis."""

_TF32_BITS = np.int32(-1 << 13)
_ASSOCIATIVE = ("addf", "addi", "maxnumf", "minnumf", "maximumf", "minimumf", "maxsi", "minsi", "ori", "andi")


def _axis(operation: Operation) -> int:
    return int(operation.attribute("axis") or 0) + 1


def _range(operation: Operation) -> Function:
    start, end = (int(operation.attribute(name) or 0) for name in ("start", "end"))
    values = np.arange(start, end, dtype=np.int32)[None]
    return lambda: values


def _indexed(index: tuple[Any, ...]) -> Function:
    return lambda value: value[index] if type(value) is np.ndarray else value.map(lambda part: part[index])


def _transpose(operation: Operation) -> Function:
    order = (0, *(int(axis) + 1 for axis in re.findall(r"array<i32: ([^>]*)>", operation.text)[0].split(",")))
    return lambda value: mapped(value, lambda part: part.transpose(order))


def _moving(move: Callable[[Operation, list[Array]], Array]) -> Builder:
    """For an operation that rearranges the elements of whole tiles."""

    def build(operation: Operation) -> Function:
        def on_arrays(arrays: list[Array]) -> Array:
            shape = (max(map(len, arrays)), *operation.operand_types[0].shape)
            return move(operation, [np.broadcast_to(array, shape) for array in arrays])

        return lambda *values: combined(values, on_arrays)

    return build


def _split(operation: Operation) -> Function:
    return lambda value: [mapped(value, itemgetter((..., half))) for half in (0, -1)]


def _gather(operation: Operation) -> Function:
    axis, (source, indices) = _axis(operation), operation.operand_types

    def gather(values: Value, at: Value) -> Array:
        chosen = whole(dense(at), indices.shape) % source.shape[axis - 1]
        return np.take_along_axis(whole(dense(values), source.shape), chosen, axis)

    return gather


def _select(operation: Operation) -> Function:
    axes = (..., *[None] * (len(operation.type.shape) - len(operation.operand_types[0].shape)))

    def select(condition: Array, chosen: Value, other: Value) -> Value:
        if (true := np.count_nonzero(condition)) in (0, condition.size):
            return chosen if true else other
        return combined((chosen, other), lambda arrays: np.where(condition[axes], *arrays))

    return select


def dot(operation: Operation, *, has_tf32: bool) -> Function:
    """Tensor cores that take tf32 cut off the lower bits of an fp32 operand.

    It sums in float64, and rounds once. In fp32, BLAS gives a row other last bits at another place in the
    tile. A GPU does not, so two programs that compute the same row would wrongly seem to write different
    values.
    """
    (left_type, right_type, _), element = operation.operand_types, operation.type.element
    precision = operation.attribute("inputPrecision") if left_type.element == "f32" else None
    sum_type = np.float64 if element == "f64" else np.float32
    round_result, to_bf16 = rounding(element), rounding("bf16")

    def product(left: Array, right: Array) -> Any:
        if precision == "tf32" and has_tf32:
            left, right = ((side.view(np.int32) & _TF32_BITS).view(np.float32) for side in (left, right))
        elif precision == "bf16x3":
            (a, a_low), (b, b_low) = ((high := to_bf16(side), to_bf16(side - high)) for side in (left, right))
            return _wide(a_low) @ _wide(b) + _wide(a) @ (_wide(b_low) + b)
        return _wide(left) @ _wide(right)

    def compute(left: Value, right: Value, addend: Value) -> Array:
        result = product(_matrix(dense(left), left_type.shape), _matrix(dense(right), right_type.shape))
        result = result.astype(np.int64 if left_type.is_integer else sum_type, copy=False)
        addend = dense(addend)
        if addend.size > 1 or addend.any():
            result = np.add(result, addend, out=result if len(result) >= len(addend) else None)
        return round_result(result)

    return compute


def _wide(values: Array) -> Array:
    return values.astype(np.float64, copy=False)


def _matrix(values: Array, shape: tuple[int, ...]) -> Array:
    return values if values.shape[1:] == shape else whole(values, shape).copy()


def reduction(operation: Operation) -> Callable[[Combine, list[Array]], list[Array]]:
    """Of `tt.reduce` or `tt.scan`."""
    axis, shape = _axis(operation), operation.operand_types[0].shape
    step = -1 if operation.attribute("reverse") == "true" else 1
    body, is_scan = operation.regions[0][0], operation.name == "tt.scan"
    first = body.operations[0]
    is_plain = (
        len(body.operations) == 2
        and first.name.partition(".")[2] in _ASSOCIATIVE
        and sorted(first.operands) == body.arguments
        and not (is_narrow(first.type.element) and first.name == "arith.addf")
        and first.type.element != "i1"
    )
    if is_plain and not is_scan:
        ufunc: Any = plain_function(first.name)
        wide = (
            np.float64 if first.name == "arith.addf" else None
        )  # as in `dot`, so that the order can't matter
        return lambda _, tiles: [np.asarray(ufunc.reduce(whole(tiles[0], shape), axis, wide), tiles[0].dtype)]

    def compute(combine: Combine, tiles: list[Array]) -> list[Array]:
        full = (max(map(len, tiles)), *shape)
        rows = [np.moveaxis(np.broadcast_to(tile, full), (axis, 0), (0, -1)) for tile in tiles]
        if is_scan:
            results = _scan(combine, [row[::step].copy() for row in rows])
            return [np.moveaxis(result[::step].copy(), (0, -1), (axis, 0)) for result in results]
        while len(rows[0]) > 1:
            rows = _combine(combine, [row[0::2] for row in rows], [row[1::2] for row in rows])
        return [np.moveaxis(row[0], -1, 0) for row in rows]

    return compute


def _scan(combine: Combine, rows: list[Array]) -> list[Array]:
    """Each round doubles the number of elements that a result covers."""
    for distance in (1 << power for power in range(len(rows[0]).bit_length() - 1)):
        results = _combine(combine, [row[:-distance] for row in rows], [row[distance:] for row in rows])
        rows = [
            np.concatenate([np.broadcast_to(row[:distance], (distance, *result.shape[1:])), result])
            for row, result in zip(rows, results, strict=True)
        ]
    return rows


def _combine(combine: Combine, left: list[Array], right: list[Array]) -> list[Array]:
    return list(np.broadcast_arrays(left[0], *combine([*left, *right]))[1:])


BUILDERS: dict[str, Builder] = {
    "tt.make_range": _range,
    "tt.splat": lambda operation: _indexed((..., *[None] * len(operation.type.shape))),
    "tt.unsplat": lambda operation: _indexed((..., *[0] * len(operation.operand_types[0].shape))),
    "tt.expand_dims": lambda operation: _indexed((*[slice(None)] * _axis(operation), None)),
    "tt.broadcast": lambda operation: lambda value: value,
    "tt.trans": _transpose,
    "tt.reshape": _moving(lambda operation, tiles: tiles[0].reshape(-1, *operation.type.shape)),
    "tt.join": _moving(lambda operation, tiles: np.stack(tiles, -1)),
    "tt.cat": _moving(lambda operation, tiles: np.concatenate(tiles, 1)),
    "tt.split": _split,
    "tt.gather": _gather,
    "arith.select": _select,
}
"""Their functions take any `Value`."""
