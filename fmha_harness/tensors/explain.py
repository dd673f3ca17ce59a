"""Words for a failure. The kernel can't be called again, so a cause must account for the whole result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.diagnosis.formula import Formula, weighed
from fmha_harness.diagnosis.formulas import known_formulas
from fmha_harness.diagnosis.inference import scaled
from fmha_harness.diagnosis.readback import spans
from fmha_harness.oracle.output import Output
from fmha_harness.oracle.reference import Block
from fmha_harness.oracle.remedies import can_apply, propose
from fmha_harness.tensors.call import ArgumentError, UserCall
from fmha_harness.tensors.sequences import AXES
from fmha_harness.tensors.unpack import Unpacked, unpack
from fmha_harness.tensors.verdict import RIGHT, Element, TensorVerdict, blocks_under, passes

_OTHER_LAYOUT = {"bhsd": "bshd", "bshd": "bhsd"}
_MOST_RIVALS = 3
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
    causes = list(_causes(unpacked, worst)) if verdict.margin > _LEAST_TELLING else []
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


def _causes(unpacked: Unpacked, worst: Element) -> Iterator[str]:
    if worst.what == "out" and not any(output.out.any() for output in unpacked.outputs):
        yield "cause: the output is all zeros"
        return
    of_right = _misfit(RIGHT, unpacked, worst)
    for guesses in (known_formulas(unpacked.problem), _inferred(unpacked, worst)):
        fitting: dict[str, str] = {}
        for formula in guesses:
            is_nearer = formula.name not in fitting and not _misfit(formula, unpacked, worst) >= of_right
            if is_nearer and _accounts_for(formula, unpacked, worst):
                fitting[formula.name] = formula.text
        if len(fitting) == 1:
            yield f"cause: {fitting.popitem()[1]}"
            return
        if fitting:
            if len(fitting) <= _MOST_RIVALS:
                yield f"these tensors can't tell whether {'; or '.join(fitting.values())}"
            return


def _misfit(formula: Formula, unpacked: Unpacked, worst: Element) -> float:
    """The sum of the squared errors in the worst row of every head. It is cheap, as it needs no bound."""
    rows = slice(worst.at[2], worst.at[2] + 1)
    out, lse = unpacked.outputs[worst.run].of_rows(rows)
    total = 0.0
    for _, plain in blocks_under(formula, unpacked, worst.run, rows):
        block = formula.amend(plain)
        found, wanted = (
            (out, block.out) if lse is None or worst.what == "out" else (lse[..., None], block.lse)
        )
        found, wanted = found[block.index].double(), wanted.flatten(1, 2)
        total += float((found - wanted).where(found != wanted, 0).square().sum())
    return total


def _accounts_for(formula: Formula, unpacked: Unpacked, worst: Element) -> bool:
    """By its values, and not by a bound that is wide enough for the right answer too."""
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


def _inferred(unpacked: Unpacked, worst: Element) -> Iterator[Formula]:
    """Formulas whose terms are read from the worst row."""
    if worst.what != "out" or not worst.keys_seen or not math.isfinite(worst.found):
        return
    key, keys = _likeliest_key(unpacked, worst), unpacked.batches[worst.run].group.keys
    if key < keys - 1 or len(unpacked.batches) == 1:
        words = "the last key" if key == keys - 1 else f"key {key} of {keys}"
        yield Formula("key_dropped", f"{words} is left out", amend=partial(_without_key, key))
    else:
        yield Formula("key_dropped", "each sequence's last key is left out", amend=partial(_without_key, -1))
    if right := unpacked.problem.scale:
        scale = right * 2 ** _likeliest_power(unpacked, worst)
        yield scaled("wrong_scale", f"the scores are scaled by about {scale:.4g}, not by {right:.4g}", scale)


def _without_key(key: int, block: Block) -> Block:
    dropped = key if key >= 0 else len(block.tile.key) - 1
    return weighed(block, block.scores, block.visible & (block.tile.key != dropped))


def _worst_row(unpacked: Unpacked, worst: Element) -> tuple[Block, tuple[int, ...]]:
    """Its block, and its index there."""
    sequence, head, row, _ = worst.at
    for _, block in blocks_under(RIGHT, unpacked, worst.run, slice(row, row + 1)):
        sequences, heads, _ = block.index
        if sequences.start <= sequence < sequences.stop and heads.start <= head < heads.stop:
            return block, (sequence - sequences.start, *divmod(head - heads.start, block.tile.group), 0)
    raise IndexError(worst.at)


def _likeliest_key(unpacked: Unpacked, worst: Element) -> int:
    """Without key j, the output moves by p / (1 - p) * (out - v_j)."""
    block, at = _worst_row(unpacked, worst)
    error = unpacked.outputs[worst.run].out[worst.at[:3]].double() - block.out[at]
    odds = block.weights[at] / (1 - block.weights[at])
    misfit = (odds[:, None] * (block.out[at] - block.v[at[:2]].double()) - error).square().sum(-1)
    return int(misfit.nan_to_num(math.inf).argmin())


def _likeliest_power(unpacked: Unpacked, worst: Element) -> float:
    """The power of two by which the scale is off, from the worst row of every head."""

    def misfit(power: float) -> float:
        return _misfit(scaled("", "", unpacked.problem.scale * 2**power), unpacked, worst)

    least, best = min((misfit(power), float(power)) for power in range(-4, 5))
    for step in (
        2.0**-halvings for halvings in range(1, round(-math.log2(unpacked.problem.format.roundoff)) + 3)
    ):
        least, best = min((least, best), *((misfit(power), power) for power in (best - step, best + step)))
    return best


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
