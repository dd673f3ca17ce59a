"""Groups failures by the simplest condition that separates them from the passes."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.reporting.triage.atoms import Atom, as_bits, atoms_for, members_of
from fmha_harness.reporting.triage.run import compute_cap
from fmha_harness.reporting.triage.separation import separate
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.wording import counted

_PASSES = (Outcome.PASSED, Outcome.XPASSED)
Entry = tuple[Result, Case]


class Basis(Enum):
    """What holds a group together. The values are the words for one that has no condition."""

    CONDITION = ""
    LIST = "no simple condition"
    EVERYTHING = "no case passed, so nothing sets these apart"
    HINT = "one hint covers them"
    FLAKY = "the same case also passed"
    STALE = "an XFail rule is stale"
    UNLAUNCHED = "not launched: a rule raised, or a worker was lost"


@dataclass(frozen=True)
class FailureGroup:
    kernel: str
    outcome: Outcome
    basis: Basis
    atoms: tuple[Atom, ...]
    failures: list[Result]
    """The smallest first. A failure may meet two conditions, and is then in both groups."""
    out_of: int
    """The kernel's failures, of any outcome."""
    evidence: str = "unconfirmed: no new case was launched to test it"
    """For the condition, if there is one."""
    cause: str = ""
    """Given only where it sets the group apart from another with the same condition."""

    def holds(self, case: FmhaArgs, cap: int) -> bool:
        return all(atom.holds(case, cap) for atom in self.atoms)

    @property
    def condition(self) -> str:
        words = [atom.words for atom in self.atoms]
        return ", and ".join(filter(None, (", ".join(words[:-1]), *words[-1:]))) or self.basis.value

    @property
    def headline(self) -> str:
        tail = ", no passes" if self.basis is Basis.CONDITION else ""
        tail += f" ({self.cause})" if self.cause else ""
        return f"{self.condition}: {len(self.failures)} of {counted(self.out_of, 'failure')}{tail}"

    @property
    def typical_message(self) -> str:
        """The first of those that are most alike, numbers aside."""
        shapes = [re.sub(r"[\d.]+", "", result.message) for result in self.failures[:1000]]
        return self.failures[shapes.index(Counter(shapes).most_common(1)[0][0])].message


def group_failures(
    results: Sequence[Result], cases: Sequence[Case | None], new: Sequence[Entry] = ()
) -> list[FailureGroup]:
    """The largest group first. The `new` cases bear on the conditions, but are members of no group."""
    failed = Counter(result.kernel for result in results if result.outcome.fails)
    launched: defaultdict[str, list[Entry]] = defaultdict(list)
    aside: defaultdict[tuple[str, Outcome, Basis], list[Result]] = defaultdict(list)
    for result, case in zip(results, cases, strict=True):
        outcome = result.outcome
        unlaunched = outcome is Outcome.ERROR and not result.executed
        if outcome is Outcome.XPASSED:
            aside[result.kernel, outcome, Basis.STALE].append(result)
        elif outcome.fails and (unlaunched or case is None):
            aside[result.kernel, outcome, Basis.UNLAUNCHED if unlaunched else Basis.LIST].append(result)
        if case is not None and not unlaunched and result.kernel in failed and _tells(outcome):
            launched[result.kernel].append((result, case))
    groups = [FailureGroup(*key, (), members, failed[key[0]]) for key, members in aside.items()]
    for kernel, entries in launched.items():
        more = [entry for entry in new if entry[0].kernel == kernel and _tells(entry[0].outcome)]
        groups += _of_one_kernel(kernel, [*entries, *more], len(entries), failed[kernel])
    return sorted((group for group in groups if group.failures), key=lambda group: -len(group.failures))


def _tells(outcome: Outcome) -> bool:
    return outcome.fails or outcome in (Outcome.PASSED, Outcome.UNVERIFIED)


def _of_one_kernel(kernel: str, entries: list[Entry], reported: int, out_of: int) -> Iterator[FailureGroup]:
    outcomes = [result.outcome for result, _ in entries]
    failing = [outcome.fails and outcome not in _PASSES for outcome in outcomes]
    if not any(failing):
        return
    caps = {device: compute_cap(device) for device in {result.device for result, _ in entries}}
    places = [(result.id, caps[result.device]) for result, _ in entries]
    atoms = atoms_for([case.as_fmha() for _, case in entries], [cap for _, cap in places], failing)
    passed = {place for place, outcome in zip(places, outcomes, strict=True) if outcome in _PASSES}
    bits = {kind: as_bits([outcome is kind for outcome in outcomes]) for kind in dict.fromkeys(outcomes)}
    flaky = as_bits([place in passed for place in places])

    def group(outcome: Outcome, basis: Basis, members: int, tests: tuple[Atom, ...] = ()) -> FailureGroup:
        chosen = sorted(
            (entries[at] for at in members_of(members) if at < reported), key=lambda entry: flops(entry[1])
        )
        return FailureGroup(kernel, outcome, basis, tests, [result for result, _ in chosen], out_of)

    for outcome in (kind for kind in bits if kind.fails and kind not in _PASSES):
        # A Skip must spare every case that the kernel took. An XFail is harmless on other failures.
        spared = [kind for kind in bits if kind is not outcome] if outcome is Outcome.UNSUPPORTED else _PASSES
        passes, left = sum(bits.get(kind, 0) for kind in spared), bits[outcome] & ~flaky
        steady = left
        for condition in separate(atoms, steady, passes) if passes else ():
            yield group(outcome, Basis.CONDITION, condition.members & steady, condition.atoms)
            left &= ~condition.members
        if left:
            yield group(outcome, Basis.LIST if passes else Basis.EVERYTHING, left)
        if bits[outcome] & flaky:
            yield group(outcome, Basis.FLAKY, bits[outcome] & flaky)
