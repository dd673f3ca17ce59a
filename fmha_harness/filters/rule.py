"""Rules as objects: a name, a place, the parameters asked for, and composition."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, overload

from fmha_harness.errors import HarnessError, suggest
from fmha_harness.filters.verdicts import Verdict

RuleLike = Any
"""A function of the case, a `Rule`, a verdict such as `Skip(...)`, or a list of these."""

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_KINDS = ("binary", "python", "library")
_DEVICE_PARAMETERS = frozenset({"device", "gpu_compute_cap", "hardware"})


class Rule:
    """A function of the case that asks for more by parameter name. Calling it calls the function."""

    def __init__(
        self, function: Callable[..., Any], *, name: str | None = None, only_probes: bool = False
    ) -> None:
        self.function = function
        self.only_probes = only_probes
        """Its answers matter only after a launch, so a plan need not ask it."""
        source = inspect.unwrap(getattr(function, "func", function))  # sees through partial and wraps
        self.__name__: str = name or getattr(source, "__name__", type(source).__name__)
        self.__doc__ = inspect.getdoc(source)
        code = getattr(source, "__code__", None)
        self.location = f"{code.co_filename}:{code.co_firstlineno}" if code else "an unknown file"
        self.kernels: tuple[str, ...] = ()
        """Globs of the kernels to which the rule applies by itself."""
        self.kinds: tuple[str, ...] = ()
        """If any, the only kinds of kernel on which it has an opinion, even where it is listed."""
        parameters = list(inspect.signature(function).parameters.values())
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._asks = [p.name for p in parameters[1:] if p.kind in _NAMED]
        self._needs = {p.name for p in parameters[1:] if p.kind in _NAMED and p.default is p.empty}
        self._by_position = _is_plain(function) and all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        self.sees_device = self._takes_all or not _DEVICE_PARAMETERS.isdisjoint(self._asks)

    @property
    def name(self) -> str:
        return self.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def ask(self, case: Any, context: Mapping[str, Any]) -> Any:
        given = {}
        for name in self._asks:
            if name in context:
                given[name] = context[name]
            elif name in self._needs:
                raise HarnessError(f"it asks for {name!r}, which nothing provides; {suggest(name, context)}")
        return self.function(case, **(context if self._takes_all else given))

    def asker(self, contexts: Sequence[Mapping[str, Any]]) -> Callable[[Any], list[Any]]:
        """`ask`, for many cases, in each of the contexts. A call by position takes half the time."""
        function, names = self.function, self._asks
        if not (self._by_position and all(name in each for name in names for each in contexts)):
            return lambda case: [self.ask(case, context) for context in contexts]
        rows = [[context[name] for name in names] for context in contexts]
        if len(rows) == 1:
            return lambda case: [function(case, *rows[0])]
        # Spelt out, a call stays within the interpreter, and costs half of one with a star or through `map`.
        match len(names):
            case 1:
                return lambda case: [function(case, one) for (one,) in rows]
            case 2:
                return lambda case: [function(case, one, two) for one, two in rows]
            case 3:
                return lambda case: [function(case, one, two, three) for one, two, three in rows]
        return lambda case: [function(case, *row) for row in rows]

    def applies_to(self, kernel_names: Iterable[str]) -> bool:
        return any(fnmatchcase(name, glob) for name in kernel_names for glob in self.kernels)


class Conditional(Rule):
    """Applies its rules where the condition's truth is `wanted`."""

    def __init__(
        self, condition: Callable[..., Any], rules: RuleLike, wanted: bool, name: str | None
    ) -> None:
        if not callable(condition):
            raise HarnessError(f"a condition must be a function of the case; got {condition!r}")
        super().__init__(condition)
        self.wanted = wanted
        self.rules = flatten(rules)
        self.sees_device |= any(inner.sees_device for inner in self.rules)
        if not self.rules:
            raise HarnessError("when() and unless() need at least one rule after the condition")
        self.__name__ = name or f"{'when' if wanted else 'unless'}_{self.name.strip('<>_')}"
        self.__doc__ = "; ".join((inner.__doc__ or inner.name).splitlines()[0] for inner in self.rules)


class Constant(Rule):
    """A bare verdict in a list of rules. Inside `when` or `unless`, it speaks under that rule's name."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(lambda case: verdict, name=type(verdict).__name__.lower())
        self.__doc__ = verdict.reason


def when(condition: Callable[..., Any], *rules: RuleLike, name: str | None = None) -> Rule:
    """Applies the rules where the condition holds. The condition takes parameters as a rule does."""
    return Conditional(condition, rules, True, name)


def unless(condition: Callable[..., Any], *rules: RuleLike, name: str | None = None) -> Rule:
    """Applies the rules where the condition does not hold."""
    return Conditional(condition, rules, False, name)


@overload
def rule(function: Callable[..., Any], /) -> Rule: ...
@overload
def rule(
    *, kernels: str | Iterable[str] = (), kinds: str | Iterable[str] = (), name: str | None = None
) -> Callable[[Any], Rule]: ...
def rule(
    function: Callable[..., Any] | None = None,
    /,
    *,
    kernels: str | Iterable[str] = (),
    kinds: str | Iterable[str] = (),
    name: str | None = None,
) -> Rule | Callable[[Any], Rule]:
    """In `rules/`, `@rule(kernels="GLOB")` applies a rule to every run of a matching kernel.

    `@rule(kinds="binary")` keeps a rule from the other kinds of kernel, wherever it is listed.
    """
    bound = (kinds,) if isinstance(kinds, str) else tuple(kinds)
    if unknown := [kind for kind in bound if kind not in _KINDS]:
        raise HarnessError(f"{unknown[0]!r} is no kind of kernel; {suggest(unknown[0], _KINDS)}")

    def mark(target: Any) -> Rule:
        if not callable(target):
            raise HarnessError(f"@rule takes its glob by keyword: @rule(kernels={target!r})")
        marked = target if isinstance(target, Rule) else Rule(target)
        marked.__name__ = name or marked.name
        marked.kernels = (kernels,) if isinstance(kernels, str) else tuple(kernels)
        marked.kinds = bound
        return marked

    return mark if function is None else mark(function)


def flatten(rules: RuleLike) -> list[Rule]:
    """Nested lists of rules, as one list of `Rule`s in the same order."""
    if isinstance(rules, Rule):
        return [rules]
    if isinstance(rules, list | tuple):
        return [leaf for item in rules for leaf in flatten(item)]
    if isinstance(rules, Verdict):
        return [Constant(rules)]
    if inspect.isfunction(rules):
        return [_wrap(rules)]
    if callable(rules):
        return [Rule(rules)]
    if rules is None:
        return []
    raise HarnessError(f"{rules!r} is not a rule; give a function of the case, or a list of them")


def _is_plain(function: Callable[..., Any]) -> bool:
    """A wrapper's signature may be that of the function inside it, and say nothing of its own parameters."""
    function = function.__func__ if inspect.ismethod(function) else function
    return inspect.isfunction(function) and not vars(function)


@lru_cache(maxsize=1024)
def _wrap(function: Callable[..., Any]) -> Rule:
    return Rule(function)
