"""Times a case that has just been verified, in rounds. Each round is a launch with the checks off."""

from __future__ import annotations

import statistics
import time
from dataclasses import replace

from fmha_harness.cases.args import Case
from fmha_harness.launch.dialect import Reading
from fmha_harness.launch.kernel import Kernel
from fmha_harness.speed.work import visible_flops
from fmha_harness.speed.yardstick import yardstick_us

LEAST_ROUNDS, MOST_ROUNDS = 9, 60
_SECONDS = 2.0
"""No round beyond the least number starts after this."""
_ROUND_US = {"cpu": 1e3, "gpu": 2e4}
"""The kernel's time in one round. On a CPU, a short round has a chance to run undisturbed."""
_MOST_RUNS = 1000


def timed(kernel: Kernel, case: Case, verified: Reading) -> Reading:
    """The reading with its timing, or the failure of a round."""
    if kernel.kind == "binary" and not verified.metrics.keys() & {"time_us", "total_time_us"}:
        return verified
    on_cpu = not kernel.hardware(case).is_gpu and (verified.device or "CPU").upper().startswith("CPU")
    quick = case._replace(skip_checks=True, runs=case.runs or 1, warm_up_runs=max(case.warm_up_runs or 0, 2))
    times: list[float] = []
    yardsticks: list[float] = []
    work, started = visible_flops(case) if kernel.kind == "binary" else None, time.monotonic()
    for number in range(MOST_ROUNDS + 1):
        if number > LEAST_ROUNDS and time.monotonic() - started > _SECONDS:
            break
        reading = kernel.launch(quick)
        if reading.outcome.fails:
            return replace(reading, message=f"it was verified, but failed when timed: {reading.message}")
        runs, metrics = quick.runs or 1, reading.metrics
        if (micros := metrics.get("time_us") or metrics.get("total_time_us", 0) / runs) <= 0:
            return verified
        if number == 0:  # this one only sizes the others
            wanted = round(_ROUND_US["cpu" if on_cpu else "gpu"] / micros)
            quick = quick._replace(runs=case.runs or min(max(wanted, 1), _MOST_RUNS))
            if kernel.kind != "binary":  # the oracle's rate already counts only visible keys
                work = round(metrics.get("tflops", 0) * micros * 1e6)
            continue
        times.append(micros)
        if on_cpu:
            yardsticks.append(yardstick_us(min(times) * runs / 1e6))
    kept = {name: value for name, value in verified.metrics.items() if name not in _OF_ONE_LAUNCH}
    figures = _figures("time", times) | _figures("yardstick", yardsticks) | {"rounds": len(times)}
    rate = {"tflops": work / figures["time_us"] / 1e6} if work else {}
    return replace(verified, metrics=kept | figures | rate)


_OF_ONE_LAUNCH = ("total_time_us", "tflops", "gb_per_s")


def _figures(name: str, samples: list[float]) -> dict[str, float]:
    """Disturbances only add time, so the fast end of the samples is what repeats."""
    if not samples:
        return {}
    quartile, median, _ = statistics.quantiles(samples, method="inclusive")
    return {f"{name}_min_us": min(samples), f"{name}_us": quartile, f"{name}_median_us": median}
