"""Chooses how to search a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.claims import Claims
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.results.result import Result
from fmha_harness.running.runner import Runner
from fmha_harness.search.binaries import TableSearch
from fmha_harness.search.build import build_tier
from fmha_harness.search.coverage import Coverage

_BINARY_CLAIMS = Claims(precisions=("fp16_fp32", "bf16", "fp32", "fp16"))
"""A binary claims nothing. Every value is offered to it, and its rules decide."""


class Search(Protocol):
    def rounds(self) -> Iterator[list[FmhaArgs]]:
        """The first round is the tier. Each later one depends on the results noted so far."""

    def note(self, case: FmhaArgs, result: Result) -> None: ...

    def closing_lines(self) -> list[str]:
        """What was verified, and what was not."""


class _Tier:
    def __init__(self, cases: list[FmhaArgs]) -> None:
        self._cases, coverage = cases, Coverage()
        self.note, self.closing_lines = coverage.note, coverage.lines

    def rounds(self) -> Iterator[list[FmhaArgs]]:
        yield self._cases


def start_search(runner: Runner, kernel: Kernel, *, tier: str, seed: int, fixed: dict[str, Any]) -> Search:
    if kernel.nvidia:
        return TableSearch(runner, kernel, tier=tier, seed=seed, fixed=fixed)

    def admits(case: FmhaArgs) -> bool:
        return runner.decide(case, (), kernel).stop is None

    return _Tier(build_tier(tier, kernel.claims or _BINARY_CLAIMS, admits, seed=seed, fixed=fixed))
