"""Which lines of a kernel have run, which masks have turned a lane off, and what comparisons gave."""

from __future__ import annotations

from dataclasses import dataclass, field

from fmha_harness.simulator.comparisons import Comparison, comparisons_of
from fmha_harness.simulator.ir import Block, Line, Module
from fmha_harness.simulator.launch import Launch

_MASK_POSITIONS = {"tt.load": 1, "tt.store": 2}


@dataclass
class Coverage:
    """Each statement is known by its first line."""

    statements: set[Line] = field(default_factory=set)
    ran: set[Line] = field(default_factory=set)
    masks: set[Line] = field(default_factory=set)
    """The loads and stores that have run with a mask."""
    false_masks: set[Line] = field(default_factory=set)
    compared: set[tuple[Comparison, bool]] = field(default_factory=set)


class KernelLines:
    """The lines of one specialization."""

    def __init__(self, module: Module, statements: dict[Line, Line], compiled: set[Line]) -> None:
        self._statements, self._all = statements, set(statements.values())
        self._lines: dict[Block, set[Line]] = {}
        self._masks: dict[Block, set[Line]] = {}
        for block in (block for op in module.walk() for region in op.regions for block in region):
            # A `yield` has the line of its `if` or `for`, which has run even if the block has not.
            operations = [operation for operation in block.operations if operation.name != "scf.yield"]
            self._lines[block] = {
                statements[line] for op in operations for line in op.lines if line in statements
            }
            masked = (
                op for op in operations if len(op.operands) > _MASK_POSITIONS.get(op.name, len(op.operands))
            )
            self._masks[block] = {
                statements[op.lines[0]] for op in masked if op.lines and op.lines[0] in statements
            }
        self._comparisons = comparisons_of(module)
        # A statement that left no operation was worked out by the compiler.
        self._folded = (compiled & self._all).difference(*self._lines.values())

    def add(self, launch: Launch, coverage: Coverage) -> None:
        coverage.statements |= self._all
        coverage.ran |= self._folded
        for block in launch.blocks_run:
            coverage.ran |= self._lines[block]
            coverage.masks |= self._masks[block]
        for holds, operations in zip((False, True), launch.compared, strict=True):
            coverage.compared.update(
                (self._comparisons[op], holds) for op in self._comparisons.keys() & operations
            )
        lines = (operation.lines[0] for operation in launch.false_masks if operation.lines)
        coverage.false_masks.update(self._statements[line] for line in lines if line in self._statements)
