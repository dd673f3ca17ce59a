"""Reads a module of Triton's IR, TTIR, into plain objects.

The structure, attributes and source lines come from its text, which has one operation on each line. The types
come from the module itself, since each operation prints its own in a different way.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, NamedTuple

_NAME = re.compile(r"%[\w$.\-]+(?:#\d+)?")
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_LOCATION = re.compile(r" loc\((#loc\d*|unknown)\)$")
_BRANCH = re.compile(r"(\^\w+)(?:\(([^:]*):)?")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?(\w+)")


class Type(NamedTuple):
    element: str
    """Such as `f16` or `i32`. For a pointer, what it points to."""
    shape: tuple[int, ...] = ()
    is_pointer: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_integer(self) -> bool:
        return self.element[0] == "i" and not self.is_pointer


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


@dataclass(eq=False)
class Operation:
    """Values are known by numbers, which are unique in their module."""

    name: str
    text: str
    """What follows the name."""
    results: list[int]
    operands: list[int]
    regions: list[list[Block]] = field(default_factory=list)
    targets: list[tuple[str, list[int]]] = field(default_factory=list)
    """Of a branch: the label of each block that it may go to, with that block's arguments."""
    result_types: list[Type] = field(default_factory=list)
    operand_types: list[Type] = field(default_factory=list)
    lines: tuple[Line, ...] = ()
    """Its line in the kernel's source, and then those of the calls that led there."""

    @property
    def type(self) -> Type:
        return self.result_types[0]

    @property
    def place(self) -> str:
        return ", called from ".join(map(str, self.lines[:3])) or "an unknown line"

    def attribute(self, name: str) -> str | None:
        found = re.search(rf'\b{name} = "?([\w.\-]+)', self.text)
        return found and found[1]

    def walk(self) -> Iterator[Operation]:
        """The operations within it, and last itself."""
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield from operation.walk()
        yield self


@dataclass(eq=False)
class Block:
    label: str = ""
    arguments: list[int] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


class Module(NamedTuple):
    functions: dict[str, Operation]
    entry: Operation
    parameters: list[Type]

    def walk(self) -> Iterator[Operation]:
        return (operation for function in self.functions.values() for operation in function.walk())


def read_module(module: Any, library: str) -> Module:
    """Lines of the files under `library`, which is Triton's own folder, are left out."""
    root = _Parser(module.str(), library).parse()
    theirs: list[Any] = []
    module.walk(theirs.append)
    # The text leaves out a `yield` of nothing.
    typed = (op for op in theirs if op.get_name() != "scf.yield" or op.get_num_operands())
    for ours, op in zip(
        (op for op in root.walk() if op.name != "scf.yield" or op.operands), typed, strict=True
    ):
        ours.result_types = [_type(str(op.get_result(i).get_type())) for i in range(op.get_num_results())]
        ours.operand_types = [_type(str(op.get_operand(i).get_type())) for i in range(op.get_num_operands())]
    functions = {symbol_of(function): function for function in root.regions[0][0].operations}
    entry = next(function for function in functions.values() if function.text.startswith(" public"))
    return Module(functions, entry, [*map(_type, re.findall(r"%[^ :]+: (\S+)", _STRING.sub("", entry.text)))])


def symbol_of(operation: Operation) -> str:
    """The function that it defines or calls."""
    return re.findall(r'@("[^"]*"|[^(]+)', operation.text)[0]  # type: ignore[no-any-return]


@cache
def _type(text: str) -> Type:
    found = _TYPE.match(text)
    if not found:
        return Type(text)
    return Type(found[3], tuple(map(int, (found[1] or "").split("x")[:-1])), bool(found[2]))


class _Parser:
    def __init__(self, text: str, library: str) -> None:
        lines = [line.strip() for line in text.splitlines()]
        self._locations = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
        self._lines = iter(line for line in lines if line and line[0] != "#")
        self._library = library
        self._numbers: dict[str, int] = {}
        self._used_early: set[str] = set()
        self._counter = count()

    def parse(self) -> Operation:
        return self._operation(next(self._lines))

    def _operation(self, line: str) -> Operation:
        found = _OPERATION.match(line)
        assert found, line
        results, name, text = found.groups()
        bare = _STRING.sub("", text)
        names, arguments = _NAME.findall(bare), []
        if name == "tt.func":
            self._numbers, names, arguments = {}, [], names
        elif name in ("scf.for", "scf.while"):  # `%argument = %operand`
            arguments = re.findall(rf"({_NAME.pattern}) = ", bare)
            names = _NAME.findall(re.sub(rf"{_NAME.pattern} = ", "", bare))
        operation = Operation(name, text, [], [*map(self._use, names)])
        if name.startswith("cf."):
            operation.targets = [
                (label, [*map(self._use, _NAME.findall(given))]) for label, given in _BRANCH.findall(bare)
            ]
        while line.endswith("{"):
            line, arguments = self._region(operation, arguments), []
        if location := _LOCATION.search(line):
            operation.lines = tuple(dict.fromkeys(self._resolve(location[1])))
        for result in (results or "").split(", ") if results else ():
            stem, _, many = result.partition(":")
            operation.results += map(
                self._define, [f"{stem}#{i}" for i in range(int(many))] if many else [stem]
            )
        return operation

    def _region(self, owner: Operation, arguments: list[str]) -> str:
        """Returns the line that closes it."""
        blocks = [Block("", [*map(self._define, arguments)])]
        while not (line := next(self._lines)).startswith("}"):
            if line[0] != "^":
                blocks[-1].operations.append(self._operation(line))
                continue
            if not blocks[-1].operations:
                blocks.pop()
            names = _NAME.findall(_STRING.sub("", line))
            blocks.append(Block(re.split(r"[(:]", line)[0], [*map(self._define, names)]))
        owner.regions.append(blocks)
        return line

    def _define(self, name: str) -> int:
        if name in self._used_early:
            self._used_early.remove(name)
        else:
            self._numbers[name] = next(self._counter)
        return self._numbers[name]

    def _use(self, name: str) -> int:
        if name not in self._numbers:  # a block may be printed before the one that defines the value
            self._numbers[name] = next(self._counter)
            self._used_early.add(name)
        return self._numbers[name]

    def _resolve(self, alias: str) -> Iterator[Line]:
        text = self._locations.get(alias, "")
        if found := re.match(r'loc\("(.*)":(\d+):\d+', text):
            escaped = re.sub(rb"\\(\w\w|\\)", _unescape, found[1].encode())
            if not (file := os.fsdecode(escaped)).startswith(self._library):
                yield Line(file, int(found[2]))
        for inner in re.findall(r"#loc\d*", _STRING.sub("", text)):
            yield from self._resolve(inner)


def _unescape(found: re.Match[bytes]) -> bytes:
    return b"\\" if found[1] == b"\\" else bytes.fromhex(found[1].decode())
