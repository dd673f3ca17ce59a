"""What the warm worker saves, and how the oracle's time and memory grow."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from _measure import HARNESS, judge, seconds

from fmha_harness import FmhaArgs
from fmha_harness.devices.nvml import detect
from fmha_harness.running.runner import Runner
from fmha_harness.running.settings import Settings

LONG, DIM = 131072, 128
# With Q = 0 attention is the mean of V. That costs nothing, so the time and the memory are the oracle's.
MEAN_KERNEL = """
import torch

def attention(q, k, v):
    return v.mean(2, keepdim=True, dtype=torch.float32).to(v.dtype).expand_as(q).contiguous()
"""


def small_cases(count: int) -> list[FmhaArgs]:
    return [FmhaArgs(32, 32, 32, seed=seed) for seed in range(count)]


def warm(count: int, folder: Path) -> tuple[float, float, float]:
    """Seconds to start, seconds for the cases, and the worker's peak memory in MiB."""
    started = time.perf_counter()
    with Runner(Settings(root=folder, kernel="torch-sdpa"), detect()) as runner:
        kernel = runner.kernel()
        ready = time.perf_counter()
        outcomes = {runner.run(case, (), kernel).outcome for case in small_cases(count)}
        done = time.perf_counter()
        assert outcomes == {"passed"}, outcomes
        peak = worker_peak()
    return ready - started, done - ready, peak


def worker_peak() -> float:
    children = [child.pid for child in psutil.Process().children(recursive=True)]
    lines = (line for pid in children for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return max(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def long_case_peak(folder: Path) -> float:
    (folder / "mean.py").write_text(MEAN_KERNEL)
    flags = FmhaArgs(LONG, LONG, DIM, probe="flat", force_cpu=True).to_flags()
    process = subprocess.Popen([*HARNESS, "run", "mean.py:attention", *flags], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


def main(folder: Path) -> bool:
    cold = min(seconds([*HARNESS, "run", "torch-sdpa", *case.to_flags()]) for case in small_cases(3))
    (_, few, few_peak), (start, many, many_peak) = warm(60, folder), warm(600, folder)
    each = (start + many) / 600
    print(
        f"a small case: {cold:.2f} s in a process of its own, {each * 1000:.0f} ms warm (start-up included)"
    )
    tensors, peak = 4 * LONG * DIM * 2 / 2**20, long_case_peak(folder)
    print(f"s = {LONG}: {peak:.0f} MiB at the peak, torch included; the tensors are {tensors:.0f} MiB")
    return all(
        [
            judge("process each / warm", cold / each, at_least=30),
            judge("GiB beyond the tensors", (peak - tensors) / 1024, at_most=1),
            judge("time of 600 cases / 60", many / few, at_most=11.5),
            judge("memory of 600 cases / 60", many_peak / few_peak, at_most=1.05),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
