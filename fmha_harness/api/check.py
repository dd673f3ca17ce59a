"""`check`: searches one kernel for a failure, and says what was verified and what was not."""

import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fmha_harness.api.harness import RunningTest
from fmha_harness.api.progress import Progress
from fmha_harness.api.tier import Tier
from fmha_harness.api.verdict import CheckResult, verdict_line
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.devices.nvml import detect
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.python.options import SIMULATOR
from fmha_harness.kernels.python.saved import SavedFunctions
from fmha_harness.project import current_root, lacks_usual_rules
from fmha_harness.results import text
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.results.shards import Job, Shard, assign, split_digest
from fmha_harness.running.options import Option, read_count, read_options, read_seconds, require_known
from fmha_harness.running.pool import Pool
from fmha_harness.running.recorder import Recorder
from fmha_harness.running.runner import KernelName, Runner
from fmha_harness.running.settings import SMOKE_TIMEOUT, CaseOptions, Settings, case_fields
from fmha_harness.running.signals import signals_as_interrupts
from fmha_harness.search.start import Search
from fmha_harness.shrink.launches import Shrinker
from fmha_harness.shrink.search import DEFAULT_BUDGET
from fmha_harness.wording import shortened

_MOST_JOBS = 256
_SHRINK_SECONDS = 60.0
_FAILURES_IN_FULL = 3
_FAILURES_IN_BRIEF = 20
_FROM_PYTEST = (
    "dry_run mock disable_rules waivers kernel_table timeout cpu_budget reuse wrap isolate simulate"
)
"""The settings of a pytest run that are also the defaults of a check within it."""


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    jobs: Annotated[
        int,
        Option(
            "run N cases at a time, each in its own worker, spread over the GPUs (default: 1)",
            "N",
            partial(read_count, least=1, most=_MOST_JOBS),
            cli=("-j", "--jobs"),
        ),
    ] = 1
    time: Annotated[
        float | None, Option("after the tier, go on searching until S seconds have passed", "S", read_seconds)
    ] = None
    exitfirst: Annotated[bool, Option("stop at the first failure", cli=("-x", "--exitfirst"))] = False
    shrink: Annotated[
        bool, Option("do not look for a smaller form of the first failure", name="no_shrink")
    ] = True


OPTION_HOLDERS = (Tier, CheckOptions, CaseOptions, Settings)


def check_kernel(
    function: KernelName,
    tier: str = "smoke",
    *,
    root: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    **options: Any,
) -> CheckResult:
    """`fmha-harness check`, from a test or a notebook. A failure doesn't raise; wrong usage or set-up does.

    `function` is a kernel's name, or any Python kernel, which runs in a process of its own. The options
    are the command's, as in `jobs=2, mock_gpu="H100"`. `root` is the folder with `rules/` and `waivers.toml`,
    by default the current project's. `verbose` prints as the command does.
    """
    __tracebackhide__ = True
    require_known(options, *OPTION_HOLDERS)
    test = RunningTest.current
    root = Path(root or (test.runner.settings.root if test else current_root())).absolute()
    with signals_as_interrupts(resend=True), closing(SavedFunctions()) as saved:
        name = saved.save(function) if callable(function) else os.fspath(function)
        check = _Check(name, {**options, "tier": tier}, root, Progress(verbose), test)
        try:
            return check.run()
        finally:
            if check.failures:
                saved.keep(name)


class _Check:
    def __init__(
        self, kernel: str, given: Mapping[str, Any], root: Path, progress: Progress, test: RunningTest | None
    ) -> None:
        read = partial(read_options, given=given, cwd=Path.cwd())
        self._tier, self._options = Tier(**read(Tier)), CheckOptions(**read(CheckOptions))
        self._fixed = {**(test.runner.settings.fields if test else {}), **case_fields(**read(CaseOptions))}
        defaults: dict[str, Any] = {"timeout": SMOKE_TIMEOUT} if self._tier.tier == "smoke" else {}
        defaults |= _given_to_pytest(test.runner.settings) if test else {}
        defaults |= {"simulate": given["device"] == SIMULATOR} if given.get("device") else {}
        self._settings = Settings(
            root=root, kernel=kernel, workers=self._options.jobs, **defaults | read(Settings)
        )
        if self._options.time and (self._settings.dry_run or self._settings.shard):
            raise HarnessError(
                "--time goes on from the results of the whole tier; drop it, or --dry-run and --shard"
            )
        self._progress, self._test = progress, test
        self._started = time.monotonic()
        self.failures: list[Result] = []
        self._shown = 0
        self._may_shrink = self._options.shrink
        self._smallest: Result | None = None
        self._most_keys = 0

    def run(self) -> CheckResult:
        jobs = 1 if self._settings.dry_run else self._options.jobs
        with Runner(self._settings, detect()) as runner, Pool(runner, jobs) as pool:
            try:
                search = self._start(runner)
            except KeyboardInterrupt:
                Recorder(runner, self._settings.report).close(complete=False)
                self._progress.say(text.STOPPED_AT_THE_START)
                raise
            self._recorder = Recorder(runner, self._settings.report)
            complete = False
            try:
                with self._progress:
                    complete = self._search(search, pool, runner)
            finally:  # on Ctrl-C too, say what there is to say
                self._recorder.close(complete=complete)
                result = self._conclude(search, complete)
        return result

    def _start(self, runner: Runner) -> Search:
        kernel = runner.kernel()
        self._progress.say(f"kernel: {kernel.describe()}\ndevice: {runner.describe_device()}")
        if lacks_usual_rules(self._settings.root):
            self._progress.say("rules:  only those in ./rules; `fmha-harness init .` adds the usual ones")
        return self._tier.search(runner, kernel, self._fixed, self._options.time)

    def _search(self, search: Search, pool: Pool, runner: Runner) -> bool:
        """Returns whether it came to its end."""
        settings, rounds = self._settings, search.rounds()
        cases = next(rounds)
        size = f"{len(cases)} cases"
        if settings.shard:
            cases = self._take_shard(cases, settings.shard)
            size += f", of which shard {settings.shard} has {len(cases)}"
        self._progress.say(f"tier:   {self._tier.tier}, seed {self._tier.seed}, {size}")
        self._recorder.begin()
        self._round(cases, search, pool)
        # Later rounds follow from the results of the whole tier.
        while not (settings.dry_run or settings.shard or self._stopped()):
            if (later := next(rounds, None)) is None:
                break
            self._round(later, search, pool)
        return not self._stopped()

    def _take_shard(self, cases: list[FmhaArgs], shard: Shard) -> list[FmhaArgs]:
        """By number: the largest cases are those that rules may skip, and would then leave a shard empty."""
        numbers = assign((Job(case.id, case.id, 1) for case in cases), shard.of)
        ours = [case for case in cases if numbers[case.id] == shard.number]
        split = {"split": split_digest(numbers), "total": len(numbers), "tests": [case.id for case in ours]}
        self._recorder.note("shard", shard._asdict() | split)
        return ours

    def _stopped(self) -> bool:
        return self._options.exitfirst and bool(self.failures)

    def _round(self, cases: list[FmhaArgs], search: Search, pool: Pool) -> None:
        self._progress.expect(len(cases))
        results: dict[FmhaArgs, Result] = {}
        try:
            for case, result, runner in pool.run(cases, search.rules, self._stopped):
                # A rule may have changed the id, and the shard's list has the tier's.
                results[case] = result = replace(result, test=case.id) if self._settings.shard else result
                self._record(case, result)
                if self._may_shrink and result.outcome.fails and result.executed:
                    self._shrink(Shrinker(runner, runner.kernel(), search.rules), case, result)
        finally:
            for case in filter(results.__contains__, cases):  # in an order that -j does not change
                search.note(case, results[case])

    def _record(self, case: FmhaArgs, result: Result) -> None:
        self._recorder.add(result)
        if self._test:
            self._test.report("case", result.to_json())
        if result.outcome is Outcome.PASSED:
            self._most_keys = max(self._most_keys, *case.kv_lens or [case.seq_len])
        elif result.outcome is Outcome.DRY_RUN:
            self._progress.say(text.command_line(result.argv, self._settings.cwd))
        elif result.outcome.fails:
            self.failures.append(result)
            if self._recorder.tally.hints[result.hint or ""] < 2:  # the closing lines count the others
                self._show(result)
        if not self._settings.dry_run:
            self._progress.advance(len(self.failures))

    def _show(self, failure: Result) -> None:
        self._shown += 1
        if self._shown <= _FAILURES_IN_FULL:
            self._progress.say(f"\n{text.failure(failure, self._settings.cwd)}\n")
        elif self._shown <= _FAILURES_IN_BRIEF:
            self._progress.say(f"{failure.outcome}: {failure.id}: {shortened(failure.message)}")

    def _shrink(self, shrinker: Shrinker, case: FmhaArgs, failure: Result) -> None:
        """Its launches are not cases of the run, so the counts don't have them."""
        self._may_shrink = False
        # Each try would wait out the timeout, or pass by luck.
        if failure.outcome in (Outcome.TIMEOUT, Outcome.XPASSED) or failure.intermittent:
            return
        smallest = shrinker.shrink(case, failure, budget=DEFAULT_BUDGET, seconds=_SHRINK_SECONDS)
        self._smallest = smallest.result
        shrunk = {"of": failure.id, "finished": smallest.finished, "case": smallest.result.to_json()}
        self._recorder.note("shrunk", shrunk)
        if self._test:
            self._test.report("shrunk", shrunk)
        if smallest.result.id != failure.id or smallest.result.intermittent:
            self._progress.say(f"{smallest.describe(self._settings.cwd)}\n")

    def _conclude(self, search: Search, complete: bool) -> CheckResult:
        tally, smallest = self._recorder.tally, self._smallest
        left_out = list(tally.left_out.items())
        if unreached := self._progress.total - tally.outcomes.total():
            left_out.append(("not reached: the run was stopped", unreached))
        lines = ["", *search.closing_lines()]
        if left_out:
            lines += ["Left out:", *(f"  {count:4} {why}" for why, count in left_out)]
        lines += text.notes(tally)
        if smallest:
            lines += [
                f"Smallest failure: {smallest.id}: {smallest.outcome}: {shortened(smallest.message)}",
                *(f"  {line}" for line in _reason(smallest)),
                f"  {text.reproducer(smallest, self._settings.cwd)}",
            ]
        seconds = time.monotonic() - self._started
        ok, verdict = verdict_line(
            tally,
            self._settings,
            search,
            most_keys=self._most_keys,
            complete=complete,
            seconds=seconds,
        )
        self._progress.say("\n".join([*lines, verdict]))
        counts = Counter({outcome.value: count for outcome, count in tally.outcomes.items()})
        return CheckResult(ok, counts, self.failures, smallest, verdict, self._progress.transcript())


def _given_to_pytest(settings: Settings) -> dict[str, Any]:
    usual = Settings(root=settings.root)
    names = [name for name in _FROM_PYTEST.split() if getattr(settings, name) != getattr(usual, name)]
    resume = [report for report in settings.resume if report.is_file()]  # a remote worker has none
    return {name: getattr(settings, name) for name in names} | {"resume": resume}


def _reason(failure: Result) -> list[str]:
    if failure.diagnosis and failure.diagnosis["cause"]:
        return failure.diagnosis["lines"][:1]
    return [f"hint: {failure.hint}"] if failure.hint else []
