"""Tries a kernel on one probe's inputs, under the guards."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from fmha_harness.oracle.compare import Output, compare
from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.finding import Evidence, Fault
from fmha_harness.oracle.inputs import Inputs
from fmha_harness.oracle.layouts import Call, plan_calls
from fmha_harness.oracle.memory import bits
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import Subject


class Trial:
    def __init__(self, subject: Subject, problem: Problem, inputs: Inputs) -> None:
        self._subject, self._problem, self._inputs = subject, problem, inputs
        # An optional `out` is left out for one probe, so that both ways are tried.
        with_out = "out" in subject.claims.features and (subject.needs_out or not inputs.probe.tests_bias)
        self.calls = [Call(problem, inputs, part, with_out=with_out) for part in plan_calls(problem, inputs)]

    def launch(self, call: Call) -> object:
        return self._subject.call(self._problem, [guarded.view for guarded in call.qkv], call.features)

    def run(self) -> list[Output]:
        outputs = []
        for call in self.calls:
            call.prepare()
            outputs += call.read(self.launch(call))
        return outputs

    def check(self, expected: list[Expected], evidence: Evidence, *, repeat: bool) -> None:
        """Raises `Fault` at the first thing that is wrong."""

        def hold(outputs: list[Output], wanted: list[Expected]) -> None:
            compare(self._problem, self._inputs, outputs, wanted, evidence)

        first = self.run()
        hold(first, expected)
        if repeat and self._inputs.probe.repeats:
            self._repeat(first, expected, hold)
        for call in self.calls:
            call.finish()

    def _repeat(
        self,
        first: list[Output],
        expected: list[Expected],
        hold: Callable[[list[Output], list[Expected]], None],
    ) -> None:
        try:
            second = self.run()
            hold(second, expected)
            if self._problem.claims.deterministic:
                _require_same_bits(first, second)
        except Fault as fault:
            raise Fault("repeat", f"on a second, identical call, {fault}", fault.details) from None
        has_sign_bits = all(guarded.view.is_floating_point() for guarded in self.calls[0].qkv)
        if self._inputs.probe.memory != "contiguous" or not has_sign_bits:
            return
        # New values at the same addresses: -Q and -K give the same scores, and -V the opposite output.
        for call in self.calls:
            for guarded in call.qkv:
                guarded.negate()
        try:
            hold(self.run(), [replace(wanted, out=-wanted.out) for wanted in expected])
        except Fault as fault:
            raise Fault("repeat", f"with new values in the same tensors, {fault}", fault.details) from None


def _require_same_bits(first: list[Output], second: list[Output]) -> None:
    for before, after in zip(first, second, strict=True):
        for one, other in zip(before, after, strict=True):
            if one is not None and other is not None and not torch.equal(bits(one), bits(other)):
                changed = int((bits(one) != bits(other)).sum())
                raise Fault(
                    "repeat",
                    f"{changed} elements differ from the first call's; if that is meant, "
                    "declare @kernel(deterministic=False)",
                )
