"""Times a kernel on the noise probe's inputs. Only the kernel's own function is on the clock."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from fmha_harness.calling import stop_poisoning, synchronize
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import row_tiles
from fmha_harness.oracle.subject import Subject, intercepted
from fmha_harness.oracle.trial import Trial


def time_runs(subject: Subject, problem: Problem) -> list[float]:
    """The microseconds of each of the case's `runs`, after its warm-up runs."""
    trial = Trial(subject, problem, draw_inputs(problem, all_probes()["noise"]))
    function, by_call = subject.function, []

    def repeated(*qkv: Any, **features: Any) -> None:
        stop_poisoning()
        for _ in range(problem.case.warm_up_runs or 0):
            function(*qkv, **features)
        by_call.append(clock(problem.device, lambda: function(*qkv, **features), problem.case.runs or 1))

    with intercepted(subject, repeated):
        for call in trial.calls:
            trial.launch(call)
    return [sum(parts) for parts in zip(*by_call, strict=True)]


def clock(device: torch.device, work: Callable[[], object], runs: int) -> list[float]:
    """Microseconds. On a GPU the runs are queued back to back, between events of the device."""
    if device.type in ("cuda", "xpu"):
        events = [torch.get_device_module(device.type).Event(enable_timing=True) for _ in range(runs + 1)]
        events[0].record()
        for event in events[1:]:
            work()
            event.record()
        synchronize(device)
        return [start.elapsed_time(end) * 1e3 for start, end in pairwise(events)]
    synchronize(device)
    moments = [time.perf_counter()]
    for _ in range(runs):
        work()
        synchronize(device)
        moments.append(time.perf_counter())
    return [(end - start) * 1e6 for start, end in pairwise(moments)]


def visible_flops(problem: Problem) -> int:
    """Of the two matmuls, counting only the keys that a row sees."""
    pairs = 0
    for batch in draw_inputs(problem, all_probes()["noise"]).batches:
        every = len(batch.q) * problem.heads
        for tile in row_tiles(problem, batch):
            if any(feature.overrides("visible") for feature in tile.features):
                visible = tile.visible()
                pairs += int(visible.count_nonzero()) * every // math.prod(visible.shape[:-2])
            else:
                first, last = tile.span()
                pairs += every * int((last - first + 1).clamp(min=0).sum())
    return 2 * pairs * (problem.d + problem.dv)
