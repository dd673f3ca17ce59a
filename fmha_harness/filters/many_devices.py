"""Applies the rules to one case for many devices. They share one decision until a rule tells them apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import NoneType
from typing import NamedTuple

from fmha_harness.cases.args import Case
from fmha_harness.filters.decision import Decision, Question, decide, record
from fmha_harness.filters.rule import Conditional, Rule
from fmha_harness.filters.verdicts import IfSupported, Skip, Warn, XFail

Labels = tuple[str, ...]
_Groups = Sequence[tuple[int, Labels]]
"""For each group of devices that agree: the index of a result that stands for it, and their labels."""
_ALIKE: dict[object, type] = {
    NoneType: NoneType,
    IfSupported: NoneType,
    Warn: NoneType,
    Skip: Skip,
    XFail: XFail,
}
"""Answers of these types have one effect on a plan if they map to one type, whatever their reasons."""
_VERDICTS = frozenset(_ALIKE)


class _Unshared(Exception):
    """A mock has changed what the later rules see."""


class _Stage(NamedTuple):
    """A rule, made ready for one group of devices."""

    at: int
    rule: Rule
    ask: Callable[[Case], list[object]]
    """Gives an answer for each device, or one for all."""
    silence: list[None]
    """What `ask` gives if the rule has no opinion."""


class MultiDeviceFilter:
    def __init__(self, questions: Mapping[str, Question]) -> None:
        """The questions, by label, differ only in their device. Their `case` is ignored."""
        self.questions = questions
        self._labels = tuple(questions)
        _, rules, self._device, context = questions[self._labels[0]]
        kind = context["kernel"].kind
        self._rules = [rule for rule in rules if kind in (rule.kinds or [kind]) and not rule.only_probes]
        self._contexts = {
            label: {**context, "device": device, "gpu_compute_cap": device.compute_cap}
            for label, (_, _, device, context) in questions.items()
        }
        self._stages = lru_cache(maxsize=256)(self._prepare)

    def decide(self, case: Case) -> list[tuple[Labels, Decision]]:
        """What `decide` gives for each device, less the steps of rules with no opinion.

        A shared decision holds the device and the reasons of its first label, and a warning that any of
        its labels got.
        """
        decided: list[tuple[Labels, Decision]] = []
        try:
            self._go_on(Decision(case, self._device, [], None, []), self._labels, 0, decided)
        except KeyboardInterrupt:
            raise
        except BaseException:  # a rule raised, or changed the case: decide for each device alone
            return [((label,), decide(case, *each[1:])) for label, each in self.questions.items()]
        return decided

    def _prepare(self, labels: Labels) -> list[_Stage]:
        stages = []
        for at, rule in enumerate(self._rules):
            asked = labels if rule.sees_device else labels[:1]
            if isinstance(rule, Conditional):
                ask = _tell_apart(asked)  # as its inner rules may
            else:
                ask = rule.asker([self._contexts[label] for label in asked])
            stages.append(_Stage(at, rule, ask, [None] * len(asked)))
        return stages

    def _go_on(
        self, decision: Decision, labels: Labels, start: int, decided: list[tuple[Labels, Decision]]
    ) -> None:
        for at, rule, ask, silence in self._stages(labels)[start:]:
            answers = ask(decision.case)
            if answers == silence:
                continue
            groups = _agreeing(answers, labels) if len(answers) > 1 else ((0, labels),)
            if len(groups) > 1:
                for place, group in groups:
                    device = self.questions[group[0]].device
                    own = Decision(decision.case, device, decision.steps[:], None, decision.xfails[:])
                    self._record(rule, answers[place], own, group[0])
                    if own.stop:
                        decided.append((group, own))
                    else:
                        self._go_on(own, group, at + 1, decided)
                return
            self._record(rule, answers[groups[0][0]], decision, labels[0])
            if decision.stop:
                break
        decided.append((labels, decision))

    def _record(self, rule: Rule, answer: object, decision: Decision, label: str) -> None:
        if isinstance(rule, Conditional):
            inner = decide(decision.case, [rule], *self.questions[label][2:])
            decision.case, decision.stop = inner.case, inner.stop
            decision.steps += inner.steps
            decision.xfails += inner.xfails
            if any(step.effect == "mock" for step in inner.steps):
                raise _Unshared
        elif answer is not None:
            record(rule.__name__, answer, decision, {})
            if decision.steps[-1].effect == "mock":
                raise _Unshared


def _tell_apart(labels: Labels) -> Callable[[Case], list[object]]:
    return lambda case: list(labels)


def _agreeing(answers: Sequence[object], labels: Labels) -> _Groups:
    kinds = tuple(map(type, answers))
    if _VERDICTS.issuperset(kinds):
        return _grouped(kinds, labels)
    # Hashing a case would take longer than finding the first that equals it.
    keys = [
        kind if kind in _VERDICTS else repr(answer) if kind is list else answers.index(answer)
        for kind, answer in zip(kinds, answers, strict=True)
    ]
    return _grouped(tuple(keys), labels)


@lru_cache(maxsize=1024)
def _grouped(keys: tuple[object, ...], labels: Labels) -> _Groups:
    places: dict[object, list[int]] = {}
    for at, key in enumerate(keys):
        places.setdefault(_ALIKE.get(key, key), []).append(at)
    return [
        (next((at for at in lot if keys[at] is not NoneType), lot[0]), tuple(labels[at] for at in lot))
        for lot in places.values()
    ]
