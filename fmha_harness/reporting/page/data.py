"""What the page's script is given. Cases are columns, and repeated text is stored once, to keep it small."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from fmha_harness.cases.args import Case
from fmha_harness.cases.geometry import flops
from fmha_harness.reporting.triage.groups import Basis, FailureGroup, group_failures
from fmha_harness.reporting.triage.run import ReportedRun, case_of
from fmha_harness.results.finding import Finding
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.results.text import finding_facts, reproducer
from fmha_harness.search.regimes import REGIMES, regimes_of
from fmha_harness.tools.triage.traits import OPTIONAL_FEATURES, features_in_effect
from fmha_harness.wording import counted

MOST_DETAILS = 1000
"""Failures whose output and heat maps are kept. Every failure keeps its message and its reproducer."""
_OUTPUT_ENDS = 2000
_LONGEST_MESSAGE = 500

Grouping = Callable[[Sequence[Result], Sequence[Case | None]], list[FailureGroup]]


def page_data(runs: Sequence[ReportedRun], cwd: Path, grouping: Grouping = group_failures) -> dict[str, Any]:
    results = [result for run in runs for result in run.results]
    cases = [case_of(result) for result in results]
    shapes = [case and case.as_fmha() for case in cases]
    place = {id(result): at for at, result in enumerate(results)}
    findings = _findings(runs)
    found = {id(result) for _, members in findings for result in members}
    rest = [at for at, result in enumerate(results) if id(result) not in found]
    plain = [at for at in rest if not (results[at].hint and results[at].outcome.fails)]
    groups = [
        *_by_hint([results[at] for at in rest], [cases[at] for at in rest]),
        *chain(*map(_by_cause, grouping([results[at] for at in plain], [cases[at] for at in plain]))),
    ]
    failures = [result for result in results if result.outcome.fails]
    gpus = Counter(host for host, _ in {(r.host, r.device_uuid) for r in results if r.device_uuid})
    examples = [_example(group) for group in groups]
    detailed = [*examples, *sorted(failures, key=lambda result: result.diagnosis is None)[:MOST_DETAILS]]
    shown = {(finding.case.kernel, finding.case.id) for finding, _ in findings}

    def small(result: Result) -> dict[str, Any]:
        return {
            "id": result.id,
            "outcome": result.outcome.value,
            "place": f"{result.kernel} on {_device(result)}",
            "message": result.message[:_LONGEST_MESSAGE],
            "command": reproducer(result, cwd, several_gpus=gpus[result.host] > 1),
            **_details(result),
        }

    return {
        "reports": [
            {"name": str(run.path), "started": run.started, "cases": len(run.results)} for run in runs
        ],
        "notices": [*(n for run in runs for n in run.notices), *_warnings(results)],
        "partial": any(run.parts_missing for run in runs),
        "failedTests": sum(len(run.failed_tests) for run in runs),
        "outcomes": [{"name": outcome.value, "fails": outcome.fails} for outcome in Outcome],
        "id": [result.id for result in results],
        "outcome": _coded(result.outcome.value for result in results),
        "kernel": _coded(result.kernel for result in results),
        "device": _coded(_device(result) for result in results),
        "test": _coded((result.test or "").partition("[")[0] for result in results),
        "message": _coded(result.message[:_LONGEST_MESSAGE] for result in results),
        "rule": _coded((result.stopped_by or {}).get("rule", "") for result in results),
        "length": [case and case.seq_len for case in shapes],
        "width": [case and case.head_dim for case in shapes],
        "regimes": [regime.name for regime in REGIMES],
        "features": OPTIONAL_FEATURES,
        "regime": _coded(
            tuple(regime.name for regime in regimes_of(case)) if case else () for case in shapes
        ),
        "feature": _coded(tuple(sorted(features_in_effect(case))) if case else () for case in shapes),
        "shrunk": [
            {"of": shrunk.of, "finished": shrunk.finished, **small(shrunk.result)}
            for run in runs
            for shrunk in run.shrunk
            if (shrunk.result.kernel, shrunk.result.id) not in shown
        ],
        "findings": [
            {
                "severity": finding.severity.value,
                "title": finding.title,
                "kernel": finding.case.kernel,
                "facts": [fact for fact in finding_facts(finding).items() if fact[1]],
                "case": small(finding.case),
                "members": [place[id(result)] for result in members],
            }
            for finding, members in findings
        ],
        "margin": [_figure(result, "margin") for result in results],
        "tflops": [_figure(result, "tflops") if _is_timed(result) else None for result in results],
        "micros": [_figure(result, "time_us") if _is_timed(result) else None for result in results],
        "commands": {
            place[id(result)]: reproducer(result, cwd, several_gpus=gpus[result.host] > 1)
            for result in failures
        },
        "details": {place[id(result)]: _details(result) for result in detailed},
        "groups": [
            {
                "headline": _headline(group),
                "evidence": group.evidence if group.atoms else "",
                "kernel": group.kernel,
                "outcome": group.outcome.value,
                "example": place[id(example)],
                "members": [place[id(result)] for result in group.failures],
            }
            for group, example in zip(groups, examples, strict=True)
        ],
    }


def _findings(runs: Sequence[ReportedRun]) -> list[tuple[Finding, list[Result]]]:
    """Each with its failures. Several shards, or GPUs, may have found the same fault."""
    joined: dict[object, tuple[Finding, list[Result]]] = {}
    for run in runs:
        failures = defaultdict(list)
        for result in run.results:
            if result.outcome.fails:
                failures[result.kernel, result.id].append(result)
        for found in run.findings:
            kernel = found.case.kernel
            members = joined.setdefault((kernel, found.severity, found.title, found.cause), (found, []))[1]
            members += [result for name in found.members for result in failures.pop((kernel, name), ())]
    return sorted(joined.values(), key=lambda pair: (pair[0].severity.rank, -len(pair[1])))


def _by_cause(group: FailureGroup) -> list[FailureGroup]:
    """Failures with different causes may meet the same condition."""
    members: defaultdict[str | None, list[Result]] = defaultdict(list)
    for result in group.failures:
        members[result.cause].append(result)
    if len(members.keys() - {None}) < 2:
        return [group]
    return [replace(group, failures=own, cause=cause or "not diagnosed") for cause, own in members.items()]


def _by_hint(results: Sequence[Result], cases: Sequence[Case | None]) -> list[FailureGroup]:
    """One declaration would mend all the failures of such a group, so they need no condition."""
    members: defaultdict[tuple[str, Outcome, str], list[tuple[float, Result]]] = defaultdict(list)
    for result, case in zip(results, cases, strict=True):
        if result.hint and result.outcome.fails:
            members[result.kernel, result.outcome, result.hint].append((flops(case) if case else 0, result))
    return [
        FailureGroup(
            kernel, outcome, Basis.HINT, (), [r for _, r in sorted(own, key=lambda pair: pair[0])], len(own)
        )
        for (kernel, outcome, _), own in sorted(members.items(), key=lambda item: -len(item[1]))
    ]


def _headline(group: FailureGroup) -> str:
    if group.basis is Basis.HINT:
        return f"{counted(len(group.failures), 'failure')} with the hint: {group.failures[0].hint}"
    return group.headline


def _example(group: FailureGroup) -> Result:
    """The smallest failure, or the smallest that was diagnosed."""
    return next((result for result in group.failures if result.diagnosis), group.failures[0])


def _coded(column: Iterable[Hashable]) -> dict[str, list[Any]]:
    index: dict[Hashable, int] = {}
    codes = [index.setdefault(text, len(index)) for text in column]
    return {"values": list(index), "codes": codes}


def _device(result: Result) -> str:
    return f"{result.device}, mocked as {result.rules_device}" if result.rules_device else result.device


def _warnings(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(warning for result in results for warning in result.warnings))[:20]


def _is_timed(result: Result) -> bool:
    return result.outcome is Outcome.PASSED and "rounds" in result.metrics


def _figure(result: Result, name: str) -> float | None:
    value = result.metrics.get(name)
    return float(f"{value:.4g}") if value is not None and 0 <= value < 1e300 else None


def _details(result: Result) -> dict[str, Any]:
    output = result.output
    if len(output) > 2 * _OUTPUT_ENDS:
        output = f"{output[:_OUTPUT_ENDS]}\n[left out; the report has it]\n{output[-_OUTPUT_ENDS:]}"
    return {"output": output, "diagnosis": result.diagnosis}
