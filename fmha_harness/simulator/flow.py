"""What can be told of a kernel without running it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fmha_harness.simulator.ir import Module, Operation, symbol_of
from fmha_harness.simulator.memory import is_volatile

ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas")
_FROM_AN_INTEGER = -1


def used_values(operations: Iterable[Operation]) -> set[int]:
    return {value for operation in operations for value in operation.operands}


def is_spin_loop(operation: Operation, module: Module) -> bool:
    """Whether it waits for another program: its condition depends on what it reads with an atomic, or as
    volatile. A loop that takes tiles from a queue does too, but it has a matrix product and waits for nobody.
    """
    inner = list(operation.walk()) if operation.name == "scf.while" else []
    polled = {op.results[0] for op in inner if op.name in ATOMICS or is_volatile(op)}
    if not polled or any(op.name == "tt.dot" for op in inner):
        return False
    sources = _sources(inner, module)
    for op in inner[:-1]:
        for result in op.results:
            sources[result] |= used_values(op.walk())
    return bool(polled & _reached(sources, operation.regions[0][0].operations[-1].operands[:1]))


def written_parameters(module: Module) -> set[int] | None:
    """The positions of those that it may write through. None if it writes through a pointer made from an
    integer."""
    writes = [op.operands[0] for op in module.walk() if op.name in ("tt.store", *ATOMICS)]
    reached = _reached(_sources(module.walk(), module), writes)
    parameters = module.entry.regions[0][0].arguments
    return (
        None
        if _FROM_AN_INTEGER in reached
        else {at for at, value in enumerate(parameters) if value in reached}
    )


def _sources(operations: Iterable[Operation], module: Module) -> defaultdict[int, set[int]]:
    sources: defaultdict[int, set[int]] = defaultdict(set)
    for operation in operations:
        for targets, origins in _flows(operation, module):
            for target, origin in zip(targets, origins, strict=True):
                sources[target].add(origin)
    return sources


def _reached(sources: defaultdict[int, set[int]], values: list[int]) -> set[int]:
    waiting, reached = list(values), set(values)
    while waiting:
        new = sources[waiting.pop()] - reached
        reached |= new
        waiting += new
    return reached


def _flows(operation: Operation, module: Module) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """Pairs of lists: each value of the first may hold the pointer of its partner in the second."""
    name, results, operands = operation.name, operation.results, operation.operands
    entries = [region[0] for region in operation.regions]
    yielded = [block.operations[-1].operands if block.operations else [] for block in entries]
    if name == "scf.for" and results:
        yield from ((entries[0].arguments[1:], operands[3:]), (entries[0].arguments[1:], yielded[0]))
        yield results, entries[0].arguments[1:]
    elif name == "scf.while":
        yield from (
            (entries[0].arguments, operands),
            (entries[1].arguments, yielded[0][1:]),
            (results, yielded[0][1:]),
        )
        yield entries[0].arguments, yielded[1] if operands else []
    elif name == "scf.if" and results:
        yield from ((results, values) for values in yielded)
    elif name == "tt.call":
        callee = module.functions[symbol_of(operation)]
        yield callee.regions[0][0].arguments, operands
        yield from ((results, op.operands) for op in callee.walk() if op.name == "tt.return")
    elif name == "tt.func":
        blocks = {block.label: block for block in operation.regions[0]}
        for label, arguments in (target for op in operation.walk() for target in op.targets):
            yield blocks[label].arguments, arguments
    elif results and operation.type.is_pointer:
        pointers = [v for v, type in zip(operands, operation.operand_types, strict=True) if type.is_pointer]
        for origin in [_FROM_AN_INTEGER] if name in ("tt.int_to_ptr", "tt.load") else pointers:
            yield results, [origin] * len(results)
