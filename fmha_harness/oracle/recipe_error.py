"""What quantizing the inputs costs, apart from anything that a kernel does."""

import math
from dataclasses import replace

from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.inputs import Inputs
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import blocks


def recipe_error(problem: Problem, inputs: Inputs, expected: list[Expected]) -> float:
    """Exact attention on the decoded inputs against that on the originals, as a relative RMS error."""
    distance = size = 0.0
    for batch, wanted in zip(inputs.batches, expected, strict=True):
        q, k, v = batch.originals or (batch.q, batch.k, batch.v)
        for block in blocks(problem, replace(batch, q=q, k=k, v=v), wanted.rows):
            exact = block.out.flatten(1, 2)
            distance += float((wanted.out[block.index] - exact).square().sum())
            size += float(exact.square().sum())
    return math.sqrt(distance / size) if size else 0.0
