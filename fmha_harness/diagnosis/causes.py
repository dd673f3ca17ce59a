"""Finds the mistake behind a wrong output.

A candidate must explain the output on every probe, and on every variation of the case that fails too. A
variation that passes does not rule a candidate out, since a fault may be on one dispatch path only. But
candidates that predicted the pass rank higher, and the user is told of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

from fmha_harness.attention.parts import Setting
from fmha_harness.diagnosis.experiments import Experiment, Experiments, PagesInOrder, PlainPages, Unpoisoned
from fmha_harness.diagnosis.formula import Formula, WorstRow, matches
from fmha_harness.diagnosis.formulas import known_formulas
from fmha_harness.diagnosis.inference import INFERENCES, Inference, dropped_key
from fmha_harness.diagnosis.observation import Observation, observe
from fmha_harness.diagnosis.readback import MaskDifference, mask_difference
from fmha_harness.diagnosis.symptoms import Symptom, symptoms
from fmha_harness.diagnosis.variations import Varied, VariedAspect, variations
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial

_KEYS_TO_TRUST_ONE_LENGTH = 16
"""With fewer, a mistake must show at other lengths too."""
_MASK_CHECKS = 3
_MOST_RIVALS = 3


class Cause(NamedTuple):
    name: str
    text: str
    of_mask: bool = False
    unexpected_passes: tuple[str, ...] = ()
    """The changes under which the kernel passes, though this mistake would show there."""


@dataclass
class _Candidate:
    causes: Iterable[Cause]
    """Its wordings that fit every probe of the failing case. They are costly, and so asked for last."""
    explains: Callable[[Experiment], list[str] | None]
    """Its wordings that match an experiment's output: [] if none does, and None if it does not apply."""
    rare: bool = False
    varied: tuple[Varied, ...] = ()
    confirmed: list[VariedAspect] = field(default_factory=list)
    unexpected_passes: list[str] = field(default_factory=list)
    fitting: Counter[str] = field(default_factory=Counter)

    def survives(self, experiment: Experiment) -> bool:
        texts, variation = self.explains(experiment), experiment.variation
        self.fitting.update(texts or ())
        if not experiment.fails:
            self.unexpected_passes += [variation.words] if texts == [] else []
            return True
        self.confirmed += [variation.change] if texts else []
        return bool(texts) or (texts is None and variation.change is not VariedAspect.FEATURE_OFF)

    def cause(self) -> Cause | None:
        best = max(self.causes, key=lambda cause: self.fitting[cause.text], default=None)
        return best and best._replace(unexpected_passes=tuple(self.unexpected_passes))

    def rank(self) -> tuple[int, bool]:
        return len(self.unexpected_passes), self.rare


class CauseSearch:
    def __init__(
        self,
        subject: Subject | None,
        observations: list[Observation],
        trial: type[Trial] = Trial,
        *,
        confirm: Callable[[Formula], bool] = lambda formula: True,
    ) -> None:
        """Without a `subject` to call again, the cause must follow from the `observations` alone.

        `confirm` is a last and costly test of a formula, such as on the rows that were not observed.
        """
        self._subject, self._observations, self._confirm = subject, observations, confirm
        self._failed = [seen for seen in observations if seen.fails]
        self._problem, self._noise = observations[0].problem, observations[0]
        probes = list(dict.fromkeys(seen.inputs.probe for seen in (self._noise, self._failed[0])))
        self._experiments = Experiments(subject, self._problem.case, probes, trial) if subject else None

    def causes(self) -> list[Cause]:
        """One, or several that no experiment tells apart, or none."""
        blank = not any(found.out.any() for seen in self._observations for found in seen.found)
        if blank and (causes := self._best_surviving(list(self._symptoms()))):
            return causes  # any mask that hides every key would fit too
        common = self._best_surviving(list(self._known(rare=False)))
        if self._subject is None:  # only experiments can confirm a rare mistake, or a symptom
            return common or self._best_surviving(list(self._inferred()))
        if common and not common[0].unexpected_passes:  # no rare mistake can do better
            return common
        for candidates in (self._known, self._in_memory, self._inferred, self._symptoms):
            if causes := self._best_surviving(list(candidates())):
                return causes
        # NaN from beyond the keys may hide a mistake that has a formula.
        cleared = self._again(self._observations, Unpoisoned) if self._has_nan() else []
        if any(seen.fails for seen in cleared) and not any(seen.has_nan for seen in cleared):
            inquiry = CauseSearch(self._subject, cleared, Unpoisoned)
            return inquiry._best_surviving(list(inquiry._known()))
        return []

    def mask(self) -> MaskDifference | None:
        """The mask that the kernel applies, if that is all that is wrong, here and at other lengths."""
        if self._subject is None or self._experiments is None:
            return None
        difference = mask_difference(self._subject, self._observations)
        lengths = [v for v in variations(self._problem) if v.change is VariedAspect.LENGTH][:_MASK_CHECKS]
        others = [
            mask_difference(self._subject, experiment.observations)
            for experiment in (self._experiments.over(lengths) if difference else ())
            if experiment.fails
        ]
        # Rows of zeros are as likely never computed.
        is_conclusive = any(found and not found.is_blank for found in (difference, *others))
        return difference if is_conclusive and all(others) else None

    def _best_surviving(self, candidates: list[_Candidate]) -> list[Cause]:
        varied, tried = (v for candidate in candidates for v in candidate.varied), False
        experiments = self._experiments if candidates else None
        for experiment in experiments.over(variations(self._problem, varied)) if experiments else ():
            tried = True
            if not (candidates := [candidate for candidate in candidates if candidate.survives(experiment)]):
                break
        is_conclusive = self._problem.case.seq_len >= _KEYS_TO_TRUST_ONE_LENGTH or self._subject is None
        candidates = [
            candidate
            for candidate in candidates
            if VariedAspect.LENGTH in candidate.confirmed
            or (is_conclusive and (candidate.confirmed or not tried))
        ]
        for _, equals in groupby(sorted(candidates, key=_Candidate.rank), _Candidate.rank):
            if causes := [cause for candidate in equals if (cause := candidate.cause())]:
                return list({cause.name: cause for cause in reversed(causes)}.values())[::-1]
        return []

    def _fitting(self, formulas: Iterable[Formula]) -> Iterator[Formula]:
        row = WorstRow(self._failed[0])
        return (f for f in formulas if row.is_explained_by(f) and matches(f, self._failed[0]))

    def _holds(self, formula: Formula) -> bool:
        fits = all(matches(formula, seen) for seen in self._observations)
        return fits and self._passes(formula.control) and self._confirm(formula)

    def _passes(self, control: Setting | None) -> bool:
        """Whether the kernel is right where this setting makes the mistake harmless, if that can be tried."""
        if control is None or self._experiments is None:
            return True
        return self._experiments.passes(control, [seen.inputs.probe for seen in self._failed])

    def _causes(self, forms: list[Formula]) -> Iterator[Cause]:
        return (Cause(form.name, form.text, form.of_mask) for form in forms if self._holds(form))

    def _known(self, *, rare: bool = True) -> Iterator[_Candidate]:
        offered: dict[int, list[Formula]] = {}

        def explains(own: list[Formula], experiment: Experiment) -> list[str] | None:
            """A formula is built for one case. On another, those with the same key stand for it."""
            problem = experiment.observations[0].problem
            if id(problem) not in offered:
                offered[id(problem)] = list(known_formulas(problem, rare=rare))
            forms = [formula for formula in offered[id(problem)] if formula.key == own[0].key]
            if not experiment.fails:  # only the forms that matched the first failure matter then
                forms = [formula for formula in forms if any(formula.text == form.text for form in own)]
            if forms or not experiment.fails:
                return _matching(forms, experiment) if forms else None
            # A feature lists a mistake only once where two give the same numbers, as with scales.
            row = WorstRow(next(seen for seen in experiment.observations if seen.fails))
            twins = (f for f in offered[id(problem)] if not f.rare and row.is_explained_by(f))
            return None if _matching(twins, experiment) else []

        by_key: dict[Hashable, list[Formula]] = {}
        for formula in self._fitting(known_formulas(self._problem, rare=rare)):
            by_key.setdefault(formula.key, []).append(formula)
        for forms in by_key.values():
            yield _Candidate(self._causes(forms), partial(explains, forms), forms[0].rare, forms[0].varied)

    def _inferred(self) -> Iterator[_Candidate]:
        def explains(infer: Inference, experiment: Experiment) -> list[str] | None:
            return _matching(infer(experiment.observations[0]), experiment) if experiment.fails else None

        # With a kernel at hand, the keys that it leaves out are read back exactly, by `mask`.
        inferences = INFERENCES if self._subject else (dropped_key, *INFERENCES)
        for infer in inferences if self._noise.fails else ():
            for formula in self._fitting(infer(self._noise)):
                yield _Candidate(self._causes([formula]), partial(explains, infer))

    def _symptoms(self) -> Iterator[_Candidate]:
        def explains(shown: list[Symptom], experiment: Experiment) -> list[str] | None:
            if not experiment.fails:
                return None
            again = [s for s in symptoms(experiment.observations, whole=False) if s.name == shown[0].name]
            shown += again
            return [symptom.text for symptom in again]

        def causes(shown: list[Symptom]) -> Iterator[Cause]:
            if any(symptom.is_conclusive for symptom in shown):
                yield Cause(shown[0].name, shown[0].text)

        for found in symptoms(self._observations, whole=True):
            if self._passes(found.control):
                shown = [found]
                yield _Candidate(causes(shown), partial(explains, shown), found.rare)

    def _in_memory(self) -> Iterator[_Candidate]:
        """Mistakes that are known by a change to the memory under which they vanish."""

        def vanishes(trial: type[Trial], observations: list[Observation]) -> bool:
            again = self._again([seen for seen in observations if seen.fails], trial)
            return bool(again) and not any(seen.fails for seen in again)

        def explains(trial: type[Trial], text: str, experiment: Experiment) -> list[str] | None:
            if not experiment.fails:
                return None
            return [text] if vanishes(trial, experiment.observations) else []

        remedies: dict[type[Trial], Cause] = {}
        if self._problem.layout == "paged":
            text = "the page table is not followed: the output is right only if the pages lie in order"
            remedies[PagesInOrder] = Cause("pages_assumed_in_order", text)
        if (format := self._problem.cache_format) and format.page_order:
            text = f"the pages are read in plain order, but {format.name} has an order of its own"
            remedies[PlainPages] = Cause("page_order_ignored", text)
        if self._has_nan():
            text = "K or V is read beyond a sequence's keys, and NaN there spoils the output, as in 0 * NaN"
            remedies[Unpoisoned] = Cause("reads_past_the_keys", text)
        for trial, cause in remedies.items():
            if vanishes(trial, self._failed):
                yield _Candidate([cause], partial(explains, trial, cause.text))

    def _has_nan(self) -> bool:
        return any(seen.has_nan for seen in self._failed)

    def _again(self, observations: list[Observation], trial: type[Trial]) -> list[Observation]:
        assert self._subject
        again = [observe(self._subject, seen.problem, seen.inputs.probe, trial) for seen in observations]
        return [seen for seen in again if seen] if all(again) else []


def cause_lines(causes: list[Cause]) -> Iterator[str]:
    if len(causes) == 1:
        yield f"cause: {causes[0].text}"
        if passes := causes[0].unexpected_passes:
            yield f"path: not every case has this mistake; it passes with {'; with '.join(passes)}"
    elif 1 < len(causes) <= _MOST_RIVALS:
        yield f"these results can't tell whether {'; or '.join(cause.text for cause in causes)}"


def _matching(formulas: Iterable[Formula], experiment: Experiment) -> list[str]:
    return [f.text for f in formulas if all(matches(f, seen) for seen in experiment.observations)]
