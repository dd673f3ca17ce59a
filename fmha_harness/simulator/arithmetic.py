"""The operations that work element by element.

Each entry of `BUILDERS` takes an operation, and returns the function that computes its result from arrays.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from fmha_harness.simulator.errors import NotSimulated
from fmha_harness.simulator.ir import Operation
from fmha_harness.simulator.numbers import (
    BITS,
    Array,
    as_tensor,
    decode,
    encode,
    held_as,
    is_narrow,
    round_towards_zero,
    rounding,
    size_of,
    unsigned,
)

Function = Callable[..., Any]
Builder = Callable[[Operation], Function]

_LEAST_FOR_TORCH = 256
"""From this many elements in a tile, torch's exp2 makes up for the cost of calling it."""


def _by_torch(function: Function) -> Function:
    return lambda *operands: function(*map(as_tensor, operands)).numpy()


def _as_unsigned(function: Function) -> Function:
    return lambda left, right: function(unsigned(left), unsigned(right)).view(left.dtype)


def _divide(left: Array, right: Array) -> Any:
    """Towards zero, as in C."""
    return (left - np.fmod(left, right)) // right


def _multiply_high(left: Array, right: Array) -> Any:
    wide = np.uint64 if left.itemsize < 8 else object
    bits: Any = np.array(8 * left.itemsize).astype(wide)
    return (left.astype(wide) * right.astype(wide) >> bits).astype(left.dtype)


def _multiply_add(left: Array, right: Array, addend: Array) -> Any:
    return (left.astype(np.float64) * right + addend).astype(left.dtype)


_MATH: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "cbrt", "hypot")},
    **{
        name: getattr(np, name)
        for name in ("floor", "ceil", "trunc", "rint", "fmod", "fmax", "fmin", "ldexp")
    },
    **{
        name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "signbit", "copysign", "nextafter")
    },
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2", "asinh", "atanh")},
    **{name: _by_torch(getattr(torch, name)) for name in ("erf", "erfc", "erfinv", "lgamma")},
    **dict.fromkeys(("abs", "absf", "absi", "fabs", "llabs"), np.abs),
    **dict.fromkeys(("pow", "powf", "powi"), np.power),
    **dict.fromkeys(("nearbyint", "llrint", "float2int"), np.rint),
    **dict.fromkeys(("div", "fdiv", "fdivide"), np.divide),
    **dict.fromkeys(("round", "llround"), lambda x: np.trunc(x + np.copysign(np.float64(0.5), x))),
    **dict.fromkeys(("rcp", "frcp"), np.reciprocal),
    **dict.fromkeys(("rsqrt", "frsqrt"), lambda x: 1 / np.sqrt(x)),
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fsqrt": np.sqrt,
    "finite": np.isfinite,
    "exp10": lambda x: np.power(10, x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "fma": _multiply_add,
}
"""By their names in the `math` dialect and in libdevice. None has the hardware's own error."""
_LIBRARY_NAME = re.compile(
    r"(?:__nv_|__ocml_|__triton_hip_|llvm\.)(?:fast_)?(\w+?)(?:_rn|[_.]f(?:16|32|64))?"
)
_PLAIN: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _divide,
    "arith.remf": np.fmod,
    "arith.remsi": np.fmod,
    "arith.negf": np.negative,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.maxnumf": np.fmax,
    "arith.maximumf": np.maximum,
    "arith.maxsi": np.maximum,
    "arith.minnumf": np.fmin,
    "arith.minimumf": np.minimum,
    "arith.minsi": np.minimum,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    "tt.mulhiui": _as_unsigned(_multiply_high),
    "arith.ceildivsi": lambda left, right: -(-left // right),
    "arith.divui": _as_unsigned(np.floor_divide),
    "arith.remui": _as_unsigned(np.remainder),
    "arith.shrui": _as_unsigned(np.right_shift),
    "arith.maxui": _as_unsigned(np.maximum),
    "arith.minui": _as_unsigned(np.minimum),
    **{f"math.{name}": function for name, function in _MATH.items()},
}
_OF_BITS = {"arith.addi": np.bitwise_xor, "arith.subi": np.bitwise_xor, "arith.muli": np.bitwise_and}
"""Integers of one bit wrap too."""
_RELATIONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def plain_function(name: str) -> Function:
    """Of an operation such as `arith.addf`, without the rounding to a narrow type."""
    return _PLAIN[name]


def _rounded(function: Function, element: str) -> Function:
    round_result = rounding(element)
    return lambda *operands: round_result(function(*operands))


def _plain(operation: Operation) -> Function:
    function, element = _PLAIN[operation.name], operation.type.element
    if element == "i1":
        return _OF_BITS.get(operation.name, function)
    if function is np.exp2 and operation.type.size >= _LEAST_FOR_TORCH:
        function = _by_torch(torch.exp2)
    return _rounded(function, element) if is_narrow(element) else function


def _library_call(operation: Operation) -> Function:
    symbol = operation.attribute("symbol") or ""
    name = found[1] if (found := _LIBRARY_NAME.fullmatch(symbol)) else ""
    if not (
        function := _MATH.get(name) or _MATH.get(name.removesuffix("f")) or _MATH.get(name.removesuffix("d"))
    ):
        raise NotSimulated(f"the library function {symbol}")
    return _rounded(function, operation.type.element)


def _compare_integers(operation: Operation) -> Function:
    predicate = operation.text.split()[0].rstrip(",")
    relation = _RELATIONS[predicate[-2:]]
    if predicate[0] == "u":
        return lambda left, right: relation(unsigned(left), unsigned(right))
    return relation


def _compare_floats(operation: Operation) -> Function:
    """An ordered comparison is false of a NaN, and an unordered one true."""
    predicate = operation.text.split()[0].rstrip(",")

    def ordered(relation: str) -> Function:
        if relation == "rd":
            return lambda left, right: (left == left) & (right == right)
        return (
            (lambda left, right: (left < right) | (left > right))
            if relation == "ne"
            else _RELATIONS[relation]
        )

    if predicate[0] == "o":
        return ordered(predicate[1:])
    opposite = ordered(_OPPOSITES.get(predicate[1:], "rd"))
    return lambda left, right: ~opposite(left, right)


def _constant(operation: Operation) -> Function:
    element, text = (
        operation.type.element,
        re.findall(r"^ (?:\{.*\} )?(?:dense<)?([^ >]+)", operation.text)[0],
    )
    if text.startswith(("[", '"')):
        raise NotSimulated("a constant whose elements differ")
    if text.startswith("0x"):
        value = decode(np.array([int(text, 16)], np.uint64).astype(BITS[size_of(element)]), element)
    elif operation.type.is_integer:
        value = np.array([text == "true" if text.isalpha() else int(text)]).astype(held_as(element))
    else:
        value = np.array([float(text)], held_as(element))
        value = rounding(element)(value) if np.isfinite(value[0]) else value
    value = value.reshape((1,) * (1 + len(operation.type.shape)))
    return lambda: value


def _undefined(operation: Operation) -> Function:
    value = np.zeros((1,) * (1 + len(operation.type.shape)), held_as(operation.type.element))
    return lambda: value


def _clamp(operation: Operation) -> Function:
    keeps_nan = operation.attribute("propagateNan") == "all"
    raised, lowered = (np.maximum, np.minimum) if keeps_nan else (np.fmax, np.fmin)
    return lambda values, least, most: lowered(raised(values, least), most)


def _convert_floats(operation: Operation) -> Function:
    source, target = operation.operand_types[0].element, operation.type.element
    if operation.attribute("rounding") == "rtz":
        return partial(round_towards_zero, element=target)
    return rounding("f32" if size_of(source) < size_of(target) <= 4 else target)


def _convert_integers(operation: Operation) -> Function:
    """To integers of another width, or to floats."""
    element = operation.type.element
    dtype, is_unsigned = held_as(element), "ui" in operation.name

    def convert(values: Array) -> Array:
        if values.dtype == np.bool_ and not is_unsigned:
            values = -values.astype(np.int8)
        return (values & 1 if element == "i1" else unsigned(values) if is_unsigned else values).astype(dtype)

    return _rounded(convert, element) if is_narrow(element) else convert


def _float_to_integer(operation: Operation) -> Function:
    """As on a GPU, it saturates, and NaN gives 0. Narrow integers are cut from wider ones."""
    dtype, size = held_as(operation.type.element), max(size_of(operation.type.element), 2)
    wide = np.dtype(f"{'u' if operation.name.endswith('ui') else 'i'}{size}")
    least, most = float(np.iinfo(wide).min), np.nextafter(np.iinfo(wide).max + 1.0, 0)
    return lambda values: (
        np.nan_to_num(values.astype(np.float64)).clip(least, most).astype(wide).astype(dtype)
    )


def _bitcast(operation: Operation) -> Function:
    source, target = operation.operand_types[0].element, operation.type.element
    return lambda values: decode(encode(values, source), target)


BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys(("arith.extf", "arith.truncf", "tt.fp_to_fp"), _convert_floats),
    **dict.fromkeys(("arith.extsi", "arith.extui", "arith.trunci"), _convert_integers),
    **dict.fromkeys(("arith.sitofp", "arith.uitofp"), _convert_integers),
    **dict.fromkeys(("arith.fptosi", "arith.fptoui"), _float_to_integer),
    **dict.fromkeys(("arith.bitcast", "tt.bitcast"), _bitcast),
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.constant": _constant,
    "ub.poison": _undefined,
    "tt.clampf": _clamp,
    "tt.extern_elementwise": _library_call,
}
