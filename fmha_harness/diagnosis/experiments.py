"""Further calls of a failing kernel: on other cases, and with a suspect taken out of its memory."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import Setting
from fmha_harness.attention.views import Cache
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.diagnosis.observation import Observation, observe
from fmha_harness.diagnosis.variations import Variation
from fmha_harness.errors import CaseError
from fmha_harness.oracle.call import Call
from fmha_harness.oracle.inputs import Inputs
from fmha_harness.oracle.probes import Probe
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial

_MOST_FLOPS, _ALL_FLOPS = 4e9, 1.2e10
"""For one of the other cases, and for all of them."""
_LEAST_ROWS = 32
"""With few rows the work is in drawing K and V, so a case counts as if it had so many."""


class Experiment(NamedTuple):
    variation: Variation
    observations: list[Observation]

    @property
    def fails(self) -> bool:
        return any(seen.fails for seen in self.observations)


class Experiments:
    """Each case is launched once, however many explanations are held to it."""

    def __init__(self, subject: Subject, case: FmhaArgs, probes: list[Probe], trial: type[Trial]) -> None:
        self._subject, self._case, self._probes, self._trial = subject, case, probes, trial
        self._seen: dict[FmhaArgs, list[Observation] | None] = {}
        self._flops_left = _ALL_FLOPS

    def over(self, variations: Iterable[Variation]) -> Iterator[Experiment]:
        done = {self._case}
        for variation in variations:
            for case in filter(None, map(self._changed, variation.offers)):
                if case in done:
                    break
                if observations := self._observe(case):
                    done.add(case)
                    yield Experiment(variation, observations)
                    break

    def passes(self, control: Setting, probes: list[Probe]) -> bool:
        case = self._changed(control)
        observations = self._launch(case, probes) if case and not self._subject.refusal(case) else None
        return observations is not None and not any(seen.fails for seen in observations)

    def _changed(self, setting: Setting) -> FmhaArgs | None:
        try:
            return self._case._replace(**setting)
        except CaseError:
            return None

    def _observe(self, case: FmhaArgs) -> list[Observation] | None:
        if case not in self._seen:
            needed = work(case) * len(self._probes)
            if needed > min(_MOST_FLOPS * len(self._probes), self._flops_left) or self._subject.refusal(case):
                return None
            self._flops_left -= needed
            self._seen[case] = self._launch(case, self._probes)
        return self._seen[case]

    def _launch(self, case: FmhaArgs, probes: list[Probe]) -> list[Observation] | None:
        problem = self._subject.problem(case)
        seen = [found for probe in probes if (found := observe(self._subject, problem, probe, self._trial))]
        return seen if len(seen) == len(probes) else None


def work(case: FmhaArgs) -> float:
    drawn = case.batch * (case.num_kv_heads or case.num_head) * case.seq_len * case.head_dim
    return max(flops(case._replace(runs=None, warm_up_runs=None)), 4 * _LEAST_ROWS * drawn)


class Unpoisoned(Trial):
    """Zeros, in place of NaN, lie around K and V and in the unused slots of a cache."""

    def launch(self, call: Call) -> object:
        q, k, v = call.qkv
        return self._subject.call(self.problem, (q, _cleared(k), _cleared(v)), call.features)


def _cleared(tensor: Tensor) -> Tensor:
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return whole.nan_to_num(0).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class PagesInOrder(Trial):
    """The pool is not shuffled."""

    def __init__(self, subject: Subject, problem: Problem, inputs: Inputs) -> None:
        features = tuple(
            _unshuffled(feature) if feature.overrides("cache") else feature for feature in problem.features
        )
        super().__init__(subject, replace(problem, features=features), inputs)


class PlainPages(Trial):
    """Within a page, the cache's format has no order of its own."""

    def __init__(self, subject: Subject, problem: Problem, inputs: Inputs) -> None:
        plain = problem.cache_format and replace(problem.cache_format, page_order=None)
        super().__init__(subject, replace(problem, cache_format=plain), inputs)


def _unshuffled(feature: Feature) -> Feature:
    return feature.but(cache=partial(_cache_in_order, feature))


class _InOrder(random.Random):
    def sample(self, population: Any, k: int, **_: Any) -> list[Any]:
        return list(population[:k])


def _cache_in_order(feature: Feature, call: Call) -> Cache | None:
    usual, call.random = call.random, _InOrder(0)
    cache = feature.cache(call)
    call.random = usual
    return cache
