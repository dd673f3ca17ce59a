"""Put a kernel through a tier of cases, chosen to hurt, and say what was verified."""

from __future__ import annotations

import argparse
from pathlib import Path

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cli._progress import Progress
from fmha_harness.devices.nvml import detect
from fmha_harness.errors import SetupError
from fmha_harness.kernels.wrapper import PRESETS
from fmha_harness.project import current_root, rules_folder, sweeps_root
from fmha_harness.results import text
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.running.recorder import Recorder
from fmha_harness.running.runner import Runner
from fmha_harness.running.settings import (
    DEFAULT_CPU_BUDGET,
    DEFAULT_TIMEOUT,
    Settings,
    case_fields,
    read_budget,
    read_count,
    read_seconds,
)
from fmha_harness.search.build import TIERS
from fmha_harness.search.shrinking.launches import Shrinker
from fmha_harness.search.shrinking.search import DEFAULT_BUDGET
from fmha_harness.search.start import start_search

_SMOKE_TIMEOUT = 60.0
_SHRINK_SECONDS = 60.0


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kernel", metavar="KERNEL", help="an adapter, file.py:function, module:function, lib.so or a binary")
    add(
        "--tier",
        choices=list(TIERS),
        default="smoke",
        help="how many cases: about 200, 1,000 or several thousand (default: smoke)",
    )
    add("--report", metavar="FILE", type=Path, help="write a JSON Lines report")
    add("-x", "--exitfirst", action="store_true", help="stop at the first failure")
    add("--no-shrink", action="store_true", help="do not look for a smaller form of the first failure")
    add("--seed", metavar="N", type=read_count, default=0, help="picks the combinations and the inputs")
    add(
        "--timeout",
        "--fmha-timeout",
        metavar="S",
        type=read_seconds,
        help=f"for one case (default: {_SMOKE_TIMEOUT:g} in the smoke tier, else {DEFAULT_TIMEOUT:g})",
    )
    add(
        "--cpu-budget",
        metavar="GFLOP",
        type=read_budget,
        default=DEFAULT_CPU_BUDGET,
        help=f"on a CPU, skip cases above this; `none` lifts it (default: {DEFAULT_CPU_BUDGET:g})",
    )
    add("--backward", action="store_true", help="check the gradients too")
    add("--recipe", metavar="NAME", help="a precision recipe, such as bf16_with_fp8_mixed")
    add("--device", metavar="TYPE", help="a device type of torch, such as cpu, cuda, xpu or mps")
    add("--disable-rules", action="store_true", help="apply only the kernel's own claims")
    add("--resume", metavar="REPORT", type=Path, action="append", default=[], help="take over its passes")
    add("--wrap", metavar="COMMAND", help=f"run each case under a command, or {', '.join(PRESETS)}")


def execute(args: argparse.Namespace) -> int:
    settings = Settings(
        root=current_root(),
        kernel=args.kernel,
        timeout=args.timeout or (_SMOKE_TIMEOUT if args.tier == "smoke" else DEFAULT_TIMEOUT),
        cpu_budget=args.cpu_budget,
        disable_rules=args.disable_rules,
        report=args.report,
        resume=args.resume,
        wrap=args.wrap,
    )
    fixed = case_fields(args.recipe, args.backward, args.device)
    with Runner(settings, detect()) as runner:
        kernel = runner.kernel()

        print(f"kernel: {kernel.describe()}\ndevice: {text.device_header(runner)}", flush=True)
        if rules_folder(settings.root) != rules_folder(sweeps_root()):
            print("rules:  only those in ./rules; `fmha-harness init .` adds the usual ones")
        search = start_search(runner, kernel, tier=args.tier, seed=args.seed, fixed=fixed)
        cases = next(search.rounds())
        recorder = Recorder(runner, args.report)
        print(f"tier:   {args.tier}, seed {args.seed}, {len(cases)} cases", flush=True)
        progress = Progress(len(cases), settings.cwd)
        may_shrink = not args.no_shrink
        try:
            for case in cases:
                result = runner.run(case, (), kernel)
                recorder.add(result)
                search.note(case, result)
                progress.add(result)
                if may_shrink and result.outcome.fails and result.executed:
                    may_shrink = False
                    _shrink(Shrinker(runner, kernel), case, result, progress)
                if args.exitfirst and result.outcome.fails:
                    break
        finally:
            recorder.close(complete=progress.done == len(cases))
            print(
                *text.launch_notes(recorder.tally),
                "",
                *search.closing_lines(),
                *progress.summary(recorder.tally),
                sep="\n",
            )
    if not recorder.tally.executed and not recorder.tally.failed:
        raise SetupError("no case was launched, so nothing is verified; see what was left out, above")
    return 1 if recorder.tally.failed else 0


def _shrink(shrinker: Shrinker, case: FmhaArgs, failure: Result, progress: Progress) -> None:
    """Its launches are not cases of the run, so neither the counts nor the report has them."""
    if failure.outcome in (Outcome.TIMEOUT, Outcome.XPASSED):  # each try would wait out the timeout
        return
    smallest = shrinker.shrink(case, failure, budget=DEFAULT_BUDGET, seconds=_SHRINK_SECONDS)
    if smallest.result.id != failure.id:
        progress.say(f"{smallest.describe(Path.cwd())}\n")
