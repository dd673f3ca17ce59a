"""A plan as tables for a terminal, as Markdown, or as JSON."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from fmha_harness.results.text import markdown_table, table
from fmha_harness.tools.planning.plan import STOPPED, Fates, Plan, launched

SCHEMA = 1
_Tabulator = Callable[[Sequence[str], Iterable[Sequence[object]]], list[str]]


def _as_tables(tabulate: _Tabulator, plan: Plan) -> str:
    gpus = plan.gpus.values()
    totals = [gpu.fates for gpu in gpus]
    sweeps = dict.fromkeys(sweep for gpu in gpus for sweep in gpu.sweeps)
    by_sweep = [(sweep, [gpu.sweeps.get(sweep, Counter()) for gpu in gpus]) for sweep in sweeps]
    runs = [
        (name, max(fates.total() for fates in row), *map(launched, row))
        for name, row in (*by_sweep, ("total", totals))
    ]
    lines = [f"Build gates: {' '.join(sorted(plan.scope.gates)) or 'none set'}", ""]
    lines += tabulate(["cases that run", "of", *plan.gpus], runs)
    ranked = [fate for fate, _ in sum(totals, Counter()).most_common()]
    for title, effects in (("stopped by", STOPPED), ("run, but prove nothing", ("xfail", "unverified"))):
        rows = [
            (
                fate.rule if fate.effect == "skip" else " by ".join(filter(None, fate)),
                *(t[fate] for t in totals),
            )
            for fate in ranked
            if fate.effect in effects
        ]
        lines += ["", *tabulate([title, *plan.gpus], rows)] if rows else []
    return "\n".join(lines)


def _as_json(plan: Plan) -> str:
    gpus = {
        label: {
            "device": str(plan.scope.gpus[label]),
            **_counts(gpu.fates),
            "sweeps": {sweep: _counts(fates) for sweep, fates in gpu.sweeps.items()},
        }
        for label, gpu in plan.gpus.items()
    }
    return json.dumps({"schema": SCHEMA, "gates": sorted(plan.scope.gates), "gpus": gpus}, indent=2)


def _counts(fates: Fates) -> dict[str, Any]:
    def by_rule(*effects: str) -> dict[str, int]:
        rules: Counter[str] = Counter()
        for fate, count in fates.items():
            rules[fate.rule] += count if fate.effect in effects else 0
        return dict((+rules).most_common())

    return {
        "cases": fates.total(),
        "run": launched(fates),
        "unverified": sum(by_rule("unverified").values()),
        "xfail": by_rule("xfail"),
        "stopped_by": by_rule(*STOPPED),
    }


FORMATS: dict[str, Callable[[Plan], str]] = {
    "table": partial(_as_tables, table),
    "markdown": partial(_as_tables, markdown_table),
    "json": _as_json,
}
