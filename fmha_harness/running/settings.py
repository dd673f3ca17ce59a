"""The settings of one run, and the options that set them at every front door."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from fmha_harness.attention.precision.recipes import find_recipe
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.devices.catalogue import find_device
from fmha_harness.devices.device import Device
from fmha_harness.kernels.processes.wrapper import PRESETS
from fmha_harness.kernels.python.options import SIMULATOR
from fmha_harness.results.shards import Shard, read_shard
from fmha_harness.running.options import Option, read_path
from fmha_harness.running.options import read_budget as read_budget
from fmha_harness.running.options import read_count as read_count
from fmha_harness.running.options import read_seconds as read_seconds

DEFAULT_TIMEOUT = 300.0
SMOKE_TIMEOUT = 60.0
DEFAULT_CPU_BUDGET = 20.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    root: Path
    """The project: where `rules/` is, and what a test's `exe_path` is relative to."""
    cwd: Path = field(default_factory=Path.cwd)
    """What `kernel` is relative to."""
    workers: int = 1
    """How many runners share this machine's CPUs."""
    gates: frozenset[str] | None = None
    """The build gates that are open. By default, those in the environment."""
    fields: Mapping[str, object] = field(default_factory=dict)
    """Set on every case before its rules see it."""
    simulate: bool = False
    """Whether `--device sim` was given."""
    reads_later: bool = False
    """Whether the caller says when a kernel's conventions are read."""

    kernel: Annotated[
        str | None, Option("test this kernel in place of each test's own", "KERNEL", cli=())
    ] = None
    dry_run: Annotated[
        bool, Option("print each command; launch nothing", pytest=("--dryrun", "--dry-run"))
    ] = False
    mock: Annotated[
        Device | None,
        Option(
            "the rules see this GPU (sm80, 8.0 or A100). If the GPU is simulated, it is also the model",
            "NAME",
            find_device,
            name="mock_gpu",
            pytest=("--mock-gpu",),
        ),
    ] = None
    disable_rules: Annotated[
        bool,
        Option(
            "apply only the kernel's claims, a test's `rules` parameter and a sweep's variants",
            pytest=("--disable-rules", "--disable_rules"),
        ),
    ] = False
    waivers: Annotated[
        Path | None, Option("read this waiver file in place of the project's waivers.toml", "FILE", read_path)
    ] = None
    kernel_table: Annotated[
        Path | None,
        Option(
            "a CSV of the kernels that your build of NVIDIA's binary holds (default: a stock build's)",
            "FILE",
            read_path,
        ),
    ] = None
    timeout: Annotated[
        float,
        Option(
            f"kill a launch, or a kernel's import, after S seconds "
            f"(default: {DEFAULT_TIMEOUT:g}; {SMOKE_TIMEOUT:g} in check's smoke tier)",
            "S",
            read_seconds,
            cli=("--timeout", "--fmha-timeout"),
        ),
    ] = DEFAULT_TIMEOUT
    cpu_budget: Annotated[
        float,
        Option(
            f"on a CPU, skip cases above this much work; `none` lifts it (default: {DEFAULT_CPU_BUDGET:g})",
            "GFLOP",
            read_budget,
        ),
    ] = DEFAULT_CPU_BUDGET
    report: Annotated[Path | None, Option("write a JSON Lines report", "FILE", read_path)] = None
    resume: Annotated[
        Sequence[Path],
        Option(
            "don't launch what passed there with the same kernel, device and command; may be repeated",
            "REPORT",
            read_path,
            repeats=True,
        ),
    ] = ()
    reuse: Annotated[
        bool, Option("launch identical commands again, as to look for a race", name="no_reuse")
    ] = True
    shard: Annotated[
        Shard | None,
        Option("run the I-th of N shards, counted from 1", "I/N", lambda given: read_shard(str(given))),
    ] = None
    wrap: Annotated[
        str | None, Option(f"run each launch under a command, or {', '.join(PRESETS)}", "COMMAND")
    ] = None
    isolate: Annotated[
        bool, Option("run a Python kernel in a process without the oracle; this is no security sandbox")
    ] = False
    min_passed: Annotated[
        int | None,
        Option(
            "fail with fewer passes, resumed ones included (default: 1, or 0 for a dry run or a shard)",
            "N",
            read_count,
        ),
    ] = None
    min_executed: Annotated[
        int | None, Option("fail if fewer than N cases are executed", "N", read_count, cli=())
    ] = None
    probe_skips: Annotated[
        int,
        Option(
            "at the end, launch N of the skipped cases and report those that pass", "N", read_count, cli=()
        ),
    ] = 0


@dataclass(frozen=True, kw_only=True)
class CaseOptions:
    """What a user asks of every case. Shrinking may take it away again, so it is no part of `Settings`."""

    recipe: Annotated[str | None, Option("a precision recipe, such as bf16_with_fp8_mixed", "NAME")] = None
    backward: Annotated[bool, Option("check the gradients too")] = False
    device: Annotated[
        str | None,
        Option(
            "run a Python kernel on this device: a type of torch's, such as cpu, or sim, a simulated GPU",
            "TYPE",
        ),
    ] = None


def case_fields(
    recipe: str | None = None, backward: bool = False, device: str | None = None
) -> dict[str, object]:
    """The fields that `CaseOptions` set."""
    device = None if device == SIMULATOR else device  # that holds from the kernel's import on
    given = {"recipe": recipe and find_recipe(recipe).name, "backward": backward, "torch_device": device}
    fields: dict[str, object] = {name: value for name, value in given.items() if value}
    FmhaArgs()._replace(**fields)  # refuses a bad value before the first case does
    return fields
