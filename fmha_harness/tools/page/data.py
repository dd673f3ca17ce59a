"""What the page's script is given. Cases are columns, and repeated text is stored once, to keep it small."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.results.text import reproducer
from fmha_harness.tools.triage.groups import Group, group_failures
from fmha_harness.tools.triage.run import Run, case_of

MOST_DETAILS = 1000
"""Failures whose output and heat maps are kept. Every failure keeps its message and its reproducer."""
_OUTPUT_ENDS = 2000
_LONGEST_MESSAGE = 500


def page_data(runs: Sequence[Run], cwd: Path) -> dict[str, Any]:
    results = [result for run in runs for result in run.results]
    cases = [case_of(result) for result in results]
    shapes = [case and case.as_fmha() for case in cases]
    place = {id(result): at for at, result in enumerate(results)}
    groups = group_failures(results, cases)
    failures = [result for result in results if result.outcome.fails]
    gpus = Counter(host for host, _ in {(r.host, r.device_uuid) for r in results if r.device_uuid})
    examples = [_example(group) for group in groups]
    detailed = [*examples, *sorted(failures, key=lambda result: result.diagnosis is None)[:MOST_DETAILS]]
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
                "headline": group.headline,
                "kernel": group.kernel,
                "outcome": group.outcome.value,
                "example": place[id(example)],
                "members": [place[id(result)] for result in group.failures],
            }
            for group, example in zip(groups, examples, strict=True)
        ],
    }


def _example(group: Group) -> Result:
    """The smallest failure, or the smallest that was diagnosed."""
    return next((result for result in group.failures if result.diagnosis), group.failures[0])


def _coded(column: Iterable[str]) -> dict[str, list[Any]]:
    index: dict[str, int] = {}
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
