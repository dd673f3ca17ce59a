"""Gives a saved call to a kernel, in that kernel's own layout and under the guards."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from fmha_harness.attention.features import FEATURES
from fmha_harness.calling import KernelRaised
from fmha_harness.errors import HarnessError
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial
from fmha_harness.tensors.call import UserCall
from fmha_harness.tensors.explain import explain
from fmha_harness.tensors.unpack import Unpacked, problem_of, unpack
from fmha_harness.tensors.verdict import TensorVerdict, compare_all, inputs_of


class CallNotClaimed(HarnessError):
    """The kernel does not claim the call."""


class Replayed(NamedTuple):
    unpacked: Unpacked
    """With the kernel's outputs, if it gave any."""
    verdict: TensorVerdict
    fault: str = ""
    """What kept them from being compared: the kind, a colon and the details."""

    @property
    def kind(self) -> str:
        """Empty for a pass."""
        wrong = "nan" if self.verdict.not_finite else "value"
        unverified = "unverified" if self.verdict.unverified else ""
        return self.fault.partition(":")[0] or (wrong if self.verdict.worst else unverified)

    def describe(self) -> str:
        if self.verdict.worst:
            return explain(self.unpacked, self.verdict)
        if not self.fault and self.verdict.unverified:
            return f"it can't be verified: {self.verdict.unverified}"
        return self.fault or f"margin {self.verdict.margin:.3g}"


def replay(subject: Subject, call: UserCall) -> Replayed:
    unpacked = _for_kernel(subject, unpack(call))
    try:
        trial = Trial(subject, unpacked.problem, inputs_of(unpacked))
        outputs = trial.run()
        for made in trial.calls:
            made.finish()
    except Fault as fault:
        return Replayed(unpacked, TensorVerdict(), f"{fault.kind}: {fault}")
    except KernelRaised as raised:
        if isinstance(error := raised.__cause__, NotImplementedError):
            raise CallNotClaimed(f"the kernel does not support this call: {error}") from None
        return Replayed(unpacked, TensorVerdict(), f"it raised {type(error).__name__}: {error}")
    unpacked = replace(unpacked, outputs=outputs)
    return Replayed(unpacked, compare_all(unpacked))


def _for_kernel(subject: Subject, saved: Unpacked) -> Unpacked:
    claims, case, arguments = subject.claims, saved.problem.case, saved.batches[0].arguments
    if "paged" not in claims.layouts:
        case = case._replace(layout="separate_q_k_v", tokens_per_block=None)
    if "kv_lens" not in claims.features or "block_table" in claims.features:
        case = case._replace(cache_slack=None)
    first = saved.batches[0]
    has_tensors = any(isinstance(scale, Tensor) for scale in (*first.scales, *first.block_scales))
    if has_tensors or first.new or (first.scales and claims.declares("kv_scales")):
        raise CallNotClaimed("a call can't be replayed if its scales are tensors, or it quantizes new keys")
    is_usual = math.isclose(arguments["scale"], case.head_dim**-0.5)
    needed = [name for name in arguments if name != "return_lse" and not (name == "scale" and is_usual)]
    if missing := [name for name in needed if name not in claims.features]:
        raise CallNotClaimed(f"the call has {missing[0]}, but the kernel has no parameter of that name")
    for feature in FEATURES:
        if feature.on_if_required and feature.key in claims.required and feature.key not in arguments:
            raise CallNotClaimed(f"the kernel needs {feature.key}, which the call does not have")

    device = subject.device(case)
    where = device if device.type == "cuda" else "cpu"

    def moved(value: object) -> object:
        return value.to(where) if hasattr(value, "to") else value

    batches = [
        replace(
            batch,
            q=batch.q.to(where),
            k=batch.k.to(where),
            v=batch.v.to(where),
            arguments={
                n: moved(v) for n, v in batch.arguments.items() if n in claims.features or n == "scale"
            },
        )
        for batch in saved.batches
    ]
    allows = (*claims.allows, *saved.problem.claims.allows)
    problem, batches = problem_of(case, replace(claims, allows=allows), device, batches)
    if reason := subject.refusal(problem.case):
        raise CallNotClaimed(f"the kernel does not take this call: {reason}")
    empty_rows = claims.declares("empty_rows") or saved.empty_rows
    return Unpacked(problem, batches, [], empty_rows)
