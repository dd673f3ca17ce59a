"""Wrong ways to scale, cap and bias the scores, and to count a sink."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fmha_harness.oracle.diagnosis.formula import Formula, Given, Tile
from fmha_harness.oracle.diagnosis.variations import HEAD_SIZE, HEADS, LENGTH, SCALE
from fmha_harness.oracle.problem import Problem, dtype_of
from fmha_harness.oracle.reference import Block


def formulas(problem: Problem) -> Iterator[Formula]:
    yield from _scales(problem)
    if cap := problem.softcap:
        yield Formula("softcap_ignored", "the softcap is not applied", partial(_capped, None))
        early = partial(_capped, abs(cap * problem.scale))
        yield Formula(
            "softcap_before_scale", "the softcap is applied before the scale", early, varied=(SCALE,)
        )
        text = "the softcap is applied after the mask, so hidden keys come back with a score of -softcap"
        yield Formula("softcap_after_mask", text, amend=partial(_cap_masked, cap))
    if cap and problem.has_alibi:
        late = partial(_cap_biased, cap)
        yield Formula("softcap_after_alibi", "the softcap is applied after ALiBi, not before", amend=late)
    if problem.has_alibi:
        yield from _alibi(problem)
    if problem.case.sinks:
        yield from _sinks(problem)


def scaled(name: str, text: str, scale: float) -> Formula:
    def alter(given: Given) -> Given:
        # The probes chose Q so that the right scale rounds well. Another need not.
        inputs = replace(given.inputs, q_roundoff=given.problem.arithmetic.query.roundoff)
        return Given(replace(given.problem, scale=scale), inputs, given.batch)

    return Formula(name, text, alter)


def _scales(problem: Problem) -> Iterator[Formula]:
    scale, d, dv = problem.scale, problem.d, problem.dv
    others = [
        ("default_scale", f"`scale` is ignored: the default, 1 / sqrt({d}), is used", d**-0.5),
        ("no_scale", "the scores are not scaled", 1.0),
        ("scale_from_dv", f"the scale is 1 / sqrt({dv}), from the head size of V", dv**-0.5),
        ("scale_twice", "the scale is applied twice", scale * scale),
        ("scale_twice", f"the scale is applied on top of the default, 1 / sqrt({d})", scale * d**-0.5),
        ("exp_base", "exp2 is used without the factor log2(e)", scale * math.log(2)),
        ("exp_base", "the scores get a factor log2(e) too many", scale / math.log(2)),
    ]
    tried = [scale]
    for name, text, other in others:
        if not any(math.isclose(other, earlier, rel_tol=0.02) for earlier in tried):
            tried.append(other)
            yield replace(scaled(name, text, other), varied=(HEAD_SIZE, SCALE, HEADS))
    rounded = float(torch.tensor(scale).to(dtype_of(problem.format)))
    if problem.format.bits == 16 and rounded != scale:
        yield Formula(
            "scale_rounded",
            f"the scale is rounded to {problem.format.name}: {rounded:.7g}, not {scale:.7g}",
            lambda given: given._replace(problem=replace(given.problem, scale=rounded)),
            control=lambda case: case._replace(scale_bmm1=rounded),
        )


def _capped(cap: float | None, given: Given) -> Given:
    return given._replace(problem=replace(given.problem, softcap=cap))


def _bias(tile: Tile) -> Tensor | float:
    slopes = tile.block.slopes
    return 0.0 if slopes is None else -slopes * (tile.position - tile.key).abs()


def _cap_masked(cap: float, tile: Tile) -> Block:
    block = tile.block
    return tile.weighed(block.scores.where(block.visible, _bias(tile) - cap), block.visible | True)


def _cap_biased(cap: float, tile: Tile) -> Block:
    return tile.weighed(cap * torch.tanh((tile.block.raw + _bias(tile)) / cap), tile.block.visible)


def _alibi(problem: Problem) -> Iterator[Formula]:
    distances: dict[tuple[str, str], Callable[[Tile], Tensor]] = {
        ("alibi_ignored", "ALiBi is not applied"): lambda t: 0 * t.key,
        ("alibi_top_left", "ALiBi measures from row i, not from i + keys - queries"): (
            lambda t: (t.row - t.key).abs()
        ),
        ("alibi_signed", "ALiBi takes the signed distance, so later keys gain"): lambda t: t.position - t.key,
        ("alibi_added", "ALiBi is added, not subtracted"): lambda t: -(t.position - t.key).abs(),
        ("alibi_scaled", "ALiBi is multiplied by the scale"): (
            lambda t: (t.position - t.key).abs().double() * problem.scale
        ),
    }
    for (name, text), distance in distances.items():
        varied = SCALE if name == "alibi_scaled" else LENGTH
        yield Formula(name, text, amend=partial(_with_distance, distance), varied=(varied,))
    usual = 2 ** (-8 * torch.arange(1, problem.heads + 1, device=problem.oracle_device) / problem.heads)
    yield Formula(
        "alibi_slopes_recomputed",
        "the usual series of slopes is used, not `alibi_slopes`",
        lambda given: given._replace(inputs=replace(given.inputs, slopes=usual)),
    )


def _with_distance(distance: Callable[[Tile], Tensor], tile: Tile) -> Block:
    block = tile.block
    assert block.slopes is not None
    return tile.weighed(block.scores - _bias(tile) - block.slopes * distance(tile), block.visible)


def _sinks(problem: Problem) -> Iterator[Formula]:
    yield Formula("sink_ignored", "the sink is not applied", partial(_with_sinks, 0.0, None))
    multiplied = partial(_with_sinks, problem.scale, 0.0)
    yield Formula("sink_scaled", "the sink is multiplied by the scale", multiplied, varied=(SCALE,))
    for times in range(2, 9):
        text = f"the sink is counted {times} times, as when each split of the keys adds it"
        yield Formula("sink_repeated", text, partial(_with_sinks, 1.0, math.log(times)))


def _with_sinks(factor: float, offset: float | None, given: Given) -> Given:
    sinks = given.inputs.sinks
    changed = None if sinks is None or offset is None else sinks * factor + offset
    return given._replace(inputs=replace(given.inputs, sinks=changed))
