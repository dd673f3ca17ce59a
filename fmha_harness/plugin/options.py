"""The plugin's command-line options, ini keys and markers."""

import os
from argparse import ArgumentTypeError
from pathlib import Path

import pytest

from fmha_harness.devices.catalogue import find_device
from fmha_harness.kernels.wrapper import PRESETS
from fmha_harness.results.shards import read_shard
from fmha_harness.running.settings import (
    DEFAULT_CPU_BUDGET,
    DEFAULT_TIMEOUT,
    Settings,
    case_fields,
    read_budget,
    read_count,
    read_seconds,
)

AUDIT_ACCEPT = "fmha_audit_accept"
MARKERS = {
    "debug": "four quick tests that show the set-up works",
    "smoke": "every feature of the binary, in seconds",
    "fmha": "the nine self-attention sweeps",
    "fmhca": "the cross-attention sweep",
    "bench": "shapes for timing; each launch gets a GPU to itself",
}


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("fmha", "fused attention kernels").addoption
    add(
        "--dry-run", "--dryrun", dest="dryrun", action="store_true", help="print each command; launch nothing"
    )
    add(
        "--disable-rules",
        "--disable_rules",
        dest="disable_rules",
        action="store_true",
        help="apply only the rules in a test's `rules` parameter or a sweep's variants",
    )
    add("--mock-gpu", metavar="NAME", help="show the rules this GPU: sm80, 8.0 or A100")
    add("--fmha-kernel", metavar="KERNEL", help="the kernel to test; write --fmha-kernel=KERNEL for a path")
    add(
        "--fmha-timeout",
        metavar="S",
        type=read_seconds,
        default=DEFAULT_TIMEOUT,
        help=f"kill a launch after S seconds (default: {DEFAULT_TIMEOUT:g})",
    )
    add("--fmha-report", metavar="FILE", help="write a JSON Lines report")
    add("--fmha-min-executed", metavar="N", type=read_count, help="fail if fewer than N cases are executed")
    add(
        "--fmha-cpu-budget",
        metavar="GFLOP",
        type=read_budget,
        default=DEFAULT_CPU_BUDGET,
        help=f"on a CPU, skip cases above this; `none` lifts it (default: {DEFAULT_CPU_BUDGET:g})",
    )
    add("--fmha-recipe", metavar="NAME", help="run every case under a precision recipe")
    add("--fmha-backward", action="store_true", help="check the gradients too")
    add("--fmha-device", metavar="TYPE", help="run a Python kernel on this device type of torch")
    add("--fmha-waivers", metavar="FILE", help="read this waiver file in place of the project's waivers.toml")
    add(
        "--fmha-shard",
        metavar="I/N",
        type=lambda text: str(read_shard(text)),  # older xdist sends options to workers, as plain data only
        help="run the I-th of N shards, counted from 1",
    )
    add(
        "--fmha-resume",
        metavar="REPORT",
        action="append",
        default=[],
        help="don't launch what passed there with the same kernel, device and command; may be repeated",
    )
    add("--fmha-no-reuse", action="store_true", help="launch identical commands again, as to look for a race")
    add("--fmha-wrap", metavar="COMMAND", help=f"run each launch under a command, or {', '.join(PRESETS)}")
    add(
        "--fmha-probe-skips",
        metavar="N",
        type=read_count,
        default=0,
        help="at the end, launch N of the skipped cases and report those that pass",
    )
    parser.addini(
        AUDIT_ACCEPT, "rules that `fmha-harness rules audit` does not hold against you", type="args"
    )
    parser.addini("fmha_min_executed", "the default of --fmha-min-executed", default="0")


def read_settings(config: pytest.Config) -> Settings:
    option, cwd = config.option, config.invocation_params.dir

    def path(name: str) -> Path:
        return cwd / os.path.expanduser(name)

    return Settings(
        root=config.rootpath,
        cwd=cwd,
        kernel=option.fmha_kernel,
        mock=None if option.mock_gpu is None else find_device(option.mock_gpu),
        dry_run=option.dryrun,
        disable_rules=option.disable_rules,
        timeout=option.fmha_timeout,
        cpu_budget=option.fmha_cpu_budget,
        waivers=None if option.fmha_waivers is None else path(option.fmha_waivers),
        fields=case_fields(option.fmha_recipe, option.fmha_backward, option.fmha_device),
        wrap=option.fmha_wrap,
        reuse=not option.fmha_no_reuse,
        resume=[path(name) for name in option.fmha_resume],
        report=path(option.fmha_report) if option.fmha_report else None,
    )


def read_min_executed(config: pytest.Config) -> int:
    if config.option.fmha_min_executed is not None:
        return int(config.option.fmha_min_executed)
    try:
        return read_count(str(config.getini("fmha_min_executed")))
    except ArgumentTypeError as error:
        raise pytest.UsageError(f"fmha_min_executed in {config.inipath}: {error}") from None
