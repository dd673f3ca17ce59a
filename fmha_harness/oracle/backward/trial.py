"""Tries a kernel's backward pass on one probe's inputs, under the forward pass's guards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.calling import KernelRaised
from fmha_harness.oracle.backward.compare import Gradients, compare_piece, require_zeros
from fmha_harness.oracle.backward.expected import expect_gradients
from fmha_harness.oracle.backward.upstream import draw_upstream
from fmha_harness.oracle.call import Call
from fmha_harness.oracle.comparison import Output
from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.inputs import Inputs
from fmha_harness.oracle.layouts import pack, unpack
from fmha_harness.oracle.memory import bits
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial
from fmha_harness.oracle.verify import NEW_VALUES, SECOND_CALL, repeated, rows_to_check

_GRADIENTS = {"q": "dQ", "k": "dK", "v": "dV"} | {
    p.name: p.gradient for p in PARAMETERS.values() if p.gradient
}
_BY_HEAD = {p.gradient for p in PARAMETERS.values() if p.gradient and p.axes == "h"}


class GradientTrial(Trial):
    """Each run is a forward and a backward pass. The gradients are judged once the outputs have passed."""

    def __init__(self, subject: Subject, problem: Problem, inputs: Inputs) -> None:
        super().__init__(subject, problem, inputs)
        # Gradients are not screened, so on the noise every row that can be afforded is sent a dO.
        self._rows = rows_to_check(problem, inputs, whole_budget=inputs.probe.name == "noise")
        self._upstream = draw_upstream(problem, inputs, self._rows)
        each = iter(self._upstream)
        self._d_outs = [
            call.place("dO", pack(list(islice(each, len(call.batches))), problem.layout))
            for call in self.calls
        ]
        self._runs: list[Gradients] = []
        self._negated = False

    def run(self) -> list[Output]:
        outputs, traced = [], False
        found: defaultdict[str, list[Tensor]] = defaultdict(list)
        for call, d_out in zip(self.calls, self._d_outs, strict=True):
            call.prepare()
            result = self.launch(call)
            out = call.split(result)[0]
            traced |= out.requires_grad
            for name, parts in self._backward(call, out, d_out.view):
                found[name] += parts
            outputs += call.read(result)  # afterwards, to see what the backward pass overwrote
        if not traced and any(output.out.numel() for output in outputs):
            raise KernelRaised from _untraced()
        for name in _BY_HEAD.intersection(found):
            found[name] = [torch.stack(found[name]).double().sum(0)]
        for at, batch in enumerate(self._inputs.batches):  # the reference is of the turned Q and K
            found["dQ"][at], found["dK"][at] = batch.transformed_qk(
                self.problem, found["dQ"][at], found["dK"][at]
            )
        if self._negated:  # with Q, K, V and dO all negated, dS is as it was
            found.update({name: [-part for part in found[name]] for name in ("dQ", "dK", "dV")})
        self._runs.append(dict(found))
        return outputs

    def negate(self) -> None:
        super().negate()
        for d_out in self._d_outs:
            d_out.negate()
        self._negated = True

    def check(self, evidence: Evidence, *, repeat: bool) -> list[Expected]:
        expected = super().check(evidence, repeat=repeat)
        evidence.gradient_rows = max(evidence.gradient_rows or 0, sum(e.lse.numel() for e in expected))
        problem, claims = self.problem, self.problem.claims
        runs = dict(zip((None, SECOND_CALL, NEW_VALUES), self._runs, strict=False))
        change = _difference(runs[None], runs[SECOND_CALL]) if SECOND_CALL in runs else None
        if change is None:
            runs.pop(SECOND_CALL, None)
        for occasion, found in runs.items():
            with repeated(occasion):
                require_zeros(problem, found, expected, evidence)
        for piece in expect_gradients(problem, self._inputs, expected, self._upstream):
            for occasion, found in runs.items():
                with repeated(occasion):
                    compare_piece(problem, found, piece, evidence)
        if change and claims.deterministic and claims.deterministic_backward:
            advice = "if that is meant, declare @kernel(deterministic_backward=False)"
            raise Fault("repeat", f"{SECOND_CALL}, {change}; {advice}")
        evidence.gradients = list(self._runs[0])
        return expected

    def _backward(self, call: Call, out: Tensor, d_out: Tensor) -> Iterator[tuple[str, list[Tensor]]]:
        names = [name for name in _GRADIENTS if name in call.arguments]
        leaves = [call.arguments[name] for name in names]
        # A kernel may leave autograd out of a call in which there is nothing to compute.
        idle = not any(batch.q.numel() and batch.k.numel() for batch in call.batches)
        gradients: tuple[Tensor | None, ...] = (None,) * len(leaves)
        if out.requires_grad:
            with self._subject.running(self.problem, {"the gradient of the output": d_out}):
                gradients = torch.autograd.grad(out, leaves, d_out, allow_unused=True)
        elif not idle:
            raise KernelRaised from _untraced()
        for name, leaf, gradient in zip(names, leaves, gradients, strict=True):
            label = _GRADIENTS[name]
            if gradient is None and not idle:
                raise Fault(label.lower(), f"its backward pass gives no gradient for {name}")
            whole = torch.zeros_like(leaf) if gradient is None else gradient
            whole = whole.to(self.problem.oracle_device, copy=True)  # the kernel may use its memory again
            if label in _BY_HEAD:
                yield label, [whole.reshape(1, -1, 1, 1)]
            elif name in PARAMETERS:
                parts = zip(whole.split([len(batch.q) for batch in call.batches]), call.batches, strict=True)
                yield label, [part[:, :, : batch.group.queries, : batch.group.keys] for part, batch in parts]
            else:
                yield (
                    label,
                    unpack(whole, [getattr(batch, name) for batch in call.batches], self.problem.layout),
                )


def _untraced() -> NotImplementedError:
    return NotImplementedError(
        "the kernel's output has no grad_fn, so it has no gradients to check; wrap it in a "
        "torch.autograd.Function, or declare @kernel(differentiable=False)"
    )


def _difference(first: Gradients, second: Gradients) -> str | None:
    for name in first:
        pairs = zip(first[name], second[name], strict=True)
        if changed := sum(int((bits(one) != bits(other)).sum()) for one, other in pairs):
            return f"{changed} elements of {name} differ from the first call's"
    return None
