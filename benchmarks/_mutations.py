"""Mechanical changes to a Triton kernel, made in the IR that the simulated GPU runs.

Changing the IR spares a compilation for each mutant and each specialization. An operation is known by its
source lines, its name and its turn among those that share both, so a mutant has the same change in every
specialization that has the operation.
"""

import copy
import re
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from itertools import combinations, count
from typing import NamedTuple
from unittest.mock import patch

from fmha_harness.simulator.grid import GridRunner
from fmha_harness.simulator.ir import Block, Module, Operation

OPERATOR, BOUND, MASK, RESCALE, STRIDES, TYPE = FAMILIES = (
    "swap an operator",
    "move a bound by one",
    "drop a mask",
    "drop a rescale",
    "exchange two strides",
    "narrow a type",
)
_PAIRS = ("addi subi", "addf subf", "mulf divf", "divsi remsi", "maxnumf minnumf", "maxsi minsi", "andi ori")
_OTHER_OPERATOR = {
    f"arith.{one}": f"arith.{other}" for a, b in map(str.split, _PAIRS) for one, other in ((a, b), (b, a))
} | {"arith.muli": "arith.addi", "math.exp": "math.exp2", "math.exp2": "math.exp", "math.log": "math.log2"}
_BOUNDED = {"arith.cmpi": (1,), "arith.minsi": (0, 1), "arith.maxsi": (0, 1), "scf.for": (0, 1)}
"""The operands that are bounds."""
_NARROWER = {"i64": ("i32",), "i32": ("i16",), "f32": ("f16", "bf16")}
_WORTH_NARROWING = re.compile(r"arith\.(add|sub|mul|div|maxnum|extsi)|math\.exp|tt\.(dot|reduce)$")
_values = count(1 << 30)


class Mutant(NamedTuple):
    family: str
    site: str
    """An operation, or for strides the kernel's function."""
    change: str


def _inserted(block, before, name, text, operands, operand_types, type):
    operation = Operation(name, text, [next(_values)], operands, result_types=[type])
    operation.operand_types, operation.lines = operand_types, before.lines
    block.operations.insert(block.operations.index(before), operation)
    return operation.results[0]


def _rename(name, block, operation):
    operation.name = name


def _move(at, by, block, operation):
    type = operation.operand_types[at]
    step = _inserted(block, operation, "arith.constant", f" {by}", [], [], type)
    operands = [operation.operands[at], step]
    operation.operands[at] = _inserted(block, operation, "arith.addi", "", operands, [type, type], type)


def _keep(at, block, operation):
    """The result is that operand."""
    bit = operation.type._replace(element="i1", shape=(), is_pointer=False)
    true = _inserted(block, operation, "arith.constant", " true", [], [], bit)
    operation.name, operation.operands = "arith.select", [true, *[operation.operands[at]] * 2]
    operation.operand_types = [bit, operation.type, operation.type]


def _unmask(at, block, operation):
    del operation.operands[at:], operation.operand_types[at:]


def _narrow(element, block, operation):
    wide, [result] = operation.type, operation.results
    narrow, after = wide._replace(element=element), block.operations[block.operations.index(operation) + 1]
    cut, widen = ("arith.trunci", "arith.extsi") if wide.is_integer else ("arith.truncf", "arith.extf")
    operation.results = [next(_values)]
    value = _inserted(block, after, cut, "", operation.results, [wide], narrow)
    _inserted(block, after, widen, "", [value], [narrow], wide)
    block.operations[block.operations.index(after) - 1].results = [result]


def _edits(operation):
    """By family and description."""
    name, is_bit = operation.name, operation.results and operation.type.element == "i1"
    if name in _OTHER_OPERATOR:
        yield OPERATOR, f"to {_OTHER_OPERATOR[name]}", partial(_rename, _OTHER_OPERATOR[name])
    for at in _BOUNDED.get(name, ()):
        yield from ((BOUND, f"operand {at} {by:+}", partial(_move, at, by)) for by in (1, -1))
    if (at := {"tt.load": 1, "tt.store": 2}.get(name)) and len(operation.operands) > at:
        yield MASK, "unmasked", partial(_unmask, at)
    for at in (1, 2) if name == "arith.select" else (0, 1) if name == "arith.andi" and is_bit else ():
        yield MASK, f"only operand {at}", partial(_keep, at)
    if name in ("arith.mulf", "arith.divf", "arith.subf"):
        for at in (0, 1) if name == "arith.mulf" else (0,):
            yield RESCALE, f"only operand {at}", partial(_keep, at)
    if _WORTH_NARROWING.match(name) and len(operation.results) == 1:
        for element in _NARROWER.get(operation.type.element, ()):
            yield TYPE, f"through {element}", partial(_narrow, element)


def _sites(module):
    turns, found = Counter(), {}
    for owner in module.walk():
        for block in (block for region in owner.regions for block in region):
            for operation in (operation for operation in block.operations if operation.lines):
                turns[place := f"{operation.place} {operation.name}"] += 1
                found[f"{place} #{turns[place]}"] = block, operation
    return found


def _copied(operation):
    other = copy.copy(operation)
    other.operands, other.operand_types = list(operation.operands), list(operation.operand_types)
    other.regions = [
        [Block(block.label, block.arguments, [*map(_copied, block.operations)]) for block in region]
        for region in operation.regions
    ]
    return other


@cache
def _mutants_by_block(module_runner):
    found = {}
    for site, (block, operation) in _sites(module_runner._module).items():
        found.setdefault(block, set()).update(Mutant(f, site, text) for f, text, _ in _edits(operation))
    return found


def _exchanges(function, arguments):
    """Of strides that stand side by side, or that are the same axis of two tensors."""
    strides = [name for name, _ in arguments if "stride" in name]
    for (at, one), (other_at, other) in combinations(enumerate(strides), 2):
        if other_at == at + 1 or one[-1] == other[-1]:
            yield Mutant(STRIDES, function, f"{one} {other}")


def _function_of(runner):
    return re.findall(r"@(\w+)", runner._module.entry.text)[0]


@contextmanager
def noting_mutants():
    """Gives a set, which gains those whose operation the kernel runs."""
    reached, original = set(), GridRunner.run

    def run(runner, grid, arguments, known, resident, finished):
        def note(launch):
            reached.update(*(_mutants_by_block(runner).get(block, ()) for block in launch.blocks_run))

        reached.update(_exchanges(_function_of(runner), arguments))
        original(runner, grid, arguments, known, resident, note)

    with patch.object(GridRunner, "run", run):
        yield reached


def mutated(mutant):
    """Gives a context manager, which may be entered many times. Within it the kernel is this mutant."""
    original = GridRunner.run

    @cache
    def changed(runner):
        if not any(mutant in some for some in _mutants_by_block(runner).values()):
            return runner
        old = runner._module
        functions = {name: _copied(function) for name, function in old.functions.items()}
        entry = next(functions[name] for name in functions if old.functions[name] is old.entry)
        module = Module(functions, entry, old.parameters)
        block, operation = _sites(module)[mutant.site]
        [edit] = [edit for *words, edit in _edits(operation) if words == [mutant.family, mutant.change]]
        edit(block, operation)
        return GridRunner(module, has_tf32=True)

    def run(runner, grid, arguments, known, resident, finished):
        values = dict(arguments)
        if mutant.site == _function_of(runner) and values.keys() >= set(pair := mutant.change.split()):
            other = dict((pair, pair[::-1]))
            arguments = [(name, values[other[name]] if name in other else value) for name, value in arguments]
        original(changed(runner), grid, arguments, known, resident, lambda launch: None)

    return patch.object(GridRunner, "run", run)
