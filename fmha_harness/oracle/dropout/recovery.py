"""Reads a kernel's dropout mask from its output: with Q = 0 and a one-hot V, a dropped key gives 0."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from fmha_harness.oracle.bound import FALSE_ALARM
from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.dropout.randomness import check_randomness
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import Probe, Values
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.sampling import sample_rows
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial


def _blank(draw: Draw) -> Values:
    return Values(draw.zeros(draw.q_shape), draw.zeros(draw.k_shape), draw.zeros(draw.v_shape))


MASK_PROBE = Probe(name="dropout", build=_blank, order=0)
_LARGEST_WHOLE_MASK = 1 << 27


def recover_mask(
    subject: Subject, problem: Problem, evidence: Evidence, *, seeding: bool = True
) -> list[tuple[Tensor, Tensor]]:
    """For each group, [batch, heads, row, key], which is true where a visible key is kept; and its rows.

    Checking the `seeding` takes up to four more calls.
    """
    reader = _Reader(subject, problem)
    kept = [
        visible.new_zeros(group.sequences, problem.heads, *visible.shape)
        for group, visible in zip(problem.groups, reader.visible, strict=True)
    ]
    starts = range(0, max(group.keys for group in problem.groups), problem.dv)
    pairs = {start: reader.pairs(start) for start in starts}
    for start in filter(pairs.__getitem__, starts):
        for whole, part in zip(kept, reader.read(reader.trial(start), start), strict=True):
            whole[..., start : start + problem.dv] = part
    sampled = [
        torch.searchsorted(rows, sample) for rows, sample in zip(reader.rows, reader.samples, strict=True)
    ]
    check_randomness(
        problem,
        [mask[:, :, rows] for mask, rows in zip(kept, sampled, strict=True)],
        [seen[rows] for seen, rows in zip(reader.visible, sampled, strict=True)],
        evidence,
    )
    if seeding and any(pairs.values()):
        start = max(starts, key=pairs.__getitem__)
        _check_seeding(reader, start, [whole[..., start : start + problem.dv] for whole in kept])
    return list(zip(kept, reader.rows, strict=True))


class _Reader:
    """One call shows as many keys as V has channels."""

    def __init__(self, subject: Subject, problem: Problem) -> None:
        self._subject, self.problem = subject, problem
        # No weight may be hidden by data, or vanish beside the others: it would pass for dropped.
        inputs = draw_inputs(problem, MASK_PROBE)
        self._inputs = replace(inputs, batches=[batch.levelled(masks=True) for batch in inputs.batches])
        self.rows = self.samples = [sample_rows(problem, g, problem.case.seed or 0) for g in problem.groups]
        if problem.heads * sum(map(math.prod, problem.groups)) <= _LARGEST_WHOLE_MASK:
            self.rows = [
                torch.arange(group.queries, device=problem.oracle_device) for group in problem.groups
            ]
        self.visible = [
            problem.tile(problem.arguments, group, rows).visible().expand(len(rows), group.keys)
            for group, rows in zip(problem.groups, self.rows, strict=True)
        ]

    def pairs(self, start: int) -> int:
        """Of a row and a key that it sees, among the keys from `start` on that one call shows."""
        return self.problem.heads * sum(
            group.sequences * int(visible[:, start : start + self.problem.dv].sum())
            for group, visible in zip(self.problem.groups, self.visible, strict=True)
        )

    def trial(self, start: int) -> Trial:
        batches = []
        for batch in self._inputs.batches:
            v = batch.v.clone()
            v[:, :, start:].diagonal(dim1=2, dim2=3).fill_(1)
            batches.append(replace(batch, v=v, fed=(batch.q, batch.k, v)))
        return Trial(self._subject, self.problem, replace(self._inputs, batches=batches))

    def read(self, trial: Trial, start: int) -> list[Tensor]:
        parts = []
        for output, rows, visible in zip(trial.run(), self.rows, self.visible, strict=True):
            shown = visible[:, start : start + self.problem.dv]
            weights = output.out[:, :, rows, : shown.shape[1]].where(shown, 0)
            if not weights.isfinite().all():
                raise Fault("nan", "with Q = 0, K = 0 and a V of zeros and ones, its output is not finite")
            parts.append(weights != 0)
        return parts


def _check_seeding(reader: _Reader, start: int, first: list[Tensor]) -> None:
    """The seed must fix the mask, and nothing else may."""
    problem, trial = reader.problem, reader.trial(start)
    by_parameter = "dropout_seed" in problem.claims.features

    def repeats() -> bool:
        return all(map(torch.equal, reader.read(trial, start), first))

    if not repeats():
        source = "its `dropout_seed`" if by_parameter else "torch's generator, or name a `dropout_seed`"
        raise Fault("dropout", f"the same seed gave two different masks; draw the mask from {source}")
    agreement = problem.keep_rate**2 + (1 - problem.keep_rate) ** 2
    if reader.pairs(start) * math.log(agreement) > math.log(FALSE_ALARM):
        return  # so few that two masks may be alike by chance
    seeds = [call.arguments["dropout_seed"] for call in trial.calls]
    for call, seed in zip(trial.calls, seeds, strict=True):
        call.arguments["dropout_seed"] = seed ^ 1
    if repeats():
        raise Fault("dropout", "another seed gave the same mask")
    if not by_parameter:
        for call, seed in zip(trial.calls, seeds, strict=True):
            call.arguments["dropout_seed"] = seed
        trial.run()
        for call in trial.calls:
            del call.arguments["dropout_seed"]
        if repeats():
            raise Fault("dropout", "two calls in a row gave the same mask: it must advance torch's generator")
