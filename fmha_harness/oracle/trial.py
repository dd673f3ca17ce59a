"""Tries a kernel on one probe's inputs, under the guards."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

SECOND_CALL, NEW_VALUES = "on a second, identical call", "with new values in the same tensors"


class Trial:
    def __init__(self, subject: Subject, problem: Problem, inputs: Inputs) -> None:
        self._subject, self._problem, self._inputs = subject, problem, inputs
        # An optional `out` is left out for one probe, so that both ways are tried.
        optional_out = not inputs.probe.tests_bias and not problem.case.backward  # autograd takes no `out`
        with_out = "out" in subject.claims.features and (subject.needs_out or optional_out)
        self.calls = [Call(problem, inputs, part, with_out=with_out) for part in plan_calls(problem, inputs)]
        if problem.case.dropout_p:  # the same seeds for every probe, so that one mask holds for all
            seeds = random.Random(problem.case.seed or 0)
            for call in self.calls:
                call.features["dropout_seed"] = seeds.getrandbits(31)

    def launch(self, call: Call) -> object:
        return self._subject.call(self._problem, [guarded.view for guarded in call.qkv], call.features)

    def run(self) -> list[Output]:
        outputs = []
        for call in self.calls:
            call.prepare()
            outputs += call.read(self.launch(call))
        return outputs

    def negate(self) -> None:
        """New values at the same addresses: -Q and -K give the same scores, and -V the opposite output."""
        for call in self.calls:
            for guarded in call.qkv:
                guarded.negate()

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
        with repeated(SECOND_CALL):
            second = self.run()
            hold(second, expected)
            if self._problem.claims.deterministic:
                _require_same_bits(first, second)
        has_sign_bits = all(guarded.view.is_floating_point() for guarded in self.calls[0].qkv)
        if self._inputs.probe.memory != "contiguous" or not has_sign_bits:
            return
        self.negate()
        with repeated(NEW_VALUES):
            hold(self.run(), [replace(wanted, out=-wanted.out) for wanted in expected])


@contextmanager
def repeated(occasion: str) -> Iterator[None]:
    """Marks a fault that the first call did not have."""
    try:
        yield
    except Fault as fault:
        raise Fault("repeat", f"{occasion}, {fault}", fault.details) from None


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
