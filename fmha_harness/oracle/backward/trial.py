"""Tries a kernel's backward pass on one probe's inputs, under the forward pass's guards."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.calling import KernelRaised
from fmha_harness.oracle.backward.compare import Gradients, compare_piece, require_zeros
from fmha_harness.oracle.backward.expected import expect_gradients
from fmha_harness.oracle.backward.upstream import Upstream, draw_upstream
from fmha_harness.oracle.call import Call
from fmha_harness.oracle.comparison import Output
from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.fault import IGNORED_DLSE, Evidence, Fault
from fmha_harness.oracle.inputs import Inputs
from fmha_harness.oracle.layouts import pack, unpack
from fmha_harness.oracle.memory import Guarded, bits
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial
from fmha_harness.oracle.verify import NEW_VALUES, SECOND_CALL, repeated, rows_to_check

_GRADIENTS = {"q": "dQ", "k": "dK", "v": "dV"} | {
    p.name: p.gradient for p in PARAMETERS.values() if p.gradient
}
_DLSE_MISTAKES = {
    0.0: "the LSE's gradient is ignored; if that is meant, declare @kernel(differentiable_lse=False)",
    -1.0: "the LSE's gradient has the wrong sign, and D should be rowsum(dO * O) - dLSE",
    **dict.fromkeys((math.log(2), 1 / math.log(2)), "the LSE's gradient is off by a factor of log(2)"),
}
_UPSTREAM = ("the gradient of the output", "the gradient of the LSE")
_BY_HEAD = {p.gradient for p in PARAMETERS.values() if p.gradient and p.axes == "h"}


class GradientTrial(Trial):
    """Each run is a forward and a backward pass. The gradients are judged once the outputs have passed."""

    def __init__(self, subject: Subject, problem: Problem, inputs: Inputs) -> None:
        super().__init__(subject, problem, inputs)
        # Gradients are not screened, so on the noise every row that can be afforded is sent a dO.
        self._rows = rows_to_check(problem, inputs, whole_budget=inputs.probe.name == "noise")
        self._upstream = draw_upstream(problem, inputs, self._rows)
        each = iter(self._upstream)
        self._sent = [_placed(call, list(islice(each, len(call.batches)))) for call in self.calls]
        self._takes_dlse: list[bool] = []
        """For each group, in the last run."""
        self._runs: list[Gradients] = []
        self._negated = False

    def run(self) -> list[Output]:
        outputs, traced = [], False
        found: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._takes_dlse = []
        for call, (d_out, d_lse) in zip(self.calls, self._sent, strict=True):
            call.prepare()
            result = self.launch(call)
            out, lse = call.split(result)
            traced |= out.requires_grad
            sent = [(out, d_out.view)]
            if d_lse and lse is not None and lse.requires_grad:
                sent.append((lse, d_lse.view.to(lse.dtype)))
            self._takes_dlse += [len(sent) > 1] * len(call.batches)
            for name, parts in self._backward(call, sent):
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

    def _differs(self, outputs: list[Output]) -> bool:
        if super()._differs(outputs) or _difference(self._runs[0], self._runs[-1]):
            return True
        del self._runs[-1]
        return False

    def negate(self) -> None:
        super().negate()
        for d_out, _ in self._sent:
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
        pairs = zip(self._upstream, self._takes_dlse, strict=True)
        upstream = [sent if takes_dlse else sent._replace(lse=None) for sent, takes_dlse in pairs]
        try:
            self._compare(runs, expected, upstream, evidence)
        except Fault as fault:
            raise self._of_dlse(fault, expected, upstream) or fault from None
        if change and claims.deterministic and claims.deterministic_backward:
            advice = "if that is meant, declare @kernel(deterministic_backward=False)"
            raise Fault("repeat", f"{SECOND_CALL}, {change}; {advice}")
        evidence.gradients = list(self._runs[0])
        return expected

    def _compare(
        self,
        runs: dict[str | None, Gradients],
        expected: list[Expected],
        sent: list[Upstream],
        evidence: Evidence,
    ) -> None:
        for piece in expect_gradients(self.problem, self._inputs, expected, sent):
            for occasion, found in runs.items() if piece.name in runs[None] else ():
                with repeated(occasion):
                    compare_piece(self.problem, found, piece, evidence)

    def _of_dlse(self, fault: Fault, expected: list[Expected], sent: list[Upstream]) -> Fault | None:
        """The same fault with its cause, if another dLSE would make every gradient right."""
        if fault.kind == "repeat" or all(part.lse is None for part in sent):
            return None
        for factor, text in _DLSE_MISTAKES.items():
            other = [part if part.lse is None else part._replace(lse=part.lse * factor) for part in sent]
            with suppress(Fault):
                self._compare({None: self._runs[0]}, expected, other, Evidence())
                return Fault(fault.kind if factor else IGNORED_DLSE, f"{text}: {fault}", fault.details)
        return None

    def _backward(self, call: Call, sent: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[str, list[Tensor]]]:
        """`sent` has the output, and perhaps the LSE, each with its gradient."""
        results, upstream = zip(*sent, strict=True)
        names = [name for name in _GRADIENTS if name in call.arguments]
        leaves = [call.arguments[name] for name in names]
        # A kernel may leave autograd out of a call in which there is nothing to compute.
        idle = not any(batch.q.numel() and batch.k.numel() for batch in call.batches)
        gradients: tuple[Tensor | None, ...] = (None,) * len(leaves)
        if results[0].requires_grad:
            with self._subject.running(self.problem, dict(zip(_UPSTREAM, upstream, strict=False))):
                gradients = torch.autograd.grad(results, leaves, upstream, allow_unused=True)
        elif not idle:
            raise KernelRaised from _untraced()
        for name, leaf, gradient in zip(names, leaves, gradients, strict=True):
            label = _GRADIENTS[name]
            call.note_returned({label: gradient})
            if gradient is None and name in PARAMETERS and self.problem.claims.backward is not None:
                continue  # a backward function need return only dq, dk and dv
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


def _placed(call: Call, upstream: list[Upstream]) -> tuple[Guarded, Guarded | None]:
    """dO and dLSE, in the layouts of the output and the LSE."""
    layout = call.problem.layout
    d_out = call.place("dO", pack([part.out for part in upstream], layout))
    if not (of_lse := [part.lse for part in upstream if part.lse is not None]):
        return d_out, None
    d_lse = pack(of_lse, "thd")[..., 0].T if layout == "thd" else torch.cat(of_lse)[..., 0]
    return d_out, call.place("dLSE", d_lse)


def _untraced() -> NotImplementedError:
    return NotImplementedError(
        "the kernel's output has no grad_fn, so it has no gradients to check; wrap it in a "
        "torch.autograd.Function, or declare @kernel(backward=...) or @kernel(differentiable=False)"
    )


def _difference(first: Gradients, second: Gradients) -> str | None:
    for name in first:
        pairs = zip(first[name], second[name], strict=True)
        if changed := sum(int((bits(one) != bits(other)).sum()) for one, other in pairs):
            return f"{changed} elements of {name} differ from the first call's"
    return None
