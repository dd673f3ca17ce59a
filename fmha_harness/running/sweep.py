"""A sweep: cases, variants and rules, declared as data and expanded only when it is selected."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from fmha_harness.cases.args import Case
from fmha_harness.errors import HarnessError
from fmha_harness.filters.rule import Rule, RuleLike, flatten
from fmha_harness.kernels.resolve import DEFAULT_KERNEL

if TYPE_CHECKING:
    from fmha_harness.kernels.kernel import Kernel
    from fmha_harness.running.runner import KernelName, Runner


@runtime_checkable
class Fitted(Protocol):
    """Cases that depend on the kernel."""

    def fitted_to(self, runner: Runner, kernel: Kernel) -> Iterable[Case]: ...


class Entry(NamedTuple):
    name: str
    """The case's id, then the names of the variant's rules."""
    case: Case
    rules: list[Rule]


@dataclass(frozen=True)
class Sweep:
    """Assign one to a name that starts with `test_`; each pair of case and variant becomes a test."""

    cases: Callable[[], Iterable[Case]] | Sequence[Case] | Fitted
    _: KW_ONLY
    variants: Sequence[RuleLike] = ((),)
    """Lists of rules. They say what the test is, so `--disable-rules` leaves them on."""
    rules: RuleLike = ()
    """Applied after the variant's."""
    marks: str | Sequence[str] = ()
    exe_path: KernelName = DEFAULT_KERNEL
    on_request: bool = False
    """Left out unless `-m`, `-k` or its file's name asks for it."""

    @property
    def mark_names(self) -> tuple[str, ...]:
        return (self.marks,) if isinstance(self.marks, str) else tuple(self.marks)

    def entries(self, *, disable_rules: bool = False, runner: Runner | None = None) -> Iterator[Entry]:
        shared = [] if disable_rules else flatten(self.rules)
        variants: dict[tuple[Rule, ...], tuple[str, list[Rule]]] = {}
        for variant in map(flatten, self.variants):
            suffix = f"-{idfn(variant)}" if variant else ""
            if any(suffix == taken for taken, _ in variants.values()):
                suffix += f"-{len(variants)}"  # lambdas share a name
            variants.setdefault(tuple(variant), (suffix, variant + shared))
        seen: set[str] = set()
        for case in self._cases(runner):
            if not isinstance(case, Case):
                raise HarnessError(f"a sweep's cases must be FmhaArgs or FmhcaArgs; got {case!r}")
            if (name := case.id) not in seen:
                seen.add(name)
                for suffix, rules in variants.values():
                    yield Entry(name + suffix, case, rules)

    def _cases(self, runner: Runner | None) -> Iterable[Case]:
        if not isinstance(self.cases, Fitted):
            return self.cases() if callable(self.cases) else self.cases
        if runner is None:
            raise HarnessError(
                "this sweep's cases depend on its kernel; list them with `fmha-harness plan --cases`"
            )
        return self.cases.fitted_to(runner, runner.kernel(self.exe_path))


def idfn(value: object) -> str | None:
    """An id for a parameter: a case's own, or a list of rules' names joined with dots, or `default`."""
    if isinstance(value, Case):
        return value.id
    try:
        return ".".join(rule.name for rule in flatten(value)) or "default"
    except HarnessError:
        return None  # neither: pytest makes up its own
