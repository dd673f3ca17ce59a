"""A lead: a small failing case, the traits that it needs, and the failures that it explains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fmha_harness.attention.claims import Claims
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.findings.traits import Kind, Trait
from fmha_harness.kernels.python.protocol import ORACLE_FAULTS
from fmha_harness.results.finding import Finding, Severity
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.shrink.reason import signature
from fmha_harness.wording import counted

_RAISED = (Outcome.ERROR, Outcome.UNSUPPORTED)
_OF_FAULTS = {
    "value": "wrong output",
    "bias": "biased output",
    "nan": "NaN or infinity in the output",
    "lse": "wrong LSE",
    "guard": "a write outside a tensor",
    "input": "a changed input",
    "cache": "wrong cache contents",
    "access": "a stray access or a race",
    "tampering": "a change to the harness's code",
    "repeat": "results that differ from call to call",
    "overwritten": "a result that a later call overwrites",
    "return": "a result of the wrong shape or type",
    "dropout": "wrong dropout",
    "ignored_dlse": "wrong gradients",
    "promise": "a broken declaration",
}
_OF_OUTCOMES = {
    Outcome.MISMATCH: "wrong output",
    Outcome.SANITIZER: "a sanitizer's report",
    Outcome.CRASH: "a crash",
    Outcome.TIMEOUT: "no answer in time",
    Outcome.OOM: "running out of memory",
    Outcome.UNSUPPORTED: "a refusal of what it claims",
    Outcome.NO_VERDICT: "no verdict",
    Outcome.XPASSED: "a pass where a rule expects a failure",
    Outcome.ERROR: "an exception",
}
_OF_DECLARATIONS = {
    "empty_rows": "a row that sees no key is not zeros",
    "finite_padding": "NaN from the unused slots of the cache",
    "constant_lse": "the gradient of the LSE is ignored",
    "top_left": "the mask is aligned at the top left",
    "not_deterministic": "results that differ from call to call",
    "bhsd": "the tensors are taken as [batch, heads, seq, dim]",
    "bshd": "the tensors are taken as [batch, seq, heads, dim]",
}
_OF_OUTPUT = (None, "value", "bias", "nan", "access")
_UNGUARDED = (
    "contiguous",
    "unequal numbers of queries and keys",
    "fewer queries than keys",
    "more queries than keys",
    "grouped heads",
    "partial tile",
    "head size of V",
    "odd head size",
    "empty",
)
_MEANT_SHARE = 0.5
"""If so many of the cases with a trait pass, the kernel is meant for it."""


class Failed(NamedTuple):
    case: FmhaArgs
    result: Result


def sort_of(result: Result) -> object:
    """Failures of different sorts are never one fault's. A stray read may show as NaN or as a wrong value."""
    if result.outcome in ORACLE_FAULTS and not result.intermittent:
        is_gradient = result.fault and result.fault not in _OF_FAULTS
        return "output" if result.fault in _OF_OUTPUT else "gradient" if is_gradient else result.fault
    if result.intermittent:
        return "intermittent"
    if result.line:
        return result.outcome, result.message.partition(":")[0]  # the type of the exception
    return signature(result.outcome, result.message, result.fault)


def is_rounding(declaration: str) -> bool:
    return declaration not in ("contiguous", *_OF_DECLARATIONS)


@dataclass(eq=False)
class Lead:
    smallest: Failed
    traits: list[Trait] = field(default_factory=list)
    """Without any one of them, the smallest case passes."""
    launches: int = 0
    """Of the experiments that showed so."""
    is_hostile: bool = False
    is_chance: bool = False
    """Whether the smallest case passes with other values drawn."""
    members: list[Failed] = field(default_factory=list)
    second_looks: int = 0
    refutes: Sequence[str] = ()
    """Declarations that were assumed, to steer around a failure, and without which this case passes."""

    def is_in(self, case: FmhaArgs) -> bool:
        return all(trait.is_in(case) for trait in self.traits)

    def may_explain(self, result: Result) -> bool:
        own = self.smallest.result
        causes, lines = {own.cause, result.cause}, {own.line, result.line}
        # Wrong scores may show in the LSE alone, as in a row that sees only a sink.
        is_alike = sort_of(own) == sort_of(result) or (sort_of(own), sort_of(result)) == ("output", "lse")
        return (
            len(causes - {None}) < 2
            and (self.is_declarable or (is_alike and len(lines - {None}) < 2))
            and (not result.assumptions or any(trait.kind is Kind.UNDECLARED for trait in self.traits))
        )

    def finding(
        self, passed: Sequence[FmhaArgs], claims: Claims | None, meant_for: set[str], *, has_limits: bool
    ) -> Finding:
        """No declaration with a keyword in `meant_for` would be an answer."""
        result, is_meant = self.smallest.result, not meant_for.isdisjoint(self._keywords)
        is_meant |= bool(self.refutes)
        severity = self._severity(passed, is_meant)
        words = [trait.words for trait in self.traits if trait.words]
        main = [t.words for t in self.traits if t.words and t.kind is not Kind.VALUES][:1]
        title = " with ".join([_what(result), *main]) + (", on extreme values" if self.is_hostile else "")
        if severity is Severity.CONVENTION and self.undeclared:
            title = _OF_DECLARATIONS.get(self.undeclared, "more rounding error than the default bound allows")
        lines = result.diagnosis["lines"] if result.diagnosis and result.diagnosis["cause"] else []
        cause = lines[0].partition(": ")[2] if lines else None
        if result.hint:
            cause = result.hint.partition(". If ")[0]
        is_settled = severity in (Severity.UNGUARDED, Severity.CONVENTION) or self.is_declarable
        is_settled &= not is_meant
        return Finding(
            severity=severity,
            title=title,
            condition=self._condition(words) if words else self._without_condition(passed),
            evidence=self._evidence(bool(words)),
            count=len(self.members),
            case=result,
            cause=cause,
            line=result.line,
            declaration=_declaration(self._keywords, claims, has_limits) if claims and is_settled else None,
            members=[member.result.id for member in self.members],
        )

    @property
    def main_traits(self) -> list[Trait]:
        return [trait for trait in self.traits if trait.kind is not Kind.VALUES]

    @property
    def undeclared(self) -> str | None:
        return next((trait.name for trait in self.traits if trait.kind is Kind.UNDECLARED), None)

    @property
    def is_rounding(self) -> bool:
        return self.undeclared is not None and is_rounding(self.undeclared)

    @property
    def is_declarable(self) -> bool:
        return len(self.main_traits) == 1 and bool(self.main_traits[0].declaration) and not self._is_size

    @property
    def _is_size(self) -> bool:
        """A kernel that raises on a size may be unfit for it. One that answers wrongly is wrong."""
        return self.main_traits[0].kind is Kind.SIZE and self.smallest.result.outcome not in _RAISED

    @property
    def _keywords(self) -> dict[str, Any]:
        return next((trait.declaration for trait in self.traits if trait.declaration), {})

    def _severity(self, passed: Sequence[FmhaArgs], is_meant: bool) -> Severity:
        result, main = self.smallest.result, self.main_traits
        if main and main[0].kind is Kind.UNDECLARED and main[0].name != "contiguous":
            return Severity.WRONG if self.refutes else Severity.CONVENTION
        if (
            result.outcome in _RAISED
            and main
            and all(t.declaration for t in main)
            and not (self.is_hostile or is_meant)
        ):
            return Severity.CONVENTION
        is_stray = result.outcome is Outcome.SANITIZER
        if result.outcome in ORACLE_FAULTS and main and main[0].name == "contiguous":
            return Severity.UNGUARDED
        if (
            result.outcome in ORACLE_FAULTS
            and self.is_declarable
            and main[0].name in _UNGUARDED
            and not self.is_hostile
        ):
            taken = sum(map(main[0].is_in, passed))
            is_meant |= taken > _MEANT_SHARE * (taken + len(self.members))
            if not is_meant and not (is_stray and main[0].name == "partial tile"):
                return Severity.UNGUARDED
        if is_stray or (result.intermittent and result.outcome is Outcome.MISMATCH):
            return Severity.MEMORY
        return Severity.FRAGILE if self.is_hostile else Severity.WRONG

    def _condition(self, words: Sequence[str]) -> str:
        listed = ", and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
        others = sum(not self.is_in(member.case) for member in self.members)
        return (
            f"with {listed}; also in {counted(others, 'case')} without" if others else f"only with {listed}"
        )

    def _without_condition(self, passed: Sequence[FmhaArgs]) -> str:
        result = self.smallest.result
        if result.intermittent:
            return "at random: the same case also passes, so suspect a race or uninitialized memory"
        if "-x-after" in result.argv:
            return "after certain earlier calls, so suspect a stale plan or workspace"
        if self.undeclared:
            return "unless it is declared as below"
        if not self.launches:
            return "not looked into, for lack of time or by request; `shrink` can narrow it down"
        return (
            "in cases with no simple trait in common"
            if any(map(self.is_in, passed))
            else "in every case that was tried"
        )

    def _evidence(self, has_words: bool) -> str:
        if not has_words or not self.launches:
            return ""
        return f"confirmed by {counted(self.launches, 'launch')}"


def _what(result: Result) -> str:
    if result.intermittent:
        return f"intermittent {_OF_OUTCOMES[result.outcome].removeprefix('an ').removeprefix('a ')}"
    if "-x-after" in result.argv:
        return f"{_OF_OUTCOMES[result.outcome]} after earlier calls"
    return (
        _OF_FAULTS.get(result.fault, f"wrong gradient {result.fault}")
        if result.fault
        else _OF_OUTCOMES[result.outcome]
    )


def _declaration(keywords: dict[str, Any], claims: Claims, has_limits: bool) -> str | None:
    """A first `@kernel` ends the reading of its conventions and its checks, unless it asks for them."""
    if not keywords:
        return None
    if "allows" in keywords:
        keywords = keywords | {"allows": tuple(dict.fromkeys((*claims.allows, *keywords["allows"])))}
    if not claims.is_declared and claims.read_conventions:
        keywords = keywords | {"read_conventions": True}
    elif not claims.is_declared and has_limits:
        keywords = keywords | {"own_checks": True}
    code = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    return f"@kernel({code})".replace("'", '"').replace(str(2**31), "2**31")
