"""Says where the errors lie, but only where they are too clustered for that to be chance."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fmha_harness.diagnosis.formulas.masks import TILES
from fmha_harness.diagnosis.observation import Observation
from fmha_harness.diagnosis.readback import spans

_CHANCE = 1e-3
_NEAR = 8
_TELLING_CHANNELS = 8
_MOST_TRACED = 64


def by_probe(observations: list[Observation]) -> Iterator[str]:
    failed, passed = ([o.inputs.probe.name for o in observations if o.fails is way] for way in (True, False))
    if passed:
        some = f"all but {', '.join(passed)}" if len(passed) < len(failed) else f"only {', '.join(failed)}"
        yield f"probes that fail: {some}"
    elif len(failed) > 1:
        yield "probes that fail: all"


def by_place(seen: Observation) -> Iterator[str]:
    wrong = torch.cat([(errors > 1).flatten() for errors in seen.row_errors])
    sequence, head, row, queries, keys_seen = _coordinates(seen)
    count = int(wrong.sum())

    def confined(region: Tensor, free: int = 0) -> bool:
        """`free` of the wrong rows have gone into choosing the region."""
        return not (wrong & ~region).any() and float(region.double().mean()) ** (count - free) < _CHANCE

    places = []
    uniform = seen.inputs.probe.name == "noise"  # other probes single out heads and channels by themselves
    for word, index in (("sequence", sequence), ("head", head)) if uniform else ():
        hit = index[wrong].unique()
        if confined(torch.isin(index, hit), len(hit)):
            places.append(f"{word}{'s' * (len(hit) > 1)} {spans(hit.tolist())} of {int(index.max()) + 1}")
    first, last = int(row[wrong].min()), int(row[wrong].max())
    regions = [("rows that see no key", keys_seen == 0), ("the last row of a sequence", row == queries - 1)]
    sizes = sorted({*seen.problem.claims.tiles, *TILES})
    tails = {size: (row >= queries // size * size) & (queries > size) for size in sizes}
    for tail in reversed(tails.values()):
        if 2 * count >= int(tail.sum()):
            alike = [
                str(size) for size in sizes if torch.equal(tails[size], tail)
            ]  # these can't be told apart
            regions.append((f"the last, partial tile of {' or '.join(alike)} rows", tail))
    named = next((words for words, region in regions if confined(region)), None)
    if named or confined((row >= first) & (row <= last), 2):
        places.append(named or f"row{'s' * (first < last)} {spans(list(range(first, last + 1)))}")
    places += _channels(seen, uniform)
    only = f", only in {'; '.join(places)}" if places else ""
    yield f"where: {count} of {len(wrong)} rows are wrong in probe {seen.inputs.probe.name}{only}"


def by_value(seen: Observation) -> Iterator[str]:
    """What all the wrong rows hold, if they have that in common."""
    parts = zip(seen.found, seen.expected, seen.errors, strict=True)
    columns = zip(*((f.out, w.out, w.bound, errors) for f, w, errors in parts), strict=True)
    every, right, limits, errors = (torch.cat([part.flatten(0, 2) for part in column]) for column in columns)
    wrong = (errors > 1).any(-1)
    found, wanted, limit = every[wrong], right[wrong], limits[wrong]
    if not len(found):
        return
    gain = (found * wanted).sum(-1, keepdim=True) / wanted.square().sum(-1, keepdim=True)
    is_conclusive = seen.inputs.probe.name == "noise" and seen.problem.dv >= _TELLING_CHANNELS
    if not found.isfinite().all(-1).any():
        yield "what: each wrong row holds NaN or infinity"
    elif not found.any():
        yield "what: each wrong row is all zeros"
    elif (worst := float(errors.max())) < _NEAR:
        yield f"what: no error is above {worst:.2g} times its bound, as from coarse arithmetic"
    elif is_conclusive and ((found - gain * wanted).abs() <= 2 * gain.abs() * limit).all():
        span = " to ".join(dict.fromkeys(f"{float(end):.3g}" for end in gain.aminmax()))
        yield f"what: each wrong row is the right one times a factor ({span}), as from a wrong denominator"
    elif is_conclusive and found.isfinite().all():
        source = torch.cdist(found[:_MOST_TRACED], right).argmin(-1)
        if ((found[:_MOST_TRACED] - right[source]).abs() <= limits[source]).all():
            coordinates = torch.stack(_coordinates(seen)[:3], 1)
            place, origin = (
                "sequence {}, head {}, row {}".format(*at.tolist())
                for at in (coordinates[wrong][0], coordinates[source[0]])
            )
            yield f"what: wrong rows hold the results of other rows; {place} has that of {origin}"


def _coordinates(seen: Observation) -> list[Tensor]:
    columns, first = [], 0
    for group, wanted in zip(seen.problem.groups, seen.expected, strict=True):
        sequences, heads = (torch.arange(n, device=wanted.rows.device) for n in wanted.out.shape[:2])
        sequence, head, row = torch.meshgrid(first + sequences, heads, wanted.rows, indexing="ij")
        parts = (sequence, head, row, torch.full_like(row, group.queries), wanted.keys_seen.long())
        columns.append([part.flatten() for part in parts])
        first += group.sequences
    return [torch.cat(column) for column in zip(*columns, strict=True)]


def _channels(seen: Observation, uniform: bool) -> list[str]:
    counts = torch.stack([(errors > 1).sum((0, 1, 2)) for errors in seen.errors]).sum(0)
    hit, width = counts.nonzero()[:, 0].tolist(), len(counts)
    if not hit:
        return ["the LSE"]
    if not uniform or (len(hit) / width) ** (int(counts.sum()) - len(hit)) >= _CHANCE:
        return []
    return [f"channel{'s' * (len(hit) > 1)} {spans(hit)} of {width}"] if hit[-1] - hit[0] < width - 2 else []
