"""A tier without the worker, so that a hundred kernels don't each pay for importing torch."""

from functools import cache

import torch

from fmha_harness.cases.geometry import flops
from fmha_harness.contract.limits import refusal
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.oracle.subject import Subject
from fmha_harness.search.build import build_tier

torch.set_num_threads(1)


@cache
def tier(name, claims, seed=0, **fixed):
    def admits(case):
        return refusal(case, claims) is None and flops(case) < 1e10

    return [case for case in build_tier(name, claims, admits, seed=seed, fixed=fixed) if admits(case)]


def failures(function, cases=None):
    """The case and the answer of each failure, as they come. The cases default to the smoke tier."""
    subject = Subject(function)
    for case in tier("smoke", subject.claims) if cases is None else cases:
        if (answer := execute(subject, case.to_flags())).code:
            yield case, answer
