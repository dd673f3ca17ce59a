"""The settings of one run, whichever front door it came through."""

import math
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fmha_harness.attention.precision.recipes import find_recipe
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.devices.device import Device

DEFAULT_TIMEOUT = 300.0
DEFAULT_CPU_BUDGET = 20.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    root: Path
    """The project: where `rules/` is, and what a test's `exe_path` is relative to."""
    cwd: Path = field(default_factory=Path.cwd)
    """What `kernel` is relative to."""
    kernel: str | None = None
    """Overrides each test's `exe_path`."""
    mock: Device | None = None
    dry_run: bool = False
    disable_rules: bool = False
    timeout: float = DEFAULT_TIMEOUT
    cpu_budget: float = DEFAULT_CPU_BUDGET
    """GFLOP for one case."""
    workers: int = 1
    """How many runners share this machine's CPUs."""
    gates: frozenset[str] | None = None
    """The build gates that are open. By default, those in the environment."""
    waivers: Path | None = None
    """By default the project's `waivers.toml`, if it has one."""
    wrap: str | None = None
    """A command, or the name of a preset, under which each launch runs."""
    reuse: bool = True
    """Whether identical launches share one outcome."""
    resume: Sequence[Path] = ()
    """Reports whose passed launches are not made again."""
    report: Path | None = None
    """Where this run's report goes. It may be among `resume` before it exists."""
    fields: Mapping[str, object] = field(default_factory=dict)
    """Set on every case before its rules see it."""


def case_fields(recipe: str | None, backward: bool, device: str | None) -> dict[str, object]:
    """The fields that the front doors' options set on every case."""
    given = {"recipe": recipe and find_recipe(recipe).name, "backward": backward, "torch_device": device}
    fields: dict[str, object] = {name: value for name, value in given.items() if value}
    FmhaArgs()._replace(**fields)  # type: ignore[arg-type]  # refuses a bad value before the first case does
    return fields


def read_seconds(text: str) -> float:
    return _positive(text, "a number of seconds above 0")


def read_budget(text: str) -> float:
    lifted = text.lower() in ("none", "off")
    return math.inf if lifted else _positive(text, "a number of GFLOP above 0, or `none`")


def read_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0")
    return int(text)


def _positive(text: str, wanted: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not {wanted}")
