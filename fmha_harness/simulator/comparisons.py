"""The comparisons of integers in a kernel that depend on its arguments, with the constants in each."""

from __future__ import annotations

from typing import NamedTuple

from fmha_harness.simulator.arithmetic import BUILDERS
from fmha_harness.simulator.errors import NotSimulated
from fmha_harness.simulator.ir import Line, Module, Operation

_DEPTH = 6
"""How many operations back a constant still counts as part of a comparison."""
_MOST_CONSTANTS = 3
_LOOKED_THROUGH = ("arith.", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.make_range")


class Comparison(NamedTuple):
    line: Line
    relation: str
    """Such as `slt`."""
    constants: tuple[int, ...]
    """The nearest first, without 0 and 1."""


def comparisons_of(module: Module) -> dict[Operation, Comparison]:
    makers = {result: operation for operation in module.walk() for result in operation.results}
    found = {}
    for operation in (op for op in module.walk() if op.name == "arith.cmpi" and op.lines):
        constants, values, varies = list[int](), operation.operands, False
        for _ in range(_DEPTH):
            sources = [makers.get(value) for value in values]
            known = [op for op in sources if op and op.name.startswith(_LOOKED_THROUGH)]
            varies |= len(known) < len(sources)
            constants += (_value(op) for op in known if op.name == "arith.constant" and op.type.is_integer)
            values = [value for op in known for value in op.operands]
        if varies or values:
            telling = tuple(dict.fromkeys(value for value in constants if value > 1))[:_MOST_CONSTANTS]
            found[operation] = Comparison(operation.lines[0], operation.text.split()[0].rstrip(","), telling)
    return found


def _value(constant: Operation) -> int:
    try:
        return abs(int(BUILDERS[constant.name](constant)().item()))
    except NotSimulated:
        return 0
