"""Names a cause only if it accounts for the output, survives further experiments, and has no rival."""

from __future__ import annotations

from collections.abc import Iterable

from fmha_harness.attention.parts import Setting
from fmha_harness.cases.geometry import flops
from fmha_harness.oracle.diagnosis.formula import Formula, accounts_for_worst_row, matches
from fmha_harness.oracle.diagnosis.formulas import known_formulas
from fmha_harness.oracle.diagnosis.inference import inferred_formulas
from fmha_harness.oracle.diagnosis.observation import Observation, observe_case
from fmha_harness.oracle.diagnosis.symptoms import Symptom, symptoms, unmasked
from fmha_harness.oracle.diagnosis.variations import Variation, has_whole_tiles, longer
from fmha_harness.oracle.subject import Subject

_PLAIN = ("noise", "flat", "edges")
"""On these a second fault, one of range or of memory, does not get in the way."""
_LONGEST_SQUARE = 512
_MOST_VARIED_FLOPS = 4e9
_STEPS = ((0, 1), (0, 3), (18, 18))
_WHOLE_STEPS = ((0, 64), (0, 128), (64, 64))
"""More queries and more keys, for the experiments on other shapes."""


class Inquiry:
    def __init__(self, subject: Subject, observations: list[Observation]) -> None:
        self._subject = subject
        self._failed = [seen for seen in observations if seen.fails]
        self._problem = self._failed[0].problem
        self._binding = [
            seen
            for seen in observations
            if seen is self._failed[0] or not seen.fails or seen.inputs.probe.name in _PLAIN
        ]

    def cause(self) -> Formula | Symptom | None:
        first = self._failed[0]
        # Any mask that hides every key gives zeros, but so does a kernel that does nothing.
        blank = not any(found.out.any() for seen in self._failed for found in seen.found)
        if blank and first.inputs.probe.name == "noise" and not self._passes(unmasked(self._problem.case)):
            return Symptom("all_zeros", "the output is all zeros", {})
        known = self._fitting(known_formulas(self._problem))
        formula = self._sole(known) if known else None
        if formula and all(self._survives(formula, variation) for variation in formula.varied):
            return formula
        inferred = self._fitting(inferred_formulas(first)) if first.inputs.probe.name == "noise" else []
        if known or inferred:
            return self._sole(inferred) if inferred else None
        return next((found for found in symptoms(self._failed) if self._passes(found.control)), None)

    def _fitting(self, formulas: Iterable[Formula]) -> list[Formula]:
        return [
            formula
            for formula in formulas
            if accounts_for_worst_row(formula, self._failed[0])
            and all(matches(formula, seen) for seen in self._binding)
            and (formula.control is None or self._passes(formula.control))
        ]

    def _sole(self, formulas: list[Formula]) -> Formula | None:
        """On one shape, and most of all on a shrunk one, different mistakes can give the same numbers."""
        case = self._problem.case
        probes = [seen.inputs.probe for seen in self._binding if seen.fails]
        tried = confirmed = False
        for turn, (queries, keys) in enumerate(_WHOLE_STEPS if has_whole_tiles(case) else _STEPS):
            if others := observe_case(self._subject, longer(case, queries, keys), probes):
                tried = True
                if any(seen.fails for seen in others):  # a fault may keep to some sizes
                    confirmed = True
                    formulas = [f for f in formulas if all(matches(f, seen) for seen in others)]
            if turn and len({formula.name for formula in formulas}) <= 1 and (confirmed or not tried):
                return next(iter(formulas), None)
        # Some mistakes differ only in that one vanishes where there are as many queries as keys.
        square = case._replace(seq_len_q=None, q_lens=None)
        if confirmed and square != case and case.seq_len <= _LONGEST_SQUARE:
            others = observe_case(self._subject, square, probes) or []
            formulas = [f for f in formulas if all(matches(f, seen) for seen in others)]
        return formulas[0] if confirmed and len({formula.name for formula in formulas}) == 1 else None

    def _survives(self, formula: Formula, variation: Variation) -> bool:
        """A formula holds its case's numbers, so on another case its namesakes stand for it."""
        for case in variation.offers(self._problem.case):
            if flops(case._replace(runs=None, warm_up_runs=None)) > _MOST_VARIED_FLOPS:
                continue
            for seen in observe_case(self._subject, case, [self._failed[0].inputs.probe]) or ():
                if variation.may_pass and not seen.fails:
                    return True
                if forms := [form for form in known_formulas(seen.problem) if form.name == formula.name]:
                    return any(matches(form, seen) for form in forms)
        return True

    def _passes(self, control: Setting) -> bool:
        probes = [seen.inputs.probe for seen in self._failed]
        others = observe_case(self._subject, self._problem.case._replace(**control), probes)
        return others is not None and not any(seen.fails for seen in others)
