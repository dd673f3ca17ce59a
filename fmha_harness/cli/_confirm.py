"""Groups for `rules suggest` and `report`, with their conditions tried on the kernel."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.cli._scope import sweep_rules
from fmha_harness.devices.catalogue import find_device
from fmha_harness.devices.nvml import detect
from fmha_harness.errors import HarnessError
from fmha_harness.project import current_root
from fmha_harness.reporting.triage.confirmation import Confirmation
from fmha_harness.reporting.triage.groups import FailureGroup, group_failures
from fmha_harness.reporting.triage.origin import trusted_kernel
from fmha_harness.reporting.triage.run import ReportedRun
from fmha_harness.results.result import Result, simulated_model
from fmha_harness.running.options import read_count, read_seconds
from fmha_harness.running.runner import Runner
from fmha_harness.running.settings import Settings
from fmha_harness.shrink.launches import Shrinker

_DEFAULT_SECONDS = 300.0


def add_confirm_options(parser: argparse.ArgumentParser, *, budget: int) -> None:
    add = parser.add_argument
    words = "launches of each kernel, to confirm the conditions; 0 launches nothing (default: %(default)s)"
    add("--budget", metavar="N", type=read_count, default=budget, help=words)
    words = "start no launch after this long (default: %(default)g)"
    add("--max-seconds", metavar="S", type=read_seconds, default=_DEFAULT_SECONDS, help=words)
    add("--kernel", help="launch this in place of the report's")


def confirmed_groups(
    runs: Sequence[ReportedRun],
    results: Sequence[Result],
    cases: Sequence[Case | None],
    args: argparse.Namespace,
) -> list[FailureGroup]:
    groups = group_failures(results, cases)
    kernels = dict.fromkeys(group.kernel for group in groups if group.atoms)
    if args.kernel and len(kernels) > 1:
        raise HarnessError("several kernels failed, and --kernel names one; give only that kernel's reports")
    for kernel in kernels if args.budget else ():
        own = [group for group in groups if group.kernel == kernel]
        try:
            own = _confirm(runs, [result for result in results if result.kernel == kernel], args)
        except HarnessError as error:
            if args.kernel:
                raise
            why = str(error).partition("\n")[0]
            own = [
                replace(group, evidence=f"unconfirmed: the kernel can't be launched: {why}") for group in own
            ]
        groups = [*(group for group in groups if group.kernel != kernel), *own]
    return sorted(groups, key=lambda group: -len(group.failures))


def _confirm(
    runs: Sequence[ReportedRun], results: list[Result], args: argparse.Namespace
) -> list[FailureGroup]:
    root, here = current_root(), Path.cwd()
    name, base = (args.kernel, here) if args.kernel else trusted_kernel(results[0], FmhaArgs(), [here, root])
    disabled = any(run.rules_disabled for run in runs)
    settings = Settings(root=root, cwd=base, kernel=name, reuse=False, disable_rules=disabled)
    if model := next(filter(None, (simulated_model(r.device) for r in results if r.outcome.fails)), None):
        settings = replace(settings, simulate=True, mock=find_device(model))
    with Runner(settings, detect()) as runner:
        kernel = runner.kernel()

        @cache
        def launcher(test: str | None) -> Shrinker:
            return Shrinker(runner, kernel, () if disabled else sweep_rules(test, root))

        def launch(case: Case, like: Result) -> Result | None:
            if not args.kernel:
                trusted_kernel(like, case, [here, root])  # which also refuses flags that we don't know
            decision = launcher(like.test).decide(case)
            if decision.stop or decision.stand_in or decision.xfails:
                return None
            return launcher(like.test).launch(decision)

        return Confirmation(results, launch, launches=args.budget, seconds=args.max_seconds).groups()
