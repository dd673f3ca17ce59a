"""Which query rows get the float64 bound at once, when all would cost too much. The others are screened.

The sample has both sides of the first and last boundary of each common or declared tile size, other
boundaries at random, and random rows.
"""

import random

import torch
from torch import Tensor

from fmha_harness.cases.geometry import Group
from fmha_harness.oracle.problem import Problem

WORK_BUDGET = {"cpu": 1 << 29, "cuda": 1 << 35}
"""For one probe."""
QUICK = "quick"
"""As a case's probe: a few probes, on a small share of that work."""
_QUICK_SHARE = 64
_TILES = (16, 32, 64, 128, 256)


def work(problem: Problem) -> int:
    """Rows x keys x (d + dv), over all heads and sequences."""
    scores = problem.heads * sum(g.sequences * g.queries * max(g.keys, 16) for g in problem.groups)
    return scores * max(problem.d + problem.dv, 128)


def affordable_rows(problem: Problem, group: Group) -> int:
    return group.queries * WORK_BUDGET[problem.oracle_device.type] // max(work(problem), 1)


def sample_rows(problem: Problem, group: Group, seed: int, *, whole_budget: bool = False) -> Tensor:
    """All rows, or the edges of the first and last tiles, then other tiles' edges and random rows."""
    device, wanted = problem.oracle_device, affordable_rows(problem, group)
    if problem.case.probe == QUICK and not whole_budget:
        wanted = max(wanted // _QUICK_SHARE, min(wanted, 20))
    if wanted >= group.queries:
        return torch.arange(group.queries, device=device)
    tiles = (*_TILES, *problem.claims.tiles)
    edges = {0, group.queries, group.queries - group.keys, 1 << 15, 1 << 16}
    edges.update(edge for tile in tiles for edge in (tile, (group.queries - 1) // tile * tile))
    draw = random.Random(seed)
    for _ in range(max(2, wanted // 4)):
        tile = draw.choice(tiles)
        edges.add(draw.randrange(group.queries) // tile * tile)
    rows = {row for edge in edges for row in (edge - 1, edge) if 0 <= row < group.queries}
    rows.update(draw.sample(range(group.queries), min(max(4, wanted - len(rows)), group.queries)))
    return torch.tensor(sorted(rows), device=device)
