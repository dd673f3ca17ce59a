"""Times a case that has just been verified, in rounds. Each round is a launch with the checks off."""

from __future__ import annotations

import statistics
import time
from dataclasses import replace

from fmha_harness.cases.args import Case, FmhcaArgs
from fmha_harness.cases.geometry import masking, sequence_groups
from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.kernel import Kernel

_LEAST_ROUNDS = 9
_LIMITS = {"steady": (40, 1.0), "unsteady": (300, 8.0), "unsettled": (1500, 16.0)}
"""Rounds and seconds. A busy machine can be slow for seconds on end, so it is watched for longer."""
_STEADY = 1.1
"""Three rounds in four are within this factor of the fastest."""
_SETTLED = 1.03
"""`time_us` is within this factor of the fastest round."""
_ROUND_US = {"cpu": 1e3, "gpu": 2e4}
"""The kernel's time in one round. On a CPU, a short round has a chance to run undisturbed."""
_MOST_RUNS = 1000
_WARM_UP_RUNS, _WARM_UP_US = 25, 2e4
"""Whichever is less. The first ten or so calls in a new process can take twice as long."""
_OF_ONE_LAUNCH = ("total_time_us", "tflops", "gb_per_s")


def timed(kernel: Kernel, case: Case, verified: Reading) -> Reading:
    """The reading with its timing, or the failure of a round."""
    from fmha_harness.running.timing.yardstick import matmul_us, yardstick_us  # it imports numpy

    if kernel.kind == "binary" and not verified.metrics.keys() & {"time_us", "total_time_us"}:
        return verified
    on_cpu = not kernel.hardware(case).is_gpu and (verified.device or "CPU").upper().startswith("CPU")
    times: list[float] = []
    yardsticks: list[float] = []
    matmuls: list[float] = []
    runs, started = case.runs or 1, time.monotonic()
    while not _enough(times, time.monotonic() - started):
        affordable = min(round(_WARM_UP_US / min(times)), _WARM_UP_RUNS) if times else 0
        warm_up = max(case.warm_up_runs or 0, affordable, 2)
        reading = kernel.launch(case._replace(skip_checks=True, runs=runs, warm_up_runs=warm_up))
        if reading.outcome.fails:
            return replace(reading, message=f"it was verified, but failed when timed: {reading.message}")
        times.append(reading.metrics.get("time_us") or reading.metrics.get("total_time_us", 0) / runs)
        if times[-1] <= 0:
            return verified
        if on_cpu:
            yardsticks.append(yardstick_us(min(times) * runs / 1e6))
            matmuls.append(matmul_us())
        wanted = round(_ROUND_US["cpu" if on_cpu else "gpu"] / min(times))
        runs = case.runs or min(max(wanted, 1), _MOST_RUNS)
    # The oracle's rate counts only visible keys already.
    work = visible_flops(case) if kernel.kind == "binary" else reading.metrics["tflops"] * times[-1] * 1e6
    kept = {name: value for name, value in verified.metrics.items() if name not in _OF_ONE_LAUNCH}
    figures = _figures("time", times) | _figures("yardstick", yardsticks) | {"rounds": len(times)}
    if on_cpu:  # a round of twice the least time was interrupted
        pairs, interrupted = zip(times, matmuls, strict=True), 2 * figures["time_min_us"]
        figures["time_in_matmuls"] = statistics.median(t / unit for t, unit in pairs if t < interrupted)
    rate = {"tflops": work / figures["time_us"] / 1e6} if work else {}
    return replace(verified, metrics=kept | figures | rate)


def _enough(times: list[float], elapsed: float) -> bool:
    if len(times) < _LEAST_ROUNDS:
        return False
    steady = statistics.quantiles(times)[2] <= _STEADY * min(times)
    settled = _figures("time", times)["time_us"] <= _SETTLED * min(times)
    rounds, seconds = _LIMITS["steady" if steady else "unsteady" if settled else "unsettled"]
    return len(times) >= rounds or elapsed >= seconds


def _figures(name: str, samples: list[float]) -> dict[str, float]:
    """Disturbances only add time, so the fast end of the samples is what repeats."""
    if not samples:
        return {}
    ordered = sorted(samples)
    return {
        f"{name}_min_us": ordered[0],
        f"{name}_us": ordered[min(len(ordered) // 4, 4)],
        f"{name}_median_us": statistics.median(ordered),
    }


def visible_flops(case: Case) -> int | None:
    """None where the binary draws lengths of its own, which we can't know."""
    import numpy as np  # which would cost every start a tenth of a second

    if isinstance(case, FmhcaArgs):
        drawn = case.min_seq_len < case.seq_len_q
    else:
        drawn = case.min_seq_len < case.seq_len and not (case.fix_s or case.kv_lens)
    case = case.as_fmha()
    mask = masking(case)
    if drawn or mask.pattern not in (None, "causal"):
        return None
    left, right = mask.window or (None, None)
    pairs = 0
    for sequences, queries, keys in sequence_groups(case):
        position = np.arange(keys - queries, keys)
        firsts, lasts = [np.zeros_like(position)], [np.full_like(position, keys - 1)]
        if mask.causal or mask.pattern:
            lasts.append(position)
        if left is not None:
            firsts.append(position - left)
        if right is not None:
            lasts.append(position + right)
        if mask.chunk_size:
            firsts.append(position // mask.chunk_size * mask.chunk_size)
            lasts.append(firsts[-1] + mask.chunk_size - 1)
        pairs += sequences * int((np.min(lasts, 0) - np.max(firsts, 0) + 1).clip(0).sum())
    return 2 * pairs * case.num_head * (case.head_dim + (case.head_dim_v or case.head_dim))
