"""Small pictures of a failure, as digits."""

from __future__ import annotations

import torch
from torch import Tensor

from fmha_harness.diagnosis.formula import worst_row
from fmha_harness.diagnosis.observation import Observation
from fmha_harness.diagnosis.readback import MaskDifference
from fmha_harness.results.diagnosis import HeatMap

_HEIGHT, _WIDTH = 32, 48
_LEVELS = (0.1, 0.5, 1.0, 2.0, 4.0, 16.0, 100.0, 1000.0)


def error_maps(seen: Observation) -> list[HeatMap]:
    """Of the sequence with the worst row. A cell shows the worst of the elements that it stands for."""
    group, row = worst_row(seen)
    by_row, rows = seen.row_errors[group], seen.expected[group].rows
    sequence, head = divmod(int(by_row[:, :, row].argmax()), seen.problem.heads)
    broken = ~seen.found[group].out[sequence].isfinite()
    number = sequence + sum(len(errors) for errors in seen.row_errors[:group])
    span = f"{'sampled ' * (len(rows) <= int(rows[-1]))}rows 0 to {int(rows[-1])}"
    maps = []
    if (seen.errors[group][sequence, head] > 1).any():
        title = f"Sequence {number}, head {head}: {span} down, channels 0 to {seen.problem.dv - 1} across"
        maps.append(_error_map(title, seen.errors[group][sequence, head], broken[head]))
    title = f"Sequence {number}: heads 0 to {seen.problem.heads - 1} down, {span} across"
    return [*maps, _error_map(title, by_row[sequence], broken.any(-1))]


def mask_map(difference: MaskDifference) -> HeatMap:
    """Around the first wrong element, with one cell for each."""
    found, wanted = difference.found, difference.wanted
    top, left = (
        max(0, min(at - size // 4, whole - size))
        for at, size, whole in zip(difference.first, (_HEIGHT, _WIDTH), found.shape, strict=True)
    )
    cells = (wanted.long() + 2 * (found != wanted))[top : top + _HEIGHT, left : left + _WIDTH]
    title = (
        f"Mask: rows {top} to {top + len(cells) - 1} down, keys {left} to {left + cells.shape[1] - 1} across"
    )
    return {"kind": "mask", "title": title, "rows": _digits(cells)}


def _error_map(title: str, errors: Tensor, broken: Tensor) -> HeatMap:
    levels = torch.bucketize(errors.contiguous(), errors.new_tensor(_LEVELS)).masked_fill(broken, 9)
    size = (min(levels.shape[0], _HEIGHT), min(levels.shape[1], _WIDTH))
    cells = torch.nn.functional.adaptive_max_pool2d(levels[None].float(), size)[0]
    return {"kind": "error", "title": title, "rows": _digits(cells.long())}


def _digits(cells: Tensor) -> list[str]:
    return ["".join(map(str, row)) for row in cells.tolist()]
