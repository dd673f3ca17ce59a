"""Launches a sample of the skipped cases, to find rules that skip what works."""

from __future__ import annotations

import hashlib
import threading
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from fmha_harness.cases.args import FmhaArgs, FmhcaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.filters.decision import Decision, Question
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.results import text
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.running.runner import Runner


class Skipped(NamedTuple):
    """Plain data, since it may come from an xdist worker."""

    rank: str
    """A digest of the rest. The lowest are probed, so the sample is the same in any order of arrival."""
    rule: str
    kernel: str
    device: str
    cross_attention: bool
    values: tuple[Any, ...]


def candidate(question: Question, decision: Decision) -> Skipped | None:
    """None where a launch would show nothing, or would stall a CPU."""
    case, stop = decision.case, decision.stop
    kernel: Kernel = question.context["kernel"]
    if not stop or stop.effect != "skip" or kernel.dry_run:
        return None
    hardware = kernel.hardware(case)
    too_slow = hardware.is_cpu and flops(case) > question.context["cpu_budget"] * 1e9
    if too_slow or any(rule.name == stop.rule for rule in kernel.declarations):
        return None
    facts = (stop.rule, kernel.name, str(hardware), isinstance(case, FmhcaArgs), tuple(case))
    return Skipped(hashlib.sha256(ascii(facts).encode()).hexdigest(), *facts)


class Prober:
    def __init__(self, runner: Runner, size: int) -> None:
        self._runner = runner
        self._size = size
        self._samples: defaultdict[str, list[Skipped]] = defaultdict(list)
        self._lock = threading.Lock()
        self._probed: Counter[str] = Counter()
        self._passes: list[tuple[str, Result]] = []

    def add(self, skipped: Skipped) -> None:
        with self._lock:
            sample = self._samples[skipped.rule]
            if skipped not in sample:
                insort(sample, skipped, key=lambda other: other.rank)
                del sample[self._size :]

    def probe(self) -> Iterator[tuple[str, Result]]:
        """The rules take turns, so that one which skips thousands does not crowd out the rest."""
        turns = zip_longest(*(self._samples[rule] for rule in sorted(self._samples)))
        gpus = {str(gpu): gpu for gpu in self._runner.host.machine.models().values()}
        for skipped in islice((one for turn in turns for one in turn if one), self._size):
            runner = self._runner.for_model(gpus[skipped.device]) if skipped.device in gpus else self._runner
            case = (FmhcaArgs if skipped.cross_attention else FmhaArgs)(*skipped.values)
            kernel = runner.kernel(skipped.kernel)
            result = runner.carry_out(Decision(case, kernel.hardware(case)), kernel)
            self._probed[skipped.rule] += 1
            if result.outcome is Outcome.PASSED:
                self._passes.append((skipped.rule, result))
            yield skipped.rule, result

    def summary(self) -> list[str]:
        if not self._probed:
            return ["no skipped case could be probed"]
        passed = Counter(rule for rule, _ in self._passes)
        rows = [(rule, count, passed[rule]) for rule, count in self._probed.items()]
        cwd = self._runner.settings.cwd
        return text.table(["skipped by", "probed", "passed"], rows) + [
            f"passes on {result.device}, though {rule} skips it: {text.command_line(result.argv, cwd)}"
            for rule, result in self._passes
        ]
