"""Decides a case for many devices at once, as a plan must, by sharing the work between those that agree."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence

from fmha_harness.cases.args import Case
from fmha_harness.filters.decision import Decision, Question, decide, record
from fmha_harness.filters.rule import Conditional, Rule
from fmha_harness.filters.verdicts import IfSupported, Skip, Warn, XFail

Labels = tuple[str, ...]
_ALIKE = frozenset({type(None), Skip, XFail, IfSupported, Warn})
"""Two answers of such a type have one effect, whatever their reasons."""


class _Unshared(Exception):
    """A mock has changed what the later rules see."""


class Panel:
    def __init__(self, questions: Mapping[str, Question]) -> None:
        """The questions, by label, differ only in their device. Their case is of no account."""
        self.questions = questions
        self._labels = tuple(questions)
        _, rules, _, context = questions[self._labels[0]]
        self._rules = [rule for rule in rules if not rule.kinds or context["kernel"].kind in rule.kinds]
        self._askers = [{label: rule.bound(each) for label, each in self._contexts()} for rule in self._rules]

    def decide(self, case: Case) -> list[tuple[Labels, Decision]]:
        """What `decide` gives for each device, less the steps of rules with no opinion.

        A shared decision holds the device and the reasons of its first label.
        """
        try:
            start = Decision(case, self.questions[self._labels[0]].device)
            return list(self._go_on(start, self._labels, 0))
        except KeyboardInterrupt:
            raise
        except BaseException:  # whatever a rule means by raising, `decide` knows it
            return [((label,), decide(case, *each[1:])) for label, each in self.questions.items()]

    def _contexts(self) -> Iterator[tuple[str, Mapping[str, object]]]:
        for label, (_, _, device, context) in self.questions.items():
            yield label, {**context, "device": device, "gpu_compute_cap": device.compute_cap}

    def _go_on(self, so_far: Decision, labels: Labels, start: int) -> Iterator[tuple[Labels, Decision]]:
        case = so_far.case
        for at in range(start, len(self._rules)):
            rule, askers = self._rules[at], self._askers[at]
            asked = labels if rule.sees_device else labels[:1]
            if isinstance(rule, Conditional):
                answers: Sequence[object] = asked  # its inner rules may tell any two apart
            elif (answers := [askers[label](case) for label in asked]).count(None) == len(asked):
                continue
            for answer, group in _agreeing(answers, labels):
                decision = self._after(so_far, rule, answer, group[0])
                yield from [(group, decision)] if decision.stop else self._go_on(decision, group, at + 1)
            return
        yield labels, so_far

    def _after(self, so_far: Decision, rule: Rule, answer: object, label: str) -> Decision:
        _, _, device, context = self.questions[label]
        if isinstance(rule, Conditional):
            decision = decide(so_far.case, [rule], device, context)
            decision.steps[:0], decision.xfails[:0] = so_far.steps, so_far.xfails
        else:
            decision = Decision(so_far.case, device, so_far.steps[:], None, so_far.xfails[:])
            if answer is not None:
                record(rule.name, answer, decision, {})
        if any(step.effect == "mock" for step in decision.steps[len(so_far.steps) :]):
            raise _Unshared
        return decision


def _agreeing(answers: Sequence[object], labels: Labels) -> list[tuple[object, Labels]]:
    if len(answers) == 1:
        return [(answers[0], labels)]
    groups: dict[Hashable, tuple[object, list[str]]] = {}
    for label, answer in zip(labels, answers, strict=True):
        kind = type(answer)
        key = kind if kind in _ALIKE else repr(answer) if kind is list else answer
        if key in groups:
            groups[key][1].append(label)
        else:
            groups[key] = answer, [label]
    return [(answer, tuple(group)) for answer, group in groups.values()]
