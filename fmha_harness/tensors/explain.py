"""Words for a failure. The kernel can't be called again, so a cause must account for the whole result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import torch

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.diagnosis.causes import CauseSearch, cause_lines
from fmha_harness.diagnosis.formula import Formula
from fmha_harness.diagnosis.observation import observation_of
from fmha_harness.diagnosis.readback import spans
from fmha_harness.oracle.comparison import Output
from fmha_harness.oracle.remedies import can_apply, propose
from fmha_harness.oracle.sampling import QUICK, sample_rows
from fmha_harness.tensors.call import ArgumentError, UserCall
from fmha_harness.tensors.sequences import AXES
from fmha_harness.tensors.unpack import Unpacked, unpack
from fmha_harness.tensors.verdict import Element, TensorVerdict, inputs_of, passes

_OTHER_LAYOUT = {"bhsd": "bshd", "bshd": "bhsd"}
_LEAST_TELLING = 1.5
"""A result that only just fails is within the bounds of many formulas."""


def explain(unpacked: Unpacked, verdict: TensorVerdict, call: UserCall | None = None) -> str:
    """With the `call`, its layout is doubted too."""
    worst = verdict.worst
    assert worst
    batch = unpacked.batches[worst.run]
    sequence, head, row, channel = worst.at
    rows = sum(output.out[..., 0].numel() for output in unpacked.outputs)
    totals = {"out": rows * unpacked.problem.dv, "lse": rows}
    counts = [f"{wrong} of {totals[what]} elements of {what}" for what, wrong in verdict.wrong.items()]
    place = (
        f"sequence {batch.first + sequence}, head {head}, row {row} of {batch.group.queries} "
        f"(it sees {worst.keys_seen} of {batch.group.keys} keys)"
    ) + (f", channel {channel}" if worst.what == "out" else "")
    lines = [
        f"{' and '.join(counts)} are wrong",
        f"worst: {worst.what} at {place} is {worst.found:.6g}, "
        f"but should be {worst.wanted:.6g} +- {worst.limit:.2g} (margin {verdict.margin:.3g})",
        f"where: {_pattern(unpacked, verdict)}",
    ]
    if call and (other := other_layout(call)) and passes(unpack(other)):
        hint = (
            f'this passes if the tensors are {AXES[other.layout]}; if they are, pass layout="{other.layout}"'
        )
        return "\n".join([*lines, f"hint: {hint}"])
    causes = _causes(unpacked, worst) if verdict.margin > _LEAST_TELLING else []
    # An allowance that covers a mistake as well would only hide it.
    hints = () if causes and worst.keys_seen else _excuses(unpacked, worst)
    return "\n".join([*lines, *causes, *hints])


def other_layout(call: UserCall) -> UserCall | None:
    """The call with its heads and rows swapped, if it has a meaning so."""
    if not isinstance(call.layout, str) or call.layout not in _OTHER_LAYOUT or "block_table" in call.features:
        return None
    other = replace(call, layout=_OTHER_LAYOUT[call.layout])
    try:
        unpack(other)
    except ArgumentError:
        return None
    return other


def _pattern(unpacked: Unpacked, verdict: TensorVerdict) -> str:
    problem = unpacked.problem
    sizes = {
        "sequence": sum(group.sequences for group in problem.groups),
        "head": problem.heads,
        "row": max(group.queries for group in problem.groups),
        "channel": problem.dv,
    }
    places = [
        f"{word}{'s' * (len(hit) > 1)} {spans(sorted(hit))} of {sizes[word]}"
        for word, hit in verdict.places.items()
        # Some channels escape any fault by chance.
        if len(hit) < sizes[word] and (word != "channel" or 2 * len(hit) <= sizes[word])
    ]
    words = f"only in {'; '.join(places)}" if places else "in every sequence, head and row"
    return words + (f"; {verdict.not_finite} are NaN or infinite" if verdict.not_finite else "")


def _causes(unpacked: Unpacked, worst: Element) -> list[str]:
    problem = unpacked.problem
    quick = replace(problem, case=problem.case._replace(probe=QUICK))
    rows = [sample_rows(quick, batch.group, 0) for batch in unpacked.batches]
    rows[worst.run] = torch.cat([rows[worst.run], rows[worst.run].new_tensor([worst.at[2]])]).unique()
    seen = observation_of(problem, inputs_of(unpacked), unpacked.outputs, rows)
    if unpacked.empty_rows == "undefined":
        pairs = zip(seen.found, seen.expected, strict=True)
        seen = replace(seen, found=[found.with_empty_rows(e.keys_seen[..., 0] == 0) for found, e in pairs])
    if not seen.fails:  # it is within each element's bound, but no one denominator fits a row
        return []
    search = CauseSearch(None, [seen], confirm=lambda formula: _accounts_for(formula, unpacked, worst))
    return list(cause_lines(search.causes()))


def _accounts_for(formula: Formula, unpacked: Unpacked, worst: Element) -> bool:
    """For every element, by its values, and not by a bound that is wide enough for the right answer too."""
    if not passes(unpacked, formula, first=worst):
        return False
    outputs = list(unpacked.outputs)
    out, lse = (None if part is None else part.clone() for part in outputs[worst.run])
    mended = out if worst.what == "out" else lse
    assert out is not None
    assert mended is not None
    mended[worst.at[: mended.dim()]] = worst.wanted
    outputs[worst.run] = Output(out, lse)
    return not passes(replace(unpacked, outputs=outputs), formula, first=worst)


def _excuses(unpacked: Unpacked, worst: Element) -> Iterator[str]:
    """The fewest declarations under which the result passes."""
    problem = unpacked.problem
    offered = (["empty_rows"] if unpacked.empty_rows == "zeros" else []) + [
        name for name in ALLOWANCES if name not in problem.claims.allows and can_apply(name, problem)
    ]

    def suffice(names: tuple[str, ...]) -> bool:
        under = unpacked.allowing((*problem.claims.allows, *(name for name in names if name in ALLOWANCES)))
        return passes(replace(under, empty_rows="undefined") if "empty_rows" in names else under, first=worst)

    if not suffice(tuple(offered)):
        return
    for count in range(1, len(offered) + 1):
        if found := list(filter(suffice, combinations(offered, count))):
            yield from (
                _excuse(names, problem.claims.allows) for names in (found if count == 1 else found[:1])
            )
            return


def _excuse(names: tuple[str, ...], allowed: tuple[str, ...]) -> str:
    proposal = propose(names, allowed)
    return f"hint: this passes if {proposal.meaning}. If that is meant, declare {proposal.code}"
