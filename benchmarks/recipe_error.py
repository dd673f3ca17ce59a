"""Each recipe's attention error against unquantized float64 attention, on normal inputs and with outliers.

The error is relative RMS, from the inputs' rounding alone and with the `emulated` kernel. Three mantissa bits
set it. Outliers of this size stay well inside e4m3's range, so finer scaling gains little.
"""

import torch

from fmha_harness import FmhaArgs
from fmha_harness.adapters import emulated
from fmha_harness.attention.precision.recipes import RECIPES, with_recipe
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import Probe, Values
from fmha_harness.oracle.quantize import GAINS
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial
from fmha_harness.results.text import markdown_table

SEEDS = range(4)


def attention(q, k, v):
    return (q.double() @ k.double().mT / q.shape[-1] ** 0.5).softmax(-1) @ v.double()


def errors(recipe, outliers, seed):
    """The relative RMS error of the quantized inputs alone, and of the kernel's output."""
    generator = torch.Generator().manual_seed(seed)
    exact = torch.randn(3, 1, 2, 1024, 128, generator=generator)
    if outliers:
        exact += (
            10
            * torch.randn(exact.shape, generator=generator)
            * (torch.rand(exact.shape, generator=generator) < 1e-3)
        )
    subject = Subject(emulated.attention)
    problem = subject.problem(
        with_recipe(FmhaArgs(1024, 1024, 128, 1, 2, recipe=recipe, seed=seed, force_cpu=True))
    )
    inputs = draw_inputs(problem, Probe(name="given", build=lambda draw: Values(*exact), order=0))
    [batch], [output] = inputs.batches, Trial(subject, problem, inputs).run()
    # The oracle gives Q, K and V gains of their own before it quantizes them.
    wanted = attention(*exact) * (GAINS[2] if batch.scales else 1)
    return [
        float((out - wanted).norm() / wanted.norm())
        for out in (attention(batch.q, batch.k, batch.v), output.out)
    ]


if __name__ == "__main__":
    rows = []
    for recipe in RECIPES:
        means = [
            torch.tensor([errors(recipe, outliers, seed) for seed in SEEDS]).mean(0)
            for outliers in (False, True)
        ]
        rows.append([recipe, *(f"{100 * value:.2f}%" for value in torch.cat(means))])
    columns = [f"{inputs}: {part}" for inputs in ("normal", "outliers") for part in ("inputs", "with kernel")]
    print(*markdown_table(["recipe", *columns], rows), sep="\n")
