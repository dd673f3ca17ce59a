"""How an option is declared once, and then offered by pytest, the command line and Python.

An option is a field of a dataclass, annotated with an `Option`. Named `cpu_budget`, it is that keyword in
Python, `--cpu-budget` on the command line and `--fmha-cpu-budget` in pytest.
"""

import dataclasses
import math
import os
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fmha_harness.errors import HarnessError, suggest

Door = Literal["cli", "pytest"]


@dataclasses.dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    """None for a switch, which turns its field's default around."""
    read: Callable[[Any], Any] = str
    """Takes the text, or what a Python caller gave. Raises ArgumentTypeError or HarnessError."""
    name: str | None = None
    """Where it is not the field's."""
    cli: tuple[str, ...] | None = None
    """Its spellings, where they don't follow from the name. With none, that door lacks the option."""
    pytest: tuple[str, ...] | None = None
    repeats: bool = False


class Declared(NamedTuple):
    name: str
    field: str
    default: Any
    option: Option

    def spellings(self, door: Door) -> tuple[str, ...]:
        given = self.option.cli if door == "cli" else self.option.pytest
        prefix = "--" if door == "cli" else "--fmha-"
        return (prefix + self.name.replace("_", "-"),) if given is None else given

    def dest(self, door: Door) -> str:
        return self.name if door == "cli" else self.spellings(door)[0].lstrip("-").replace("-", "_")

    def keywords(self, door: Door) -> dict[str, Any]:
        """For argparse."""
        option = self.option
        keywords: dict[str, Any] = {"dest": self.dest(door), "help": option.help}
        if option.metavar is None:
            return keywords | {"action": "store_true"}
        keywords |= {"metavar": option.metavar, "type": self._checked}
        if option.repeats:
            return keywords | {"action": "append", "default": []}
        shown = door == "pytest" and isinstance(self.default, int | float)  # to config.getoption
        return keywords | {"default": self.default if shown else None}

    def value(self, given: Any, cwd: Path) -> Any:
        if self.option.metavar is None:
            return not self.default if given else self.default
        if not self.option.repeats:
            return self._one(given, cwd)
        return [self._one(each, cwd) for each in (given if isinstance(given, list | tuple) else [given])]

    def _one(self, given: Any, cwd: Path) -> Any:
        try:
            value = self.option.read(given)
        except ArgumentTypeError as error:
            raise HarnessError(f"{self.name}: {error}") from None
        return cwd / value if isinstance(value, Path) else value

    def _checked(self, text: str) -> str | float:
        """Stays plain data, which is all that older xdist can send to its workers."""
        try:
            value = self.option.read(text)
        except HarnessError as error:
            raise ArgumentTypeError(str(error)) from None
        return value if isinstance(value, int | float) else text


def declared(*holders: type) -> list[Declared]:
    return [
        Declared(option.name or field.name, field.name, field.default, option)
        for holder in holders
        for field in dataclasses.fields(holder)
        for option in getattr(field.type, "__metadata__", ())
    ]


def add_arguments(add: Callable[..., object], *holders: type, only: Collection[str] | None = None) -> None:
    """Gives a command the holders' options. `add` is its parser's `add_argument`."""
    for each in declared(*holders):
        if each.spellings("cli") and (only is None or each.name in only):
            add(*each.spellings("cli"), **each.keywords("cli"))


def read_options(holder: type, given: Mapping[str, Any], cwd: Path) -> dict[str, Any]:
    """The holder's fields, from options by name. None is an option left out. Paths start from `cwd`."""
    return {
        each.field: each.value(given[each.name], cwd)
        for each in declared(holder)
        if given.get(each.name) is not None
    }


def require_known(given: Collection[str], *holders: type) -> None:
    """Python's keywords are the command line's options."""
    names = [each.name for each in declared(*holders) if each.spellings("cli")]
    if unknown := [name for name in given if name not in names]:
        raise HarnessError(f"there is no option {unknown[0]!r}; {suggest(unknown[0], names)}")


def read_path(given: object) -> Path:
    if not str(given):
        raise ArgumentTypeError("the file's name is empty")
    return Path(os.path.expanduser(str(given)))


def read_seconds(given: object) -> float:
    return _positive(str(given), "a number of seconds above 0")


def read_budget(given: object) -> float:
    lifted = str(given).lower() in ("none", "off")
    return math.inf if lifted else _positive(str(given), "a number of GFLOP above 0, or `none`")


def read_count(given: object, least: int = 0, most: float = math.inf) -> int:
    text = str(given)
    if not (text.isascii() and text.isdigit() and len(text) < 19 and least <= int(text) <= most):
        limit = f" to {most}" if most < math.inf else ""
        raise ArgumentTypeError(f"{text[:80]!r} is not a whole number from {least}{limit}")
    return int(text)


def _positive(text: str, wanted: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text[:80]!r} is not {wanted}")
