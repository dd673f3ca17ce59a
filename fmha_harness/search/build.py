"""Builds a tier's cases for one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import compress, cycle, islice, product, zip_longest
from typing import NamedTuple

from fmha_harness.attention.precision.recipes import with_recipe
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.contract.claims import Claims
from fmha_harness.search import specials
from fmha_harness.search.axes import HARD_LENGTHS, Axes, Setting, axes
from fmha_harness.search.covering import cover

Admits = Callable[[FmhaArgs], bool]


class Tier(NamedTuple):
    arrays: list[tuple[bool, int]]
    """For each covering array: whether it uses the wide axes, and its strength."""
    specials: list[Setting]
    dropout: list[Setting]


TIERS = {
    "smoke": Tier([(False, 2)], specials.SMOKE, specials.DROPOUT),
    "standard": Tier([(False, 2), (True, 2)], specials.SMOKE + specials.STANDARD, specials.DROPOUT),
    "full": Tier(
        [(False, 2), (True, 2), (False, 3)],
        specials.SMOKE + specials.STANDARD + specials.FULL,
        specials.DROPOUT + specials.HUGE_DROPOUT,
    ),
}
_MOST_TRIES = 3000
_DROPOUT_EVERY, _DROPOUT_KEYS, _DROPOUT_RATES = 8, 300, (0.1, 0.5, 0.25)
"""One in so many rows of an array is run again with dropout, if its mask takes few calls to read."""


def build_tier(
    name: str, claims: Claims, admits: Admits, *, seed: int = 0, fixed: Setting | None = None
) -> list[FmhaArgs]:
    """Each value alone, then the combinations, cheapest first. `fixed` holds for every case.

    A value that the kernel refuses even alone appears only alone, so the report shows why it is left out.
    """
    tier = TIERS[name]
    common = {"seed": seed or None, **(fixed or {})}
    plain = _plainest(axes(claims, wide=False), common, admits)
    if common.get("recipe"):
        plain["precision"] = {}

    def varied(**changes: Setting) -> FmhaArgs:
        return _case(common, (plain | changes).values())

    alone: list[FmhaArgs] = []
    drops = "dropout_p" in claims.features
    particular = tier.specials + tier.dropout * drops + specials.BACKWARD * bool(common.get("backward"))
    combined = [varied(lengths={}, special=special) for special in particular]
    for wide, strength in tier.arrays:
        offered = axes(claims, wide=wide)
        if common.get("recipe"):
            offered["precision"] = [{}]
        cases = {axis: [varied(**{axis: setting}) for setting in offered[axis]] for axis in offered}
        alone += [case for turn in zip_longest(*cases.values()) for case in turn if case]
        taken = {axis: list(compress(offered[axis], map(admits, cases[axis]))) for axis in offered}
        rows = [_case(common, row) for row in cover(taken, strength, seed, compiles=claims.compiles)]
        combined += rows + _with_dropout(rows) * drops
        # In the array one feature can hide another, as a window hides a causal mask's fault on long keys.
        for axis, shape in product(taken.keys() - {"lengths", "head size"}, HARD_LENGTHS):
            others = [setting for setting in taken[axis] if setting != plain[axis]]
            chosen = others if wide or axis == "precision" else others[:: max(len(others) - 1, 1)]
            combined += filter(admits, (varied(lengths=shape, **{axis: setting}) for setting in chosen))
    return list(dict.fromkeys(alone + sorted(combined, key=lambda case: (flops(case), case.id))))


def _case(common: Setting, settings: Iterable[Setting]) -> FmhaArgs:
    fields: Setting = {}
    for setting in (*settings, common):
        fields |= setting
    return with_recipe(FmhaArgs(**fields))


def _with_dropout(rows: list[FmhaArgs]) -> list[FmhaArgs]:
    """As copies, not as an axis: dropout often takes another code path, and would leave the first untried."""
    short = [case for case in rows if case.seq_len <= _DROPOUT_KEYS][::_DROPOUT_EVERY]
    return [case._replace(dropout_p=rate) for case, rate in zip(short, cycle(_DROPOUT_RATES))]


def _plainest(all_axes: Axes, common: Setting, admits: Admits) -> dict[str, Setting]:
    """The first value of each axis, or the nearest to that which the kernel takes: some are causal only."""
    first = {axis: settings[0] for axis, settings in all_axes.items()}
    varied = ("lengths", "heads", "precision", "head size", "causal")
    for choice in islice(product(*(all_axes[axis][:8] for axis in varied)), _MOST_TRIES):
        plain = first | dict(zip(varied, choice, strict=True))
        if admits(_case(common, plain.values())):
            return plain
    return first
