"""Puts a case through its rules. Every front door decides with this one function."""

from __future__ import annotations

import reprlib
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from fmha_harness.cases.args import Case
from fmha_harness.devices.catalogue import find_device
from fmha_harness.devices.device import Device
from fmha_harness.errors import HarnessError
from fmha_harness.filters.rule import Conditional, Constant, Rule
from fmha_harness.filters.verdicts import IfSupported, Mock, Skip, Verdict, Warn, XFail
from fmha_harness.results.outcome import Outcome

_WORDS = (str, int, float)


class RuleStep(NamedTuple):
    """What one rule said."""

    rule: str
    effect: str
    """`none`, `change`, `skip`, `xfail`, `probe`, `mock`, `warn` or `error`."""
    reason: str = ""


@dataclass(slots=True)
class Decision:
    case: Case
    """With every rule's changes folded in."""
    device: Device
    """The device that the last rule saw."""
    steps: list[RuleStep] = field(default_factory=list)
    stop: RuleStep | None = None
    """The skip or the error that ended the matter."""
    xfails: list[tuple[str, XFail]] = field(default_factory=list)
    stand_in: Mock | None = None
    """A mock that replaces the launch."""

    def excuse(self, outcome: Outcome) -> RuleStep | None:
        """The skip that a launch comes to, if it was refused and a rule had allowed for that."""
        if outcome is not Outcome.UNSUPPORTED or self.stand_in:
            return None
        if any(xfail.outcome == outcome for _, xfail in self.xfails):
            return None
        probes = (step for step in self.steps if step.effect == "probe")
        return next(
            (RuleStep(s.rule, "skip", f"{s.reason}, and it is unsupported here") for s in probes), None
        )


class Question(NamedTuple):
    """The arguments of `decide`."""

    case: Case
    rules: Sequence[Rule]
    device: Device
    context: Mapping[str, Any]


def decide(case: Case, rules: Iterable[Rule], device: Device, context: Mapping[str, Any]) -> Decision:
    """`context` holds what rules can ask for besides `device` and `gpu_compute_cap`."""
    return _go_on(Decision(case, device), rules, context)


def hear_all(question: Question) -> Iterator[tuple[Rule, list[RuleStep]]]:
    """What each rule says, or would have said had no earlier one ended the matter."""
    decision = Decision(question.case, question.device)
    for rule in question.rules:
        decision.steps, decision.stop = [], None
        yield rule, _go_on(decision, [rule], question.context).steps


def _go_on(decision: Decision, rules: Iterable[Rule], context: Mapping[str, Any]) -> Decision:
    device = decision.device
    _apply(rules, decision, {**context, "device": device, "gpu_compute_cap": device.compute_cap}, None)
    return decision


def _apply(rules: Iterable[Rule], decision: Decision, context: dict[str, Any], owner: str | None) -> None:
    for rule in rules:
        name = owner if owner and isinstance(rule, Constant) else rule.__name__
        if rule.kinds and context["kernel"].kind not in rule.kinds:
            decision.steps.append(_silence(name))
            continue
        try:
            answer = rule.ask(decision.case, context)
            if isinstance(rule, Conditional):
                if bool(answer) == rule.wanted:
                    _apply(rule.rules, decision, context, name)
                else:
                    decision.steps.append(_silence(name))
            elif answer is None:
                decision.steps.append(_silence(name))
            else:
                record(name, answer, decision, context)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest.skip and sys.exit raise no Exception
            if verdict := _pytest_verdict(error):
                record(name, verdict, decision, context)
            else:
                decision.stop = RuleStep(name, "error", _describe(rule, error))
                decision.steps.append(decision.stop)
        if decision.stop:
            return


def record(name: str, answer: Any, decision: Decision, context: dict[str, Any]) -> None:
    """Folds a rule's answer into the decision."""
    if isinstance(answer, Skip):
        step = decision.stop = RuleStep(name, "skip", answer.reason)
    elif isinstance(answer, XFail):
        step = RuleStep(name, "xfail", answer.reason)
        decision.xfails.append((name, answer))
    elif isinstance(answer, IfSupported):
        step = RuleStep(name, "probe", answer.reason)
    elif isinstance(answer, Warn):
        step = RuleStep(name, "warn", answer.reason)
    elif isinstance(answer, Mock):
        step = RuleStep(name, "mock", answer.reason)
        if answer.device is not None:
            decision.device = find_device(answer.device)
            context.update(device=decision.device, gpu_compute_cap=decision.device.compute_cap)
        if answer.kernel is not None or answer.device is None:
            decision.stand_in = answer
    elif type(answer) is type(decision.case):
        step = RuleStep(name, "none") if answer == decision.case else RuleStep(name, "change", answer.id)
        decision.case = answer
    elif (flags := _as_flags(answer)) is not None:
        step = RuleStep(name, "change", " ".join(flags)) if flags else RuleStep(name, "none")
        decision.case = decision.case.with_flags(flags)
    else:
        raise HarnessError(
            f"it returned {reprlib.repr(answer)}; return None, a list of flags, "
            f"a changed {type(decision.case).__name__}, Skip(...), XFail(...) or Mock(...)"
        )
    decision.steps.append(step)


def _as_flags(answer: Any) -> tuple[str, ...] | None:
    """NVIDIA's rules were written for a shell, in which an empty string is no flag."""
    if isinstance(answer, str) and answer.lstrip()[:1] in ("", "-"):
        return tuple(answer.split())
    if type(answer) not in (list, tuple):
        return None
    words = [str(flag).strip() for flag in answer if isinstance(flag, _WORDS)]
    return tuple(filter(None, words)) if len(words) == len(answer) else None


@lru_cache(maxsize=1024)
def _silence(name: str) -> RuleStep:
    """Most answers are this one, and a plan hears millions."""
    return RuleStep(name, "none")


def _pytest_verdict(error: BaseException) -> Verdict | None:
    pytest = sys.modules.get("pytest")  # a rule that called it has imported it
    if pytest and isinstance(error, pytest.skip.Exception):
        return Skip(error.msg or "no reason given")
    if pytest and isinstance(error, pytest.xfail.Exception):
        return XFail(error.msg or "no reason given")
    return None


def _describe(rule: Rule, error: BaseException) -> str:
    file = rule.location.rpartition(":")[0]
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f"{file}:{lines[-1]}" if lines else rule.location
    cause = str(error) if isinstance(error, HarnessError) else f"{type(error).__name__}: {error}"
    return f"rule {rule.name} ({place}) failed: {cause}"
