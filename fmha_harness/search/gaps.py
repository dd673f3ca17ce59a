"""What a search has not verified, and why."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import combinations, product
from typing import NamedTuple

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Role
from fmha_harness.attention.features import FEATURES, in_force
from fmha_harness.attention.features.run import FAR_PROBES
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length
from fmha_harness.contract.limits import needed_parameters, refusal
from fmha_harness.devices.device import Device
from fmha_harness.errors import CaseError
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.search.axes import Sketch
from fmha_harness.search.grids import LARGEST_AXIS, Grids
from fmha_harness.search.regimes import REGIMES, regimes_of
from fmha_harness.search.space import Space
from fmha_harness.wording import printable, shortened

_ATTENTION = [feature for feature in FEATURES if feature.role is Role.ATTENTION]
_REASON_LENGTH = 120


class _Extreme(NamedTuple):
    """A kind of case that few of a tier's are, or only those of a larger tier."""

    name: str
    tier: str
    holds: Callable[[FmhaArgs], bool]
    parameter: str | None = None
    """Without it, a kernel can't be given such a case."""


def _reaches(offset: int, case: FmhaArgs) -> bool:
    rows = max(case.num_head * query_length(case), (case.num_kv_heads or case.num_head) * case.seq_len)
    return max(FAR_PROBES.get(case.probe or "", 0), case.batch * rows * case.head_dim) >= offset


_GRID = "grids past 65,535"
_EXTREMES = (
    _Extreme("positions past 2^16", "smoke", lambda case: case.seq_len > 1 << 16),
    _Extreme("offsets past 2^31", "smoke", partial(_reaches, 1 << 31)),
    _Extreme("offsets past 2^32", "smoke", partial(_reaches, 1 << 32)),
    _Extreme(_GRID, "smoke", lambda case: case.batch * case.num_head > LARGEST_AXIS),
    _Extreme(
        "4,096 queries or more on as many keys", "standard", lambda c: min(query_length(c), c.seq_len) >= 4096
    ),
    _Extreme(
        "scales of 0 or less",
        "full",
        lambda case: case.scale_bmm1 is not None and case.scale_bmm1 <= 0,
        "scale",
    ),
)
_LARGE = [extreme.name for extreme in _EXTREMES if extreme.tier == "smoke"]
_MOST_NAMED = 6
_TIERS = ("smoke", "standard", "full")


def unseen_on(device: Device, wrapper: str | None) -> str:
    """The faults that no case can show where it runs."""
    if device.simulated:
        return "miscompiles, races within a program, and speed: the GPU was simulated"
    if not device.is_gpu:
        return (
            "races, stray reads that leave the result right, and whatever only a GPU does: it ran on no GPU"
        )
    fix = (
        f"only as far as {wrapper} finds them"
        if wrapper
        else "--wrap racecheck and --wrap memcheck find them"
    )
    return f"races and stray reads that leave the result right: {fix}"


class Gaps:
    def __init__(
        self, claims: Claims, spaces: Sequence[Space], grids: Grids, *, declared: bool, tier: str, unseen: str
    ) -> None:
        """A binary's claims are not `declared`: they are all that it might take."""
        self._claims, self._spaces, self._declared = claims, spaces, declared
        self._tier, self._unseen, self._grids = tier, unseen, grids
        self._skipped: dict[str, str] = {}
        """Why a case of an extreme kind was skipped."""
        self._offered = {name: feature for space in spaces for name, feature in space.features.items()}
        self._outcomes: defaultdict[object, Counter[Outcome]] = defaultdict(Counter)
        """By the name of a regime, a feature, a precision or an extreme; and by pairs of the first two."""
        self._given = {"scale"}
        """The parameters that a launched case gave a value."""

    def note(self, case: FmhaArgs, result: Result) -> None:
        extremes = [extreme.name for extreme in _EXTREMES if extreme.holds(case)]
        if stop := result.outcome is Outcome.SKIPPED and result.stopped_by:
            self._skipped |= dict.fromkeys(extremes, stop["reason"])
        if result.outcome is Outcome.SKIPPED or result.had_nothing_to_compare:
            return
        features = [feature for feature in in_force(case, self._claims) if feature.role is Role.ATTENTION]
        regimes = [regime.name for regime in regimes_of(case, self._claims)]
        names = [feature.name for feature in features]
        for key in (*regimes, *names, *extremes, case.precision, *product(regimes, names)):
            self._outcomes[key][result.outcome] += 1
        self._given.update(needed_parameters(case))
        self._given.update(["kv_lens"] if "block_table" in self._given else ())
        self._given.update(name for feature in features for name in feature.given(case, self._claims))

    def lines(self, *, whole: bool) -> list[str]:
        """Unless the tier was run `whole`, most gaps are only cases that were not reached."""
        claims = self._claims
        lines = list(_grouped((f"parameter {name}", why) for name, why in self._idle_parameters().items()))
        missing = [name for name in (*(r.name for r in REGIMES), *self._offered) if not self._has_pass(name)]
        lines += _grouped((name, self._why(name, whole)) for name in missing)
        if whole:
            lines += _grouped(self._features_in_regimes())
        if self._declared:
            lines += _grouped(self._skipped_pairs())
        lines += _grouped(self._extremes(whole))
        if self._declared and claims.differentiable and "gradients" not in self._outcomes:
            lines.append("gradients: --backward checks them")
        unclaimed = [
            f.key for f in _ATTENTION if f.key and not f.is_claimed(claims) and f.key not in claims.features
        ]
        unclaimed.sort(key=lambda name: name != "scale")  # the one that nearly every kernel should have
        if self._declared and unclaimed:
            lines.append(f"not claimed: it has no parameter named {', '.join(unclaimed)}")
        return ["Not tested:", *(f"  {printable(line)}" for line in (*lines, self._unseen))]

    def summary(self, *, whole: bool) -> list[str]:
        """The last is what the device can't show."""
        names = (*(regime.name for regime in REGIMES), *self._offered)
        missing = [name for name in names if not self._has_pass(name) and name != "precision"]
        failed = [name for name in missing if any(outcome.fails for outcome in self._outcomes.get(name, ()))]
        refused = [
            name for name in missing if name not in failed and any(name in s.reasons for s in self._spaces)
        ]
        parts = {
            "the parameters {}": list(self._idle_parameters()),
            "{}, which it does not take": [name for name in refused if name != "shared prefix pages"],
            "{}" if whole else "{}, which were not reached": [
                n for n in missing if n not in (*failed, *refused)
            ],
        }
        summary = [words.format(_first_few(some)) for words, some in parts.items() if some]
        if self._declared and "scale" not in self._claims.features:
            summary.append("other scales than d ** -0.5")
        if self._declared and self._claims.differentiable and "gradients" not in self._outcomes:
            summary.append("gradients (--backward)")
        large = {
            name: why for name, why in self._extremes(whole) if name in _LARGE and name not in self._outcomes
        }
        by_reason = _grouped(large.items()) if whole and self._declared else ()
        summary += [shortened(line).replace(": ", ", as ", 1) for line in by_reason]
        if tiers := _TIERS[_TIERS.index(self._tier) + 1 :]:
            summary.append(f"the largest sizes (--tier {' or '.join(tiers)})")
        return [
            *summary,
            self._unseen.replace(": ", ", as ", 1) if "--wrap" not in self._unseen else self._unseen,
        ]

    def unverified_regimes(self) -> list[str]:
        return [f"the regime {name}" for name in self._only(Outcome.UNVERIFIED, (r.name for r in REGIMES))]

    def caveats(self) -> list[str]:
        """The gaps that a reader of a green verdict would least expect."""
        parts = (*self._offered, *self._claims.precisions, "gradients", *(regime.name for regime in REGIMES))
        features = [name for name in parts if name not in (regime.name for regime in REGIMES)]
        listed = {
            "these parameters were never given a value": list(self._idle_parameters()),
            "these only xfailed": self._only(Outcome.XFAILED, parts),
            "these have only unverified cases": self._only(Outcome.UNVERIFIED, features),
        }
        return [f"{words}: {_first_few(names)}" for words, names in listed.items() if names]

    def _only(self, outcome: Outcome, names: Iterable[str]) -> list[str]:
        return [
            name for name in names if not self._has_pass(name) and outcome in self._outcomes.get(name, ())
        ]

    def _idle_parameters(self) -> dict[str, str]:
        if not self._declared:
            return {}
        idle = dict.fromkeys(self._claims.unknown, "left at its default, as the contract lacks it")
        for feature in _ATTENTION:
            names = [p.name for p in feature.parameters if p.name in self._claims.features]
            is_offered = feature.name in self._offered
            why = "no case gave it a value" if is_offered else "no case here calls for it"
            idle |= {name: why for name in names if name not in self._given}
        return idle

    def _features_in_regimes(self) -> Iterator[tuple[str, str]]:
        for name in filter(self._has_pass, self._offered):
            by_reason = defaultdict(list)
            for regime in REGIMES:
                if self._has_pass(regime.name) and not self._has_pass(pair := (regime.name, name)):
                    refusals = (space.refusal_of(regime, name) for space in self._spaces)
                    reason = self._ended(pair) or next(filter(None, refusals), "no case has both")
                    by_reason[reason].append(regime.name)
            yield from ((f"{name} in {' or '.join(regimes)}", why) for why, regimes in by_reason.items())

    def _skipped_pairs(self) -> dict[tuple[str, str], None]:
        """Of features that the kernel claims, and that the contract takes one at a time but not together."""
        pairs: dict[tuple[str, str], str] = {}
        for space in self._spaces:
            settings = {name: list(_alone(space, name)) for name in space.settings if space.plain}
            for one, other in combinations(settings, 2):
                for first, second in product(settings[one], settings[other]):
                    if reason := _contract_refusal(space, first | second):
                        # One example will do of reasons that differ only in their numbers.
                        pairs.setdefault((f"{one} with {other}", re.sub(r"\d+", "", reason)), reason)
        return {(pair, reason): None for (pair, _), reason in pairs.items()}

    def _extremes(self, whole: bool) -> Iterator[tuple[str, str]]:
        for name, tier, _, parameter in _EXTREMES:
            if not self._has_pass(name) and parameter in (None, *self._claims.features):
                if _TIERS.index(tier) > _TIERS.index(self._tier):
                    yield name, f"left to --tier {tier}"
                else:
                    why = "no such case was taken" if whole else "not reached before the run stopped"
                    slow = self._grids.left_out if name == _GRID else None
                    yield name, self._ended(name) or self._skipped.get(name) or slow or why

    def _why(self, name: str, whole: bool) -> str:
        reasons = (space.reasons[name] for space in self._spaces if name in space.reasons)
        return self._ended(name) or next(
            reasons, "no case has it" if whole else "not reached before the run stopped"
        )

    def _has_pass(self, key: object) -> bool:
        return key in self._outcomes and self._outcomes[key][Outcome.PASSED] > 0

    def _ended(self, key: object) -> str | None:
        outcomes = self._outcomes.get(key)
        return f"tested, but no case passed (mostly {outcomes.most_common(1)[0][0]})" if outcomes else None


def _alone(space: Space, name: str) -> Iterator[Sketch]:
    """Each precision, or the first and last setting of another feature, as far as it is taken by itself."""
    values = [value for value in space.values[name] if space.settings[name][value]]
    for value in values if name == "precision" else dict.fromkeys((values[0], values[-1])):
        if not _contract_refusal(space, {name: value}):
            yield {name: value}


def _contract_refusal(space: Space, settings: Sketch) -> str | None:
    assert space.plain
    try:
        return refusal(space.case(space.plain | settings), space.claims)
    except CaseError as error:
        return str(error)


def _first_few(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names) if more < 2 else f"{', '.join(names[:_MOST_NAMED])} and {more} more"


def _grouped(gaps: Iterable[tuple[str, str]]) -> Iterator[str]:
    names = defaultdict(list)
    for name, reason in gaps:
        names[reason].append(name)
    return (f"{', '.join(some)}: {reason[:_REASON_LENGTH]}" for reason, some in names.items())
