"""Checks `compare` on real timings: repeated runs of one kernel, and the same kernel made 20% slower.

Run it while the machine is busy, too. The kernels are the bundled binary and torch's attention on the CPU.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import permutations, product
from pathlib import Path

from _measure import HARNESS, PYTEST, ROOT, judge

from fmha_harness.project import write_project
from fmha_harness.reporting.speed.comparison import RunComparison
from fmha_harness.reporting.speed.verdict import DEFAULT_TOLERANCE, Speed
from fmha_harness.reporting.triage.run import read_run

REPEATS = 3
SWEEP = """
from fmha_harness import FmhaArgs, Sweep
test_timed = Sweep([FmhaArgs(s, s, 64, 1, 2, "fp32") for s in (96, 256)], marks="bench")
"""
KERNELS = """
import time
import torch
from fmha_harness import kernel

@kernel(precisions="fp32", devices="cpu")
def plain(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)

@kernel(precisions="fp32", devices="cpu")
def slowed(q, k, v):
    started = time.perf_counter()
    out = plain(q, k, v)
    end = started + 1.2 * (time.perf_counter() - started)
    while time.perf_counter() < end:
        pass
    return out
"""


def bench(folder, kernel, name):
    command = [*PYTEST, "test_timed.py", f"--fmha-kernel={kernel}", f"--fmha-report={name}.jsonl"]
    threads = {"OMP_NUM_THREADS": "1", "FMHA_THREADS": "1"}
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, env=os.environ | threads)
    return folder / f"{name}.jsonl"


def verdicts(pairs):
    found = (RunComparison(*(read_run(path).results for path in pair), DEFAULT_TOLERANCE) for pair in pairs)
    return sum((comparison.speeds for comparison in found), Counter())


def main(folder):
    write_project(folder)
    (folder / "test_timed.py").write_text(SWEEP)
    (folder / "kernels.py").write_text(KERNELS)
    kernels = {"binary": ROOT / "bin/fmha.exe", "plain": "kernels.py:plain", "slowed": "kernels.py:slowed"}
    runs = {name: [] for name in kernels}
    for turn, name in product(range(REPEATS), kernels):
        runs[name].append(bench(folder, kernels[name], f"{name}{turn}"))
    repeated = verdicts(pair for reports in runs.values() for pair in permutations(reports, 2))
    planted = verdicts(product(runs["plain"], runs["slowed"]))
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs")
    for name, counts in (("repeated", repeated), ("20% slower", planted)):
        print(f"{name}: {', '.join(f'{counts[speed]} {speed.value}' for speed in Speed)}")
    codes = [
        subprocess.run([*HARNESS, "compare", *pair], stdout=subprocess.DEVNULL).returncode
        for pair in zip(runs["plain"], runs["slowed"], strict=True)
    ]
    unflagged = 1 - (repeated[Speed.SLOWER] + repeated[Speed.FASTER]) / repeated.total()
    return [
        judge("share of repeated timings that are not flagged", unflagged, at_least=1),
        judge("share of slowed runs for which compare exits 1", codes.count(1) / len(codes), at_least=1),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all(main(Path(scratch))))
