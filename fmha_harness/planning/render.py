"""A plan as tables for a terminal, as Markdown, or as JSON."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from fmha_harness.planning.plan import STOPPED, Plan, Rulings, launched
from fmha_harness.results.text import markdown_table, table

SCHEMA = 1
_Tabulator = Callable[[Sequence[str], Iterable[Sequence[object]]], list[str]]


def _as_tables(tabulate: _Tabulator, plan: Plan) -> str:
    gpus = plan.gpus.values()
    totals = [gpu.rulings for gpu in gpus]
    sweeps = dict.fromkeys(sweep for gpu in gpus for sweep in gpu.sweeps)
    by_sweep = [(sweep, [gpu.sweeps.get(sweep, Counter()) for gpu in gpus]) for sweep in sweeps]
    runs = [
        (name, max(rulings.total() for rulings in row), *map(launched, row))
        for name, row in (*by_sweep, ("total", totals))
    ]
    lines = [f"Build gates: {' '.join(sorted(plan.scope.gates)) or 'none set'}", ""]
    lines += tabulate(["cases that run", "of", *plan.gpus], runs)
    ranked = [ruling for ruling, _ in sum(totals, Counter()).most_common()]
    for title, effects in (("stopped by", STOPPED), ("run, but prove nothing", ("xfail", "unverified"))):
        rows = [
            (
                ruling.rule if ruling.effect == "skip" else " by ".join(filter(None, ruling)),
                *(t[ruling] for t in totals),
            )
            for ruling in ranked
            if ruling.effect in effects
        ]
        lines += ["", *tabulate([title, *plan.gpus], rows)] if rows else []
    return "\n".join(lines)


def _as_json(plan: Plan) -> str:
    gpus = {
        label: {
            "device": str(plan.scope.gpus[label]),
            **_counts(gpu.rulings),
            "sweeps": {sweep: _counts(rulings) for sweep, rulings in gpu.sweeps.items()},
        }
        for label, gpu in plan.gpus.items()
    }
    return json.dumps({"schema": SCHEMA, "gates": sorted(plan.scope.gates), "gpus": gpus}, indent=2)


def _counts(rulings: Rulings) -> dict[str, Any]:
    def by_rule(*effects: str) -> dict[str, int]:
        rules: Counter[str] = Counter()
        for ruling, count in rulings.items():
            rules[ruling.rule] += count if ruling.effect in effects else 0
        return dict((+rules).most_common())

    return {
        "cases": rulings.total(),
        "run": launched(rulings),
        "unverified": sum(by_rule("unverified").values()),
        "xfail": by_rule("xfail"),
        "stopped_by": by_rule(*STOPPED),
    }


FORMATS: dict[str, Callable[[Plan], str]] = {
    "table": partial(_as_tables, table),
    "markdown": partial(_as_tables, markdown_table),
    "json": _as_json,
}
