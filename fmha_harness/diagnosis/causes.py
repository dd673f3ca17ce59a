"""Names a cause only if it explains every probe, every failure among the cases beside it, and has no rival.

A case beside it that passes refutes nothing, since a fault may keep to one path of a dispatcher. It counts
for the rivals that foresaw it, and the user is told of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

from fmha_harness.diagnosis.experiments import Experiment, Experiments, PagesInOrder, Unpoisoned
from fmha_harness.diagnosis.formula import Formula, WorstRow, matches
from fmha_harness.diagnosis.formulas import known_formulas
from fmha_harness.diagnosis.inference import INFERENCES, Inference
from fmha_harness.diagnosis.observation import Observation, observe
from fmha_harness.diagnosis.readback import MaskDifference, mask_difference
from fmha_harness.diagnosis.symptoms import Symptom, symptoms
from fmha_harness.diagnosis.variations import Varied, VariedAspect, variations
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial

_TELLING_KEYS = 16
"""With fewer, a mistake must show at other lengths too."""
_MASK_CHECKS = 3


class Cause(NamedTuple):
    name: str
    text: str
    of_mask: bool = False
    spared: tuple[str, ...] = ()
    """The changes under which the kernel passes, though this mistake would show there."""


@dataclass
class _Suspect:
    causes: Iterable[Cause]
    """Its wordings that fit every probe of the failing case. They are costly, and so asked for last."""
    explains: Callable[[Experiment], list[str] | None]
    """The wordings that fit an experiment. None if it has nothing to say of that case."""
    rare: bool = False
    varied: tuple[Varied, ...] = ()
    confirmed: list[VariedAspect] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)
    fitting: Counter[str] = field(default_factory=Counter)

    def survives(self, experiment: Experiment) -> bool:
        texts, variation = self.explains(experiment), experiment.variation
        self.fitting.update(texts or ())
        if not experiment.fails:
            self.spared += [variation.words] if texts == [] else []
            return True
        self.confirmed += [variation.change] if texts else []
        return bool(texts) or (texts is None and variation.change is not VariedAspect.FEATURE_OFF)

    def cause(self) -> Cause | None:
        best = max(self.causes, key=lambda cause: self.fitting[cause.text], default=None)
        return best and best._replace(spared=tuple(self.spared))

    def rank(self) -> tuple[int, bool]:
        return len(self.spared), self.rare


class CauseSearch:
    def __init__(self, subject: Subject, observations: list[Observation], trial: type[Trial] = Trial) -> None:
        self._subject, self._observations = subject, observations
        self._failed = [seen for seen in observations if seen.fails]
        self._problem, self._noise = observations[0].problem, observations[0]
        probes = list(dict.fromkeys(seen.inputs.probe for seen in (self._noise, self._failed[0])))
        self._experiments = Experiments(subject, self._problem.case, probes, trial)

    def causes(self) -> list[Cause]:
        """One, or several that no experiment tells apart, or none."""
        blank = not any(found.out.any() for seen in self._observations for found in seen.found)
        if blank and (causes := self._standing(list(self._symptoms()))):
            return causes  # any mask that hides every key would fit too
        common = self._standing(list(self._known(rare=False)))
        if common and not common[0].spared:  # no rare mistake can do better
            return common
        for suspects in (self._known, self._in_memory, self._inferred, self._symptoms):
            if causes := self._standing(list(suspects())):
                return causes
        # NaN from beyond the keys may hide a mistake that has a formula.
        cleared = self._again(self._observations, Unpoisoned) if self._has_nan() else []
        if any(seen.fails for seen in cleared) and not any(seen.has_nan for seen in cleared):
            inquiry = CauseSearch(self._subject, cleared, Unpoisoned)
            return inquiry._standing(list(inquiry._known()))
        return []

    def mask(self) -> MaskDifference | None:
        """The mask that the kernel applies, if that is all that is wrong, here and at other lengths."""
        difference = mask_difference(self._subject, self._observations)
        lengths = [v for v in variations(self._problem) if v.change is VariedAspect.LENGTH][:_MASK_CHECKS]
        others = [
            mask_difference(self._subject, experiment.observations)
            for experiment in (self._experiments.over(lengths) if difference else ())
            if experiment.fails
        ]
        # Rows of zeros are as likely never computed.
        is_telling = any(found and not found.is_blank for found in (difference, *others))
        return difference if is_telling and all(others) else None

    def _standing(self, suspects: list[_Suspect]) -> list[Cause]:
        varied, tried = (v for suspect in suspects for v in suspect.varied), False
        for experiment in self._experiments.over(variations(self._problem, varied)) if suspects else ():
            tried = True
            if not (suspects := [suspect for suspect in suspects if suspect.survives(experiment)]):
                break
        is_telling = self._problem.case.seq_len >= _TELLING_KEYS
        suspects = [
            suspect
            for suspect in suspects
            if VariedAspect.LENGTH in suspect.confirmed or (is_telling and (suspect.confirmed or not tried))
        ]
        for _, equals in groupby(sorted(suspects, key=_Suspect.rank), _Suspect.rank):
            if causes := [cause for suspect in equals if (cause := suspect.cause())]:
                return list({cause.name: cause for cause in reversed(causes)}.values())[::-1]
        return []

    def _fitting(self, formulas: Iterable[Formula]) -> Iterator[Formula]:
        row = WorstRow(self._failed[0])
        return (f for f in formulas if row.is_explained_by(f) and matches(f, self._failed[0]))

    def _holds(self, formula: Formula) -> bool:
        probes = [seen.inputs.probe for seen in self._failed]
        return all(matches(formula, seen) for seen in self._observations) and (
            formula.control is None or self._experiments.passes(formula.control, probes)
        )

    def _causes(self, forms: list[Formula]) -> Iterator[Cause]:
        return (Cause(form.name, form.text, form.of_mask) for form in forms if self._holds(form))

    def _known(self, *, rare: bool = True) -> Iterator[_Suspect]:
        offered: dict[int, list[Formula]] = {}

        def explains(own: list[Formula], experiment: Experiment) -> list[str] | None:
            """A formula holds its case's numbers, so on another case its namesakes stand for it."""
            problem = experiment.observations[0].problem
            if id(problem) not in offered:
                offered[id(problem)] = list(known_formulas(problem, rare=rare))
            forms = [formula for formula in offered[id(problem)] if formula.key == own[0].key]
            if not experiment.fails:  # that it lacks the other forms is no news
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
            yield _Suspect(self._causes(forms), partial(explains, forms), forms[0].rare, forms[0].varied)

    def _inferred(self) -> Iterator[_Suspect]:
        def explains(infer: Inference, experiment: Experiment) -> list[str] | None:
            return _matching(infer(experiment.observations[0]), experiment) if experiment.fails else None

        for infer in INFERENCES if self._noise.fails else ():
            for formula in self._fitting(infer(self._noise)):
                yield _Suspect(self._causes([formula]), partial(explains, infer))

    def _symptoms(self) -> Iterator[_Suspect]:
        def explains(shown: list[Symptom], experiment: Experiment) -> list[str] | None:
            if not experiment.fails:
                return None
            again = [s for s in symptoms(experiment.observations, whole=False) if s.name == shown[0].name]
            shown += again
            return [symptom.text for symptom in again]

        def causes(shown: list[Symptom]) -> Iterator[Cause]:
            if any(symptom.is_telling for symptom in shown):
                yield Cause(shown[0].name, shown[0].text)

        probes = [seen.inputs.probe for seen in self._failed]
        for found in symptoms(self._observations, whole=True):
            if found.control is None or self._experiments.passes(found.control, probes):
                shown = [found]
                yield _Suspect(causes(shown), partial(explains, shown), found.rare)

    def _in_memory(self) -> Iterator[_Suspect]:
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
        if self._has_nan():
            text = "K or V is read beyond a sequence's keys, and NaN there spoils the output, as in 0 * NaN"
            remedies[Unpoisoned] = Cause("reads_past_the_keys", text)
        for trial, cause in remedies.items():
            if vanishes(trial, self._failed):
                yield _Suspect([cause], partial(explains, trial, cause.text))

    def _has_nan(self) -> bool:
        return any(seen.has_nan for seen in self._failed)

    def _again(self, observations: list[Observation], trial: type[Trial]) -> list[Observation]:
        again = [observe(self._subject, seen.problem, seen.inputs.probe, trial) for seen in observations]
        return [seen for seen in again if seen] if all(again) else []


def _matching(formulas: Iterable[Formula], experiment: Experiment) -> list[str]:
    return [f.text for f in formulas if all(matches(f, seen) for seen in experiment.observations)]
