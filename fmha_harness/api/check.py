"""`check`: searches one kernel for a failure, and says what was verified and what was not."""

import math
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fmha_harness.api.closing import coverage_lines, finding_lines, labelled
from fmha_harness.api.harness import RunningTest
from fmha_harness.api.progress import Progress
from fmha_harness.api.tier import Tier
from fmha_harness.api.verdict import CheckResult, verdict_line
from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.devices.nvml import detect
from fmha_harness.errors import HarnessError
from fmha_harness.findings.investigation import Investigation
from fmha_harness.findings.saved import SavedFailure, SavedFailures, name_from
from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.python.options import SIMULATOR
from fmha_harness.kernels.python.saved import SavedFunctions
from fmha_harness.kernels.python.warm import WarmKernel
from fmha_harness.project import current_root, lacks_usual_rules
from fmha_harness.reporting.junit import require_free, write_junit
from fmha_harness.reporting.triage.run import case_of
from fmha_harness.results import text
from fmha_harness.results.finding import Finding
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.results.shards import Job, Shard, assign, split_digest
from fmha_harness.results.writer import ReportLine
from fmha_harness.running.options import (
    Option,
    read_count,
    read_options,
    read_path,
    read_seconds,
    require_known,
)
from fmha_harness.running.pool import Pool
from fmha_harness.running.recorder import Recorder
from fmha_harness.running.runner import KernelName, Runner
from fmha_harness.running.settings import SMOKE_TIMEOUT, CaseOptions, Settings, case_fields
from fmha_harness.running.signals import signals_as_interrupts
from fmha_harness.search.start import Search
from fmha_harness.shrink.launches import Shrinker
from fmha_harness.wording import counted, shortened

_MOST_JOBS = 256
_FAILURES_IN_FULL = 3
_FAILURES_IN_BRIEF = 5
_SEARCH_SHARE = 0.6
"""Of --max-time, once something has failed. The rest is for finding out why."""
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
    max_time: Annotated[
        float | None,
        Option(
            "stop the search S seconds after its first case; the most telling cases come first",
            "S",
            read_seconds,
        ),
    ] = None
    details: Annotated[
        bool,
        Option("show the oracle's report of failures, and the coverage in full", cli=("-v", "--verbose")),
    ] = False
    junit: Annotated[
        Path | None, Option("write JUnit XML, with a test for each finding", "FILE", read_path)
    ] = None
    exitfirst: Annotated[bool, Option("stop at the first failure", cli=("-x", "--exitfirst"))] = False
    shrink: Annotated[bool, Option("do not look for a smaller form of each failure", name="no_shrink")] = True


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
        lasting_name = Path(name).name if callable(function) else name_from(root, name, Path.cwd())
        earlier = SavedFailures(lasting_name, root)
        check = _Check(name, {**options, "tier": tier}, root, Progress(verbose), test, earlier)
        try:
            return check.run()
        finally:
            if check.failures:
                saved.keep(name)


class _Check:
    def __init__(
        self,
        kernel: str,
        given: Mapping[str, Any],
        root: Path,
        progress: Progress,
        test: RunningTest | None,
        saved: SavedFailures,
    ) -> None:
        read = partial(read_options, given=given, cwd=Path.cwd())
        self._tier, self._options = Tier(**read(Tier)), CheckOptions(**read(CheckOptions))
        self._fixed = {**(test.runner.settings.fields if test else {}), **case_fields(**read(CaseOptions))}
        defaults: dict[str, Any] = {"timeout": SMOKE_TIMEOUT} if self._tier.tier == "smoke" else {}
        defaults |= _given_to_pytest(test.runner.settings) if test else {}
        defaults |= {"simulate": given["device"] == SIMULATOR} if given.get("device") else {}
        self._settings = Settings(
            root=root,
            kernel=kernel,
            workers=self._options.jobs,
            reads_later=True,
            **defaults | read(Settings),
        )
        if self._options.time and (self._settings.dry_run or self._settings.shard):
            raise HarnessError(
                "--time goes on from the results of the whole tier; drop it, or --dry-run and --shard"
            )
        if self._options.junit:
            require_free(self._options.junit)
        self._progress, self._test, self._saved = progress, test, saved
        self._started, self._deadline = time.monotonic(), math.inf
        self.failures: list[Result] = []
        self._shown: set[object] = set()
        self._limits: dict[str, None] = {}
        self._most_keys, self._tier_size = 0, 0
        self._cut_short: str | None = None

    def run(self) -> CheckResult:
        jobs = 1 if self._settings.dry_run else self._options.jobs
        with Runner(self._settings, detect()) as runner, ExitStack() as pools:
            runner.on_failure = self._on_failure
            pool = pools.enter_context(Pool(runner, jobs))
            try:
                if self._prepare(runner):  # the other workers have loaded it as it was
                    pools.close()
                    pool = pools.enter_context(Pool(runner, jobs))
                search = self._tier.search(runner, runner.kernel(), self._fixed, self._options.time)
            except KeyboardInterrupt:
                Recorder(runner, self._settings.report).close(complete=False)
                self._progress.say(text.STOPPED_AT_THE_START)
                raise
            self._recorder = Recorder(runner, self._settings.report)
            run = (
                None
                if self._settings.shard or self._options.exitfirst
                else partial(self._round, search, pool)
            )
            investigation = Investigation(
                runner, runner.kernel(), search.rules, run, shrinks=self._options.shrink
            )
            complete = False
            try:
                with self._progress:
                    complete = self._search(search, pool, investigation)
            finally:  # on Ctrl-C too, say what there is to say
                findings = self._report(investigation, runner)
                self._recorder.close(complete=complete)
                result = self._conclude(search, findings, complete)
        return result

    def _prepare(self, runner: Runner) -> bool:
        """Returns whether the kernel is now called in another way than when it was loaded."""
        kernel = runner.kernel()
        is_changed = False
        if isinstance(kernel, WarmKernel) and kernel.unread:
            is_changed = runner.read_conventions(kernel)
        self._say("kernel", kernel.describe())
        self._say("device", runner.describe_device())
        if lacks_usual_rules(self._settings.root):
            self._say("rules", "only those in ./rules; `fmha-harness init .` adds the usual ones")
        # Reading takes long, so the saved failures go first if the last reading will do for them.
        is_wrapped = bool(kernel.claims and kernel.claims.read_conventions)
        can_go_first = all(failure.is_adapted == is_wrapped for failure in self._saved.failures)
        if can_go_first:
            self._retry_saved(runner)
        is_changed |= runner.read_conventions(kernel)
        if isinstance(kernel, WarmKernel) and kernel.wrapper:
            self._say("read as", " ".join(kernel.wrapper.notes))
        if not can_go_first:
            self._retry_saved(runner)
        return is_changed

    def _say(self, label: str, words: str) -> None:
        self._progress.say("\n".join(labelled(label, [words])))

    def _retry_saved(self, runner: Runner) -> None:
        """For a quick answer. They are the search's first cases too."""
        shrinker, fixed = Shrinker(runner, runner.kernel()), 0
        for failure in () if self._settings.dry_run or self._settings.shard else self._saved.failures:
            if not (result := shrinker.try_alone(self._as_asked(failure.case))):
                continue
            fixed += result.outcome is Outcome.PASSED
            if result.outcome.fails:
                self._shown.add(_kind_of(result))
                self._say("saved", f"still fails: {failure.title}: {result.id}: {shortened(result.message)}")
        if fixed:
            self._say("saved", f"fixed: {counted(fixed, 'earlier failure')} passed")

    def _as_asked(self, case: FmhaArgs) -> FmhaArgs:
        return case._replace(torch_device=self._fixed.get("torch_device"))

    def _search(self, search: Search, pool: Pool, investigation: Investigation) -> bool:
        """Returns whether it came to its end."""
        settings, rounds = self._settings, search.rounds()
        saved = [self._as_asked(failure.case) for failure in self._saved.failures]
        cases: list[FmhaArgs] | None = list(dict.fromkeys([*saved, *next(rounds)]))
        assert cases is not None
        size = f"{len(cases)} cases"
        if settings.shard:
            cases = self._take_shard(cases, settings.shard)
            size += f", of which shard {settings.shard} has {len(cases)}"
        elif not settings.dry_run:
            size += " and those that their results call for"
        self._say("tier", f"{self._tier.tier}, seed {self._tier.seed}, {size}")
        self._recorder.begin()
        self._tier_size, self._deadline = len(cases), time.monotonic() + (self._options.max_time or math.inf)
        while cases is not None:
            for case, result in self._round(search, pool, cases, is_search=True).items():
                investigation.note(case, result)
            investigation.settle(self._deadline)
            # Later rounds follow from the results of the whole tier.
            is_last = settings.dry_run or settings.shard or self._is_first_failure() or self._cut_short
            cases = None if is_last else next(rounds, None)
            cases = cases and investigation.steered(cases)
        return not self._is_first_failure()

    def _take_shard(self, cases: list[FmhaArgs], shard: Shard) -> list[FmhaArgs]:
        """By number: the largest cases are those that rules may skip, and would then leave a shard empty."""
        numbers = assign((Job(case.id, case.id, 1) for case in cases), shard.of)
        ours = [case for case in cases if numbers[case.id] == shard.number]
        split = {"split": split_digest(numbers), "total": len(numbers), "tests": [case.id for case in ours]}
        self._recorder.note("shard", shard._asdict() | split)
        return ours

    def _is_first_failure(self) -> bool:
        return self._options.exitfirst and bool(self.failures)

    def _round(
        self, search: Search, pool: Pool, cases: list[FmhaArgs], *, is_search: bool = False
    ) -> dict[FmhaArgs, Result]:
        """In an order that -j does not change. The cases come from the search, or from its failures."""

        def stopped() -> bool:
            kept = (1 - _SEARCH_SHARE) * (self._options.max_time or 0) if is_search and self.failures else 0
            return self._is_first_failure() or time.monotonic() > self._deadline - kept

        self._progress.expect(len(cases))
        results: dict[FmhaArgs, Result] = {}
        try:
            for case, result, _ in pool.run(cases, search.rules, stopped):
                # A rule may have changed the id, and the shard's list has the tier's.
                results[case] = replace(result, test=case.id) if self._settings.shard else result
                self._record(case, results[case])
        finally:
            results = {case: results[case] for case in cases if case in results}
            for case, result in results.items():
                search.note(case, result)
        if len(results) < len(cases) and not self._is_first_failure() and not self._cut_short:
            done = min(self._recorder.tally.outcomes.total(), self._tier_size)
            self._cut_short = f"--max-time stopped it after {done} of the tier's {self._tier_size} cases"
            self._cut_short += ", before those that follow from them" if done == self._tier_size else ""
        return results

    def _record(self, case: FmhaArgs, result: Result) -> None:
        self._recorder.add(result)
        if self._test:
            self._test.report("case", result.to_json())
        if result.limit:
            self._limits[result.limit] = None
        if result.outcome is Outcome.PASSED:
            self._most_keys = max(self._most_keys, *case.kv_lens or [case.seq_len])
        elif result.outcome is Outcome.DRY_RUN:
            self._progress.say(text.command_line(result.argv, self._settings.cwd))
        elif result.outcome.fails:
            self.failures.append(result)
            self._show(result.id, result)
            if self._options.details and len(self.failures) <= _FAILURES_IN_FULL:
                self._progress.say(f"\n{text.failure(result, self._settings.cwd)}\n")
        if not self._settings.dry_run:
            self._progress.advance(len(self.failures))

    def _on_failure(self, case: Case, reading: Reading) -> bool:
        """Explaining a failure takes seconds, so that is mostly done only once for each fault."""
        self._show(case.id, reading)
        return self._options.exitfirst or (self._options.details and len(self.failures) < _FAILURES_IN_FULL)

    def _show(self, case: str, failure: Result | Reading) -> None:
        """The first of each kind."""
        if (kind := _kind_of(failure)) not in self._shown and len(self._shown) < _FAILURES_IN_BRIEF:
            self._shown.add(kind)
            self._progress.say(f"{failure.outcome}: {case}: {shortened(failure.message)}")

    def _report(self, investigation: Investigation, runner: Runner) -> list[Finding]:
        findings = investigation.findings()
        lines: list[ReportLine] = [
            ("shrunk", {"of": failure.id, "finished": smallest.finished, "case": smallest.result.to_json()})
            for failure, smallest in investigation.shrunk
            if any(finding.case is smallest.result for finding in findings)
        ]
        for line in (*lines, *(("finding", finding.to_json()) for finding in findings)):
            self._recorder.note(*line)
            if self._test:
                self._test.report(*line)
        claims = runner.kernel().claims
        worth_saving = [
            SavedFailure(
                finding.title,
                case._replace(torch_device=None).to_flags(),
                bool(claims and claims.read_conventions),
            )
            for finding in findings
            if finding.case.executed and finding.case.outcome is not Outcome.XPASSED
            for case in [(case_of(finding.case) or FmhaArgs()).as_fmha()]
            if not (case.extra_flags or self._settings.shard)  # all shards must start from the same list
        ]
        try:
            self._saved.add(worth_saving)
        except OSError as error:
            self._recorder.warn(f"the failures can't be saved in {self._saved.file} ({error.strerror})")
        return findings

    def _conclude(self, search: Search, findings: list[Finding], complete: bool) -> CheckResult:
        tally, options, cwd = self._recorder.tally, self._options, self._settings.cwd
        unreached = self._progress.total - tally.outcomes.total()
        lines = coverage_lines(search, tally, self._limits, unreached=unreached, details=options.details)
        seconds = time.monotonic() - self._started
        ok, verdict = verdict_line(
            tally,
            self._settings,
            search,
            most_keys=self._most_keys,
            complete=complete,
            seconds=seconds,
            findings=len(findings),
            cut_short=self._cut_short,
        )
        self._progress.say("\n".join([*lines, *finding_lines(findings, cwd), verdict]))
        if options.junit:
            kernel = str(self._settings.kernel)
            write_junit(options.junit, kernel, findings, ok=ok, verdict=verdict, seconds=seconds, cwd=cwd)
        counts = Counter({outcome.value: count for outcome, count in tally.outcomes.items()})
        smallest = findings[0].case if findings and options.shrink else None
        return CheckResult(
            ok, counts, self.failures, smallest, verdict, self._progress.transcript(), findings
        )


def _kind_of(failure: Result | Reading) -> object:
    return failure.outcome, failure.fault, failure.line


def _given_to_pytest(settings: Settings) -> dict[str, Any]:
    usual = Settings(root=settings.root)
    names = [name for name in _FROM_PYTEST.split() if getattr(settings, name) != getattr(usual, name)]
    resume = [report for report in settings.resume if report.is_file()]  # a remote worker has none
    return {name: getattr(settings, name) for name in names} | {"resume": resume}
