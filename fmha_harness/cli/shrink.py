"""Find a smallest case that fails as a given one does, and say why it fails."""

from __future__ import annotations

import argparse
import math
import os
import re
import shlex
from pathlib import Path

from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.cli._saved_call import is_saved_call, shrink_saved
from fmha_harness.cli._scope import sweep_rules, tell
from fmha_harness.devices.nvml import detect
from fmha_harness.errors import HarnessError, suggest
from fmha_harness.filters.rule import RuleLike
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.python.options import SIMULATOR
from fmha_harness.kernels.python.warm import CLAIMS_RULE, WarmKernel
from fmha_harness.project import current_root
from fmha_harness.reporting.triage import origin
from fmha_harness.reporting.triage.run import read_run
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result, simulated_model
from fmha_harness.running.options import add_arguments, read_count, read_options, read_seconds
from fmha_harness.running.runner import Runner
from fmha_harness.running.settings import Settings
from fmha_harness.running.signals import signals_as_interrupts
from fmha_harness.shrink import bug_report
from fmha_harness.shrink.launches import Shrinker, intermittent
from fmha_harness.shrink.search import DEFAULT_BUDGET
from fmha_harness.wording import counted, printable

_DEFAULT_SECONDS = 600.0
_SHARED = ("disable_rules", "kernel_table", "mock_gpu", "timeout", "wrap")
_TRIES = 3
"""Of the given case, which may fail only now and then."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s REPORT [options]\n       %(prog)s KERNEL FLAGS|FILE [options]"
    add = parser.add_argument
    add("source", metavar="REPORT|KERNEL", help="a report, or a kernel if flags follow")
    add(
        "flags",
        metavar="FLAGS",
        nargs=argparse.REMAINDER,
        help="the failing case, where -h is heads; or a call that shadow saved",
    )
    _add_options(parser)
    parser.set_defaults(show_help=parser.print_help)


def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--case", metavar="ID", help="which failure of the report, by id or test (default: the first)")
    add("--kernel", help="in place of the report's")
    add(
        "--budget",
        metavar="N",
        type=read_count,
        default=DEFAULT_BUDGET,
        help="launches (default: %(default)s)",
    )
    add(
        "--max-seconds",
        metavar="S",
        type=read_seconds,
        default=_DEFAULT_SECONDS,
        help="start no launch after this long (default: %(default)g)",
    )
    add(
        "--export",
        metavar="DIR",
        type=Path,
        help="write a script and tensors that show the fault on their own",
    )
    add("--rule", metavar="NAME", action="append", default=[], help="obey this rule of the project too")
    add("--device", choices=[SIMULATOR], help="run on the simulated GPU, even if there is a real one")
    add_arguments(add, Settings, only=_SHARED)


def execute(args: argparse.Namespace) -> int:
    if "--help" in args.flags or args.flags == ["-h"]:
        args.show_help()
        return 0
    flags = _take_options(args)
    if is_saved_call(flags):
        if others := [name for name in ("export", "rule", "device", *_SHARED) if getattr(args, name)]:
            raise HarnessError(f"--{others[0].replace('_', '-')} does not apply to a saved call; drop it")
        return shrink_saved(args.source, flags, budget=args.budget, seconds=args.max_seconds)
    if is_saved_call([args.source]):
        raise HarnessError("a saved call holds no kernel; name that first: fmha-harness shrink KERNEL FILE")
    if args.export:
        bug_report.require_free(args.export)
    root, here = current_root(), Path.cwd()
    name, base, reported = args.source, here, None
    given = {option: getattr(args, option) for option in _SHARED}
    if flags:
        case: Case = (FmhcaArgs if "-s-kv" in flags else FmhaArgs).from_flags(flags)
    else:
        run = read_run(_report_path(args.source))
        tell(run.notices)
        reported, case = origin.choose_failure(run, args.case)
        if reported.outcome is Outcome.SANITIZER and not (reported.fault or args.wrap):
            raise HarnessError("a wrapper found this failure; name it again with --wrap")
        name, base = (
            (args.kernel, here) if args.kernel else origin.trusted_kernel(reported, case, [here, root])
        )
        given["disable_rules"] |= run.rules_disabled
        given["mock_gpu"] = (
            args.mock_gpu or simulated_model(reported.device) or _mocked_architecture(reported)
        )
    settings = Settings(
        root=root,
        cwd=base,
        kernel=name,
        cpu_budget=math.inf,  # this very case was asked for, and the others are smaller
        reuse=False,
        simulate=bool(args.device or (reported and simulated_model(reported.device))),
        **read_options(Settings, given, here),
    )
    with signals_as_interrupts(), Runner(settings, detect()) as runner:
        listed = sweep_rules(reported.test, root) if reported and not settings.disable_rules else ()
        return _shrink(
            runner, runner.kernel(), case, [listed, _named_rules(runner, args.rule)], args, reported
        )


def _mocked_architecture(reported: Result) -> str | None:
    """The smaller cases must be those that the same rules allow."""
    found = re.search(r"\bsm\d+\b", reported.rules_device or "")
    return found[0] if found else None


def _take_options(args: argparse.Namespace) -> list[str]:
    """Our options may stand among the kernel's flags, which have one dash."""
    late = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_options(late)
    try:
        flags = late.parse_known_args(args.flags, args)[1]
    except argparse.ArgumentError as error:
        raise HarnessError(f"{error}\nSee `fmha-harness shrink --help`.") from None
    is_case = is_saved_call(flags) or all(flag.startswith("-") for flag in flags[:1])
    if not is_case or any(flag.startswith("--") for flag in flags):
        stray = next((flag for flag in flags if flag.startswith("--")), flags[0])
        raise HarnessError(
            f"{stray[:80]!r} is neither an option nor a flag\nSee `fmha-harness shrink --help`."
        )
    if flags and (args.case or args.kernel):
        raise HarnessError("--case and --kernel choose within a report; with KERNEL FLAGS, drop them")
    if not args.budget:
        raise HarnessError("--budget must be at least 1, for the given case itself")
    return flags


def _report_path(source: str) -> Path:
    if (":" in source and not os.path.exists(source)) or Path(source).suffix in (".exe", ".so"):
        raise HarnessError(
            f"{source} looks like a kernel; add the flags of the failing case, or name a report"
        )
    return Path(source)


def _named_rules(runner: Runner, names: list[str]) -> RuleLike:
    known = {rule.name: rule for rule in runner.project_rules}
    if unknown := [name for name in names if name not in known]:
        raise HarnessError(f"the project has no rule {unknown[0]!r}; {suggest(unknown[0], known)}")
    return [known[name] for name in names]


def _shrink(
    runner: Runner,
    kernel: Kernel,
    case: Case,
    rules: RuleLike,
    args: argparse.Namespace,
    reported: Result | None,
) -> int:
    exporter = bug_report.require_python(kernel) if args.export else None
    if isinstance(kernel, WarmKernel) and (too_large := kernel.size_refusal(case)):
        raise HarnessError(too_large)
    shrinker = Shrinker(runner, kernel, rules)
    print(f"kernel: {printable(kernel.describe())}\ncase:   {case.id}", flush=True)
    for tries in range(1, min(_TRIES, args.budget) + 1):  # noqa: B007 - counted afterwards
        result = shrinker.launch(shrinker.decide(case), explained=True)
        if not result.executed:
            unclaimed = result.message.startswith(f"{CLAIMS_RULE}:")
            fix = "drop that from the flags" if unclaimed else "try --disable-rules"
            raise HarnessError(f"the rules stop this case ({printable(result.message)}); {fix}")
        if result.outcome.fails:
            break
    else:
        print(f"It does not fail now: {result.outcome} in {counted(tries, 'launch')} on {result.device}.")
        if reported and reported.device != result.device:
            tell([f"it failed on {reported.device}; run this there, or set CUDA_VISIBLE_DEVICES to that GPU"])
        return 0
    if tries > 1 and not result.intermittent and "-x-after" not in result.argv:
        result = intermittent(result)
    if reported and reported.outcome not in (result.outcome, Outcome.XFAILED):
        tell([f"the report has {reported.outcome}, but it is {result.outcome} now; that is what is shrunk"])
    smallest = shrinker.shrink(case, result, budget=args.budget, seconds=args.max_seconds, spent=tries)
    print(f"\n{smallest.describe(Path.cwd())}", flush=True)
    if exporter:
        verdict = bug_report.write_bug_report(exporter, smallest.case, args.export, smallest.result)
        print(f"\nWrote {shlex.quote(str(args.export / 'repro.py'))}; {verdict}")
    return 1
