"""Tries a kernel on one probe's inputs, under the guards."""

from __future__ import annotations

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from fmha_harness.attention.formats import FORMATS, cache_name
from fmha_harness.attention.lengths import MOST_SMS, Group, tiles_of
from fmha_harness.calling import KernelRaised
from fmha_harness.oracle.call import Call
from fmha_harness.oracle.comparison import Output
from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.inputs import Inputs, draw_inputs, with_any_new_rows
from fmha_harness.oracle.lasting import leaving_results
from fmha_harness.oracle.memory import bits, same_bits
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import row_tiles
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.verify import NEW_VALUES, SECOND_CALL, Runs, repeated, verify

_REPEATS_FOR_RACES = (3, 20)
"""On a CPU, and on an accelerator, where a call costs little beside its reference."""


class Trial:
    def __init__(self, subject: Subject, problem: Problem, inputs: Inputs, like: Trial | None = None) -> None:
        """`like` is a trial whose calls are to take over the contents of this one's."""
        self._subject, self.problem, self._inputs = subject, problem, inputs
        # An optional `out` is left out for one probe, so that both ways are tried.
        optional_out = not inputs.probe.tests_bias and not problem.case.backward  # autograd takes no `out`
        self._with_out = "out" in subject.claims.features and (subject.needs_out or optional_out)
        parts = [inputs.batches] if problem.is_one_call else [[batch] for batch in inputs.batches]
        self.calls: list[Call] = [
            Call(problem, inputs, part, with_out=self._with_out, like=like.calls[at] if like else None)
            for at, part in enumerate(parts)
        ]
        self._first: list[Output] = []
        self._rows: list[torch.Tensor] | None = None
        """Those that get the float64 bound in any case, if they are not the usual sample."""
        if problem.case.dropout_p:  # the same seeds for every probe, so that one mask holds for all
            seeds = random.Random(problem.case.seed or 0)
            for call in self.calls:
                call.arguments["dropout_seed"] = seeds.getrandbits(31)

    def launch(self, call: Call) -> object:
        return self._subject.call(self.problem, call.qkv, call.features)

    def run(self) -> list[Output]:
        outputs = []
        for call in self.calls:
            call.prepare()
            outputs += call.read(self.launch(call))
        return self._reviewed(outputs)

    def negate(self) -> None:
        """New values at the same addresses: -Q and -K give the same scores, and -V the opposite output."""
        for call in self.calls:
            call.negate()

    def empty_rows(self) -> list[torch.Tensor]:
        """For each group, [batch, heads, queries]: whether the row sees no key."""
        shape = (-1, self.problem.kv_heads, self.problem.heads // self.problem.kv_heads, -1)
        empty = []
        for batch in self._inputs.batches:
            by_tile = [~tile.visible().any(-1) for tile in row_tiles(self.problem, batch)]
            rows = torch.cat(by_tile, -1)
            empty.append(rows.expand(len(batch.q), *shape[1:]).flatten(1, 2))
        return empty

    def bits_changed_alone(self, sequence: int) -> int:
        """How many elements of a sequence's result are others when it has a call to itself."""
        for batch, together in zip(self._inputs.batches, self._first, strict=True):
            if sequence < len(batch.q):
                alone = batch.sequence(sequence)
                problem = replace(
                    self.problem,
                    groups=(alone.group,),
                    case=self.problem.case._replace(batch=1, q_lens=None, kv_lens=None, dummies=None),
                )
                [output] = Trial(self._subject, problem, replace(self._inputs, batches=[alone])).run()
                return _changed([together.part(sequence)], [output])
            sequence -= len(batch.q)
        raise IndexError(sequence)

    def replay(self, groups: Sequence[Group], *, is_captured_on_those: bool = False) -> None:
        """Captures each call, gives its tensors the contents for other lengths, and checks what it does
        then. Or it goes the other way, from those lengths to its own."""
        case = self.problem.case._replace(seed=(self.problem.case.seed or 0) ^ 1)
        problem = replace(self.problem, groups=tuple(groups), case=case)
        inputs = draw_inputs(problem, self._inputs.probe, self._inputs.batches[0].scales)
        captured, later = self, Trial(self._subject, problem, inputs, like=self)
        if is_captured_on_those:
            captured = Trial(self._subject, self.problem, self._inputs)
            for call, contents in zip(captured.calls, later.calls, strict=True):
                call.take_over(contents)
            captured.run()
            later = Trial(self._subject, self.problem, self._inputs)
        outputs = []
        with repeated("when the captured call is replayed on new contents"):
            for call, contents in zip(captured.calls, later.calls, strict=True):
                call.prepare()
                again = self._subject.capture(self.problem, call.qkv, call.features)
                call.take_over(contents)
                call.prepare()
                outputs += call.read(again())
            verify(later.problem, later._inputs, {None: later._reviewed(outputs)}, Evidence())

    def append_any_values(self) -> None:
        """Checks only the cache, after an append of values that need rounding, or lie beyond its range."""
        batches = [with_any_new_rows(self.problem, batch) for batch in self._inputs.batches]
        Trial(self._subject, self.problem, replace(self._inputs, batches=batches)).run()

    def _reviewed(self, outputs: list[Output]) -> list[Output]:
        for feature in self.problem.features:
            outputs = feature.review(outputs, self)
        return outputs

    def check(self, evidence: Evidence, *, repeat: bool) -> list[Expected]:
        """Raises `Fault` if anything is wrong. Returns the reference of the sampled rows."""
        try:
            expected = self._check_results(evidence, repeat=repeat)
        except Fault as fault:
            if not fault.is_about_memory:  # or a waiver for the wrong values would excuse one too
                self._check_surroundings(besides=str(fault))
            raise
        except KernelRaised as raised:
            with suppress(RuntimeError):  # it may have left the device broken
                self._check_surroundings(besides=f"it then raised {raised.__cause__!r}")
            raise
        self._check_surroundings()
        return expected

    def check_memory(self) -> None:
        """Raises `Fault` for a stray write, and for nothing else."""
        try:
            self.run()
        except Fault as fault:
            if fault.is_about_memory:
                raise
        self._check_surroundings()

    def _check_surroundings(self, besides: str = "") -> None:
        try:
            for call in self.calls:
                if besides and (faults := call.input_faults()) and faults[0].is_about_memory:
                    raise faults[0]
                call.finish()
        except Fault as fault:
            fault.details += [besides] if besides else []
            raise

    def _check_results(self, evidence: Evidence, *, repeat: bool) -> list[Expected]:
        """All calls come before the reference, so that the kernel can't find its answer in this process."""
        problem, probe = self.problem, self._inputs.probe
        self._first = self.run()
        runs: Runs = {None: self._first}
        if repeat and probe.repeats:
            with leaving_results(self.calls), repeated(SECOND_CALL):
                runs[SECOND_CALL] = self._until_it_differs(_repeats(problem))
            has_signs = all(tensor.is_floating_point() for tensor in self.calls[0].qkv)
            if probe.memory == "contiguous" and has_signs and cache_name(problem.case) in FORMATS:
                self.negate()
                with leaving_results(self.calls), repeated(NEW_VALUES):
                    runs[NEW_VALUES] = [output._replace(out=-output.out) for output in self.run()]
        expected = verify(problem, self._inputs, runs, evidence, self._rows)
        if problem.claims.deterministic and (changed := _changed(self._first, runs.get(SECOND_CALL))):
            advice = "if that is meant, declare @kernel(deterministic=False)"
            raise Fault("repeat", f"{SECOND_CALL}, {changed} elements differ from the first call's; {advice}")
        if probe.tests_promises and not problem.case.backward:
            for feature in problem.features:
                if broken := feature.verify(self):
                    raise Fault("promise", broken)
        return expected

    def _until_it_differs(self, most: int) -> list[Output]:
        """The first repeat whose bits are not those of the first call, or else the last."""
        held = [len(call.returned) for call in self.calls]
        for _ in range(most - 1):
            if self._differs(outputs := self.run()):
                return outputs
            for call, count in zip(self.calls, held, strict=True):  # or the results would pile up
                del call.returned[count:]
        return self.run()

    def _differs(self, outputs: list[Output]) -> bool:
        """Whether the last run differs from the first. A subclass may forget one that does not."""
        return bool(_changed(self._first, outputs))


def has_many_tiles(problem: Problem) -> bool:
    """Whether its programs outnumber a GPU's SMs, and each has work enough to race with another."""
    groups = (group for group in problem.groups if min(group.queries, group.keys) > 16)
    return problem.heads * sum(g.sequences * tiles_of(g.queries) for g in groups) > MOST_SMS


def _repeats(problem: Problem) -> int:
    return _REPEATS_FOR_RACES[problem.device.type != "cpu"] if has_many_tiles(problem) else 1


def _changed(first: list[Output], second: list[Output] | None) -> int:
    if second is None:
        return 0
    pairs = (pair for outputs in zip(first, second, strict=True) for pair in zip(*outputs, strict=True))
    return sum(
        int((bits(one) != bits(other)).sum())
        for one, other in pairs
        if one is not None and other is not None and not same_bits(one, other)
    )
