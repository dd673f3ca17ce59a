"""What a search has verified."""

from __future__ import annotations

from collections import Counter, defaultdict
from statistics import median
from typing import Any

from fmha_harness.attention.cache_format import OWN
from fmha_harness.attention.claims import Claims
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length
from fmha_harness.contract.limits import needed_parameters
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.search.regimes import regimes_of
from fmha_harness.wording import counted


class Coverage:
    def __init__(self, claims: Claims) -> None:
        self._claims, self._passed = claims, 0
        self._verified: defaultdict[str, set[object]] = defaultdict(set)
        self._margins: list[float] = []
        self._recipe_errors: list[float] = []
        self._rows = Counter[str]()

    def note(self, case: FmhaArgs, result: Result) -> None:
        if result.outcome is not Outcome.PASSED:
            return
        self._passed += 1
        verified = self._verified
        verified["precisions"].add(case.precision)
        others = {
            "paged KV": case.layout == "paged_kv",
            "GQA": case.num_kv_heads,
            "ragged batches": case.kv_lens and {"kv_lens", "cu_seqlens_q"} & set(self._claims.features),
            "gradients": case.backward,
            "sequences of calls": case.after,
        }
        others[f"a cache of {str(case.kv_precision).removeprefix(OWN)}"] = case.kv_precision
        others |= {"dummy sequences": case.dummies, "append": case.append or "k_new" in self._claims.required}
        named = (name for name in needed_parameters(case) if not name.startswith(("k_", "v_")))
        verified["features"].update(named, (name for name in others if others[name]))
        verified["regimes"].update(regime.name for regime in regimes_of(case, self._claims))
        verified["head sizes"].add(case.head_dim)
        verified["queries"].update(case.q_lens or [query_length(case)])
        verified["keys"].update(case.kv_lens or [case.seq_len])
        if "recipe_error" in result.metrics:
            self._recipe_errors.append(result.metrics["recipe_error"])
        if "margin" in result.metrics:  # a binary reports none
            self._margins.append(result.metrics["margin"])
        self._rows.update({name: int(result.metrics.get(name, 0)) for name in ("rows", "rows_checked")})

    def summary(self) -> list[str]:
        verified = self._verified
        if not verified:
            return []
        named = [", ".join(sorted(map(str, verified[name]))) for name in ("precisions", "features")]
        sizes = [f"{_extent(verified[name])} {name}" for name in ("queries", "keys")]
        sizes[0] = "1 query" if verified["queries"] == {1} else sizes[0]
        types = named[0].replace("fp16_fp32", "fp16") if "fp16" not in verified["precisions"] else named[0]
        return list(filter(None, (types, named[1], *sizes, f"head size {_extent(verified['head sizes'])}")))

    def lines(self) -> list[str]:
        lines = []
        if self._verified:
            lines += [f"Verified in {counted(self._passed, 'case')}:"]
            lines += [f"  {name}: {_listing(values)}" for name, values in self._verified.items() if values]
            if self._rows["rows"]:
                share = self._rows["rows_checked"] / self._rows["rows"]
                worst = f"; worst error: {max(self._margins):.2f} of its bound" if self._margins else ""
                lines.append(f"  rows compared: {share:.1%}{worst}")
            if self._recipe_errors:
                typical = median(self._recipe_errors)
                lines.append(f"  error from quantizing the inputs, not charged to the kernel: {typical:.1%}")
        return lines


def _extent(values: set[Any]) -> str:
    return f"{min(values):,} to {max(values):,}" if len(values) > 1 else f"{min(values):,}"


def _listing(values: set[object]) -> str:
    ordered = sorted(values)  # type: ignore[type-var]
    if len(ordered) > 12 and isinstance(ordered[0], int):
        return f"{len(ordered)} values from {ordered[0]} to {ordered[-1]}"
    return ", ".join(map(str, ordered))
