"""Chooses how to search a kernel, and leads the search from round to round."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, zip_longest
from typing import Protocol

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import PARAMETERS
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import HarnessError
from fmha_harness.filters.rule import Rule
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.results.result import Result
from fmha_harness.running.runner import Runner
from fmha_harness.search.axes import Setting
from fmha_harness.search.binaries import TableSearch
from fmha_harness.search.build import SMOKE, STANDARD, TIERS, Builder, Stage
from fmha_harness.search.cost import whole_cost
from fmha_harness.search.coverage import Coverage
from fmha_harness.search.gaps import Gaps, unseen_on
from fmha_harness.search.grids import Grids
from fmha_harness.search.layers import Layers
from fmha_harness.search.paths import Paths
from fmha_harness.search.steering import Steering
from fmha_harness.search.triton import Configurations, KernelLines

_BINARY_CLAIMS = Claims(
    features=tuple(PARAMETERS),
    layouts=("bhsd", "thd", "paged"),
    precisions=("fp16_fp32", "bf16", "fp32", "fp16"),
)
"""A binary claims nothing. Every value is offered to it, and its rules decide."""
_BINARY_SHARE, _MODEL_SHARE = 0.2, 0.2
"""A binary's case is a process, and a model has few sizes to vary."""
_PATH_SHARE = 0.08
_FURTHER = (
    replace(SMOKE, specials=(), marks=(), thorough=2),
    replace(STANDARD, cases=300, specials=(), marks=(), thorough=1, pairs=2, aim=SMOKE.aim),
)
"""What `--time` goes on with, in turn."""
_TIMED_ROUND = 24
_STEERED_SHARE = 0.12
"""The most cases that are aimed at what the simulator has not seen, as a share of the tier."""


class Search(Protocol):
    rules: Sequence[Rule]
    """Listed for each case."""

    def rounds(self) -> Iterator[list[FmhaArgs]]:
        """The first round is the tier. Each later one depends on the results noted so far."""

    def note(self, case: FmhaArgs, result: Result) -> None: ...

    def closing_lines(self) -> list[str]:
        """What was verified, and what was not."""

    def summary(self) -> dict[str, list[str]]:
        """The same in a few words, under the labels `verified` and `not tested`."""

    def unverified_parts(self) -> list[str]:
        """The parts of the job, such as `the regime long decode`, that have no verified pass and need one."""

    def caveats(self) -> list[str]:
        """Clauses for the line of a green verdict, on what it does not cover."""


def start_search(
    runner: Runner,
    kernel: Kernel,
    *,
    tier: str,
    seed: int,
    fixed: Setting,
    seconds: float | None = None,
    layers: Sequence[Setting] = (),
) -> Search:
    """The tier runs whole. With `seconds`, the search then goes on until so many have passed in all.

    `layers` are the case fields of each kind of attention layer of a model.
    """
    deadline = None if seconds is None else time.monotonic() + seconds
    if kernel.nvidia and layers:
        raise HarnessError("--model needs flags that NVIDIA's binary lacks; use a Python kernel or a library")
    if kernel.nvidia:
        table = TableSearch(runner, kernel, tier=tier, seed=seed, fixed=fixed, endless=deadline is not None)
        return _Timed(table, deadline)

    def ask(case: FmhaArgs) -> str | None:
        stop = runner.decide(case, (), kernel).stop
        return stop.reason if stop else kernel.own_limit(case)

    claims, oracle = kernel.claims or _BINARY_CLAIMS, kernel.kind != "binary"
    kinds = Layers(layers, claims)
    share = (_MODEL_SHARE / len(layers) if layers else 1) * (1 if oracle else _BINARY_SHARE)
    gpu = runner.device(kernel, FmhaArgs(**fixed)).is_gpu and not kernel.simulated
    builders = [
        Builder(
            claims,
            ask,
            seed=seed,
            fixed=fixed,
            model=layer,
            share=share,
            oracle=oracle,
            gpu=gpu,
        )
        for layer in kinds.settings() or [{}]
    ]
    unseen = unseen_on(kernel.hardware(FmhaArgs(**fixed)), runner.settings.wrap)
    declared = kernel.claims is not None
    return _Fitted(builders, kinds, tier, claims, deadline, seed=seed, declared=declared, unseen=unseen)


class _Fitted:
    rules: Sequence[Rule] = ()

    def __init__(
        self,
        builders: list[Builder],
        layers: Layers,
        tier: str,
        claims: Claims,
        deadline: float | None,
        *,
        seed: int,
        declared: bool,
        unseen: str,
    ) -> None:
        self._builders, self._layers, self._deadline = builders, layers, deadline
        self._tier = list(dict.fromkeys(chain.from_iterable(map(self._build, TIERS[tier]))))
        self._seen: set[FmhaArgs] = set()
        self._coverage, self._paths = Coverage(claims), Paths(claims)
        self._configurations, self._lines = Configurations(), KernelLines()
        spaces = [builder.drawers[0].space for builder in builders]
        self._grids, self._tries_grids = Grids(), declared and not builders[0].has_model
        self._steering = Steering(self._lines, builders[0].drawers[-1].space, builders[0].sketches, seed)
        self._gaps = Gaps(claims, spaces, self._grids, declared=declared, tier=tier, unseen=unseen)

    def rounds(self) -> Iterator[list[FmhaArgs]]:
        yield self._tier
        yield from self._configurations.rounds()
        yield from self._steering.rounds(int(_STEERED_SHARE * len(self._tier)))
        yield from self._along_paths()
        if self._tries_grids:
            yield from self._grids.rounds(self._builders[0].drawers[0].space)
        if self._deadline is not None:
            yield from _until(self._deadline, self._further())
        yield from self._paths.retries()

    def note(self, case: FmhaArgs, result: Result) -> None:
        self._seen.add(case)
        for listener in (
            self._coverage,
            self._paths,
            self._gaps,
            self._layers,
            self._configurations,
            self._lines,
            self._steering,
            self._grids,
        ):
            listener.note(case, result)

    def closing_lines(self) -> list[str]:
        verified = self._coverage.lines()
        whole = self._seen.issuperset(self._tier)
        paths = self._paths.lines(with_count=not self._lines.were_seen)
        triton = [*self._configurations.lines(), *self._lines.lines()]
        return [*verified, *((*paths, *triton) if verified else ()), *self._gaps.lines(whole=whole)]

    def summary(self) -> dict[str, list[str]]:
        verified = self._coverage.summary()
        of_triton = [*self._configurations.gaps(), *self._lines.gaps()] if verified else []
        gaps = self._gaps.summary(whole=self._seen.issuperset(self._tier))
        return {"verified": verified, "not tested": [*gaps[:-1], *of_triton, gaps[-1]]}

    def unverified_parts(self) -> list[str]:
        return [
            *self._layers.unverified(),
            *self._gaps.unverified_regimes(),
            *self._paths.unverified(),
            *self._configurations.unverified(),
        ]

    def caveats(self) -> list[str]:
        return [*self._gaps.caveats(), *self._layers.caveats()]

    def _build(self, stage: Stage) -> list[FmhaArgs]:
        built = [builder.build(stage) for builder in self._builders]
        for kind, cases in enumerate(built):
            self._layers.assign(cases, kind)
        return [case for turn in zip_longest(*built) for case in turn if case]

    def _along_paths(self) -> Iterator[list[FmhaArgs]]:
        for builder in self._builders:
            budget = _PATH_SHARE * sum(map(whole_cost, builder.sketches.values()))
            yield from self._paths.rounds(builder.drawers[-1], builder.sketches, budget)

    def _further(self) -> Iterator[list[FmhaArgs]]:
        for stage in cycle(_FURTHER):
            cases = [case for case in self._build(stage) if case not in self._seen]
            if not any(builder.sketches.keys() - self._seen for builder in self._builders):
                return  # the kernel takes no case, or so few that all have run
            for at in range(0, len(cases), _TIMED_ROUND):
                yield from filter(None, (self._steering.further(_TIMED_ROUND) for _ in range(2)))
                yield cases[at : at + _TIMED_ROUND]
            yield from self._along_paths()


class _Timed:
    """Ends a search that has no end of its own."""

    def __init__(self, search: Search, deadline: float | None) -> None:
        self._rounds, self._deadline = search.rounds(), deadline
        self.rules, self.note, self.closing_lines = search.rules, search.note, search.closing_lines
        self.unverified_parts, self.caveats, self.summary = (
            search.unverified_parts,
            search.caveats,
            search.summary,
        )

    def rounds(self) -> Iterator[list[FmhaArgs]]:
        yield next(self._rounds)
        if self._deadline is not None:
            parts = (
                cases[at : at + _TIMED_ROUND]
                for cases in self._rounds
                for at in range(0, len(cases), _TIMED_ROUND)
            )
            yield from _until(self._deadline, parts)


def _until(deadline: float, rounds: Iterator[list[FmhaArgs]]) -> Iterator[list[FmhaArgs]]:
    while time.monotonic() < deadline and (cases := next(rounds, None)) is not None:
        yield cases
