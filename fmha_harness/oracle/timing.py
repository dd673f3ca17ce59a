"""Times a kernel on the noise probe's inputs."""

import time

import torch

from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.masks import key_range
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial


def time_runs(subject: Subject, problem: Problem) -> list[float]:
    """The microseconds of each of the case's `runs`, after its warm-up runs."""
    trial = Trial(subject, problem, draw_inputs(problem, all_probes()["noise"]))
    warm_up = problem.case.warm_up_runs or 0
    return [_time(trial, problem.device) for _ in range(warm_up + (problem.case.runs or 1))][warm_up:]


def _time(trial: Trial, device: torch.device) -> float:
    started = time.perf_counter()
    for call in trial.calls:
        trial.launch(call)
    return (time.perf_counter() - started) * 1e6


def visible_flops(problem: Problem) -> int:
    """Counts only the keys that a row may see. A mask given as data is not counted off."""
    pairs = 0
    for sequences, queries, keys in problem.groups:
        first, last = key_range(problem.masking, torch.arange(queries), queries, keys)
        pairs += sequences * int((last - first + 1).clamp(min=0).sum())
    return 2 * pairs * problem.heads * (problem.d + problem.dv)
