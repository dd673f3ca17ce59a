"""Reads the mask that a kernel really applies. With Q = 0 and V one-hot, each channel shows one key."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fmha_harness.attention.features import OWNERS
from fmha_harness.cases.geometry import flops
from fmha_harness.diagnosis.formula import Formula, Given, matches
from fmha_harness.diagnosis.observation import Observation, run
from fmha_harness.oracle.inputs import Batch
from fmha_harness.oracle.subject import Subject

_MOST_CALLS = 300
_MOST_FLOPS = 1e10
_MOST_ELEMENTS = 1 << 24
_NAMED_SPANS = 3


@dataclass(frozen=True)
class MaskDifference:
    """The masks are [queries, keys], for the first head that has a wrong row."""

    sequence: int
    head: int
    found: Tensor
    wanted: Tensor
    wrong_rows: int
    rows: int
    is_blank: bool
    """Whether no wrong row sees any key."""

    @property
    def first(self) -> tuple[int, int]:
        row, key = (self.found != self.wanted).nonzero()[0].tolist()
        return row, key

    def __str__(self) -> str:
        row = self.first[0]
        found, wanted = self.found[row], self.wanted[row]
        parts = (("also sees", found & ~wanted), ("misses", wanted & ~found))
        said = " and ".join(f"{verb} {_keys(keys)}" for verb, keys in parts if keys.any())
        return (
            f"row {row} {said} (sequence {self.sequence}, head {self.head}); "
            f"the mask is wrong in {self.wrong_rows} of {self.rows} rows"
        )


def mask_difference(subject: Subject, observations: list[Observation]) -> MaskDifference | None:
    """Only a mask that accounts for the output of every probe is believed."""
    seen = next(seen for seen in observations if seen.fails)
    is_drawn = any(feature.overrides("visible") for feature in seen.problem.features)
    found = _read(subject, seen)
    if found is None:
        return None
    wanted = [_wanted(seen, batch) for batch in seen.inputs.batches]
    wrong = [(one != other).any(-1) for one, other in zip(found, wanted, strict=True)]
    group = next((at for at, rows in enumerate(wrong) if rows.any()), None)

    def alter(masks: list[Tensor], given: Given) -> Given:
        mask = next(m for m, batch in zip(masks, given.inputs.batches, strict=True) if batch is given.batch)
        features = (*(f for f in given.problem.features if not f.hides), OWNERS["mask_pattern"])
        batch = replace(given.batch, arguments={**given.batch.arguments, "mask": mask})
        return Given(replace(given.problem, features=features), given.inputs, batch)

    if group is None:
        return None
    for other in observations:
        masks = _read(subject, other) if is_drawn and other is not seen else found
        if masks is None or not matches(Formula("", "", partial(alter, masks)), other):
            return None
    sequence, head, _ = wrong[group].nonzero()[0].tolist()
    return MaskDifference(
        sequence + sum(len(mask) for mask in found[:group]),
        head,
        found[group][sequence, head],
        wanted[group][sequence, head],
        sum(int(rows.sum()) for rows in wrong),
        sum(rows.numel() for rows in wrong),
        not any(mask[rows].any() for mask, rows in zip(found, wrong, strict=True)),
    )


def _wanted(seen: Observation, batch: Batch) -> Tensor:
    sequences, queries, keys = batch.group
    visible: Tensor = batch.tile(seen.problem, torch.arange(queries, device=batch.q.device)).visible()
    kv_heads = seen.problem.kv_heads
    return visible.expand(sequences, kv_heads, seen.problem.heads // kv_heads, queries, keys).flatten(1, 2)


def _read(subject: Subject, seen: Observation) -> list[Tensor] | None:
    problem, batches = seen.problem, seen.inputs.batches
    starts = range(0, max(group.keys for group in problem.groups), problem.dv)
    elements = problem.heads * sum(sequences * queries * keys for sequences, queries, keys in problem.groups)
    work = len(starts) * flops(problem.case._replace(runs=None, warm_up_runs=None))
    if not 0 < len(starts) <= _MOST_CALLS or work > _MOST_FLOPS or elements > _MOST_ELEMENTS:
        return None
    parts: list[list[Tensor]] = [[] for _ in batches]
    for start in starts:
        # All visible keys then weigh the same, so none is lost to underflow.
        inputs = replace(seen.inputs, batches=[_one_hot(b.levelled(masks=False), start) for b in batches])
        outputs = run(subject, problem, inputs)
        if outputs is None or not all(bool(output.out.isfinite().all()) for output in outputs):
            return None
        for part, output in zip(parts, outputs, strict=True):
            part.append(output.out != 0)
    return [torch.cat(part, -1)[..., : batch.k.shape[2]] for part, batch in zip(parts, batches, strict=True)]


def _one_hot(batch: Batch, start: int) -> Batch:
    q, v = torch.zeros_like(batch.q), torch.zeros_like(batch.v)
    v[:, :, start:].diagonal(dim1=2, dim2=3).fill_(16)  # its share among many keys is still a normal number
    return replace(batch, q=q, v=v, fed=(q, batch.k, v))


def _keys(chosen: Tensor) -> str:
    keys = chosen.nonzero()[:, 0].tolist()
    return f"key{'s' * (len(keys) > 1)} {spans(keys)}"


def spans(numbers: list[int]) -> str:
    """Sorted numbers as `0 to 3, 7`."""
    members = set(numbers)
    firsts, lasts = ([n for n in numbers if n + step not in members] for step in (-1, 1))
    words = [
        str(first) if first == last else f"{first} to {last}"
        for first, last in zip(firsts, lasts, strict=True)
    ]
    return ", ".join(words[:_NAMED_SPANS]) + (" and more" if len(words) > _NAMED_SPANS else "")
