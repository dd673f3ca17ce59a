"""What a search has not verified, and why."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature, Role
from fmha_harness.attention.features import FEATURES, in_force
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.limits import needed_parameters
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.search.regimes import REGIMES, regimes_of
from fmha_harness.search.space import Space
from fmha_harness.wording import printable

_ATTENTION = [feature for feature in FEATURES if feature.role is Role.ATTENTION]
_MOST_PAIRS = 4
_REASON_LENGTH = 120


class Gaps:
    def __init__(self, claims: Claims, spaces: Sequence[Space], *, declared: bool) -> None:
        """A binary's claims are not `declared`: they are all that it might take."""
        self._claims, self._spaces, self._declared = claims, spaces, declared
        self._outcomes: defaultdict[object, Counter[Outcome]] = defaultdict(Counter)
        """By the name of a regime or a feature, and by the pair of both."""
        self._passed: set[str] = set()
        """The parameters that a launched case passed."""

    def note(self, case: FmhaArgs, result: Result) -> None:
        if result.outcome is Outcome.SKIPPED:
            return
        features = [feature for feature in in_force(case, self._claims) if feature.role is Role.ATTENTION]
        regimes, names = (
            [regime.name for regime in regimes_of(case, self._claims)],
            [feature.name for feature in features],
        )
        for key in (*regimes, *names, *((regime, name) for regime in regimes for name in names)):
            self._outcomes[key][result.outcome] += 1
        self._passed.update(needed_parameters(case), ["kv_lens"] * ("block_table" in self._passed))
        for feature in features:  # precision is always in force, but its scales are only for 8 bits
            names = [p.name for p in feature.parameters if feature.name != "precision"]
            self._passed.update(names, feature.needs(case) if feature.is_always_on(self._claims) else ())

    def lines(self, *, whole: bool) -> list[str]:
        """Unless the tier was run `whole`, most gaps are only cases that were not reached."""
        claims = self._claims
        offered = {name: feature for space in self._spaces for name, feature in space.features.items()}
        lines = self._parameters(offered) if self._declared else []
        missing = [
            name for name in (*(regime.name for regime in REGIMES), *offered) if not self._has_pass(name)
        ]
        lines += _grouped((name, self._why(name, whole)) for name in missing)
        if whole:
            lines += list(_grouped(self._pairs(offered)))[:_MOST_PAIRS]
        if self._declared and claims.differentiable and "gradients" not in self._outcomes:
            lines.append("gradients: --backward checks them")
        unclaimed = [
            f.key for f in _ATTENTION if f.key and not f.is_claimed(claims) and f.key not in claims.features
        ]
        unclaimed.sort(key=lambda name: name != "scale")  # the one that nearly every kernel should have
        if self._declared and unclaimed:
            lines.append(f"not claimed: it has no parameter named {', '.join(unclaimed)}")
        return ["Not tested:", *(f"  {printable(line)}" for line in lines)] if lines else []

    def unverified_regimes(self) -> list[str]:
        return [
            f"the regime {regime.name}"
            for regime in REGIMES
            if not self._has_pass(regime.name) and Outcome.UNVERIFIED in self._outcomes.get(regime.name, ())
        ]

    def _parameters(self, offered: dict[str, Feature]) -> list[str]:
        idle = [
            (f"parameter {name}", "never passed, as the contract lacks it") for name in self._claims.unknown
        ]
        for feature in _ATTENTION:
            names = [p.name for p in feature.parameters if p.name in self._claims.features]
            why = "never passed" if feature.name in offered else "never passed, as no case here calls for it"
            idle += [(f"parameter {name}", why) for name in names if name not in self._passed]
        return list(_grouped(dict.fromkeys(idle)))

    def _pairs(self, offered: dict[str, Feature]) -> Iterator[tuple[str, str]]:
        for name in filter(self._has_pass, offered):
            by_reason = defaultdict(list)
            for regime in REGIMES:
                if self._has_pass(regime.name) and not self._has_pass(pair := (regime.name, name)):
                    refusals = (space.refusal_of(regime, name) for space in self._spaces)
                    reason = self._ended(pair) or next(filter(None, refusals), "no case has both")
                    by_reason[reason].append(regime.name)
            yield from ((f"{name} in {' or '.join(regimes)}", why) for why, regimes in by_reason.items())

    def _why(self, name: str, whole: bool) -> str:
        reasons = (space.reasons[name] for space in self._spaces if name in space.reasons)
        return self._ended(name) or next(reasons, "no case has it" if whole else "not in the part that ran")

    def _has_pass(self, key: object) -> bool:
        return key in self._outcomes and self._outcomes[key][Outcome.PASSED] > 0

    def _ended(self, key: object) -> str | None:
        outcomes = self._outcomes.get(key)
        return f"no case passed (mostly {outcomes.most_common(1)[0][0]})" if outcomes else None


def _grouped(gaps: Iterable[tuple[str, str]]) -> Iterator[str]:
    names = defaultdict(list)
    for name, reason in gaps:
        names[reason].append(name)
    return (f"{', '.join(some)}: {reason[:_REASON_LENGTH]}" for reason, some in names.items())
