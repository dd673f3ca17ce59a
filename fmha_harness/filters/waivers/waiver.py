"""One waiver, as a rule."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from datetime import date, datetime, timezone

from fmha_harness.cases.args import Case
from fmha_harness.devices.device import Device
from fmha_harness.filters.rule import Rule
from fmha_harness.filters.verdicts import Verdict, Warn
from fmha_harness.filters.waivers.conditions import NamedKernel, Term
from fmha_harness.wording import counted

_MOST_NAMED = 10


class Waiver(Rule):
    """Past its date it waives nothing, and warns on the cases that it used to cover."""

    def __init__(
        self, name: str, terms: Sequence[Term], verdict: Verdict, expires: date, locate: Callable[[], str]
    ) -> None:
        super().__init__(self._judge, name=name)
        self.__doc__ = verdict.reason
        self.terms = terms
        self.verdict = verdict
        self.expires = expires
        self.expired = expires < datetime.now(timezone.utc).date()  # one date for a whole fleet
        self.locate = locate
        """The file and line. Finding the line takes several parses, so it is done on demand."""

    def _judge(self, case: Case, device: Device, kernel: NamedKernel) -> Verdict | None:
        if not all(term.holds(case, device, kernel) for term in self.terms):
            return None
        if self.expired:
            return Warn(f"{self.name} expired on {self.expires} and no longer applies: {self.verdict.reason}")
        return self.verdict


def idle_notices(waivers: Sequence[Waiver], heard: Container[str]) -> list[str]:
    """A waiver may well be for another GPU or kernel, but only its author can tell that from a mistake."""
    idle = [waiver.name for waiver in waivers if waiver.name not in heard]
    named = ", ".join(idle[:_MOST_NAMED]) + (" and more" if len(idle) > _MOST_NAMED else "")
    notice = f"{counted(len(idle), 'waiver')} matched no case here: {named}; see `fmha-harness rules audit`"
    return [notice] if idle else []
