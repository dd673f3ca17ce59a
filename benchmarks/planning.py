"""The time and memory that `fmha-harness plan` needs.

A plan keeps only the ids of a sweep's cases, whereas a list of cases holds about 600 bytes for each. GPUs on
which the rules agree share one decision. A fifth of a whole plan's time goes to importing torch for the
`emulated` kernel's claims, which a second core does meanwhile. Half of the rest is spent inside the rules.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _measure import HARNESS, empty_tests, judge, seconds

from fmha_harness.project import write_project

ROUNDS = 2
BIG_SWEEP = """
import os
from itertools import product
from fmha_harness import FmhaArgs, Sweep
from rules import *

def cases():
    axes = range(1, int(os.environ["CASES"]) // 100 + 1), range(32, 352, 32), range(1, 6), (False, True)
    for s, d, b, tma in product(*axes):  # sm80 has no TMA, so half of them run
        yield FmhaArgs(seq_len=s, head_dim=d, batch=b, use_tma=tma)

RULES = [error_relaxation_rule, corner_case_rule, compute_cap_specific_rule, flash_attn_limitation_rule]
test_big = Sweep(cases, rules=RULES)
"""


def every_architecture(folder: Path) -> bool:
    yardstick, ours = empty_tests(folder), [*HARNESS, "plan", "--gpu", "all", "--gates", "all"]
    times = [(seconds(yardstick), seconds(ours)) for _ in range(ROUNDS)]
    empty, plan = map(min, zip(*times, strict=True))
    print(f"9,592 empty tests: {empty:.2f} s; the plan of every sweep on every architecture: {plan:.2f} s")
    return judge("plan / empty tests", plan / empty, at_most=0.5)


def plan_of(folder: Path, count: int) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    command = [*HARNESS, "plan", "test_big.py", "--gpu", "sm80", "--format", "json"]
    started = time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, env={**os.environ, "CASES": str(count)}, stdout=subprocess.PIPE
    ) as process:
        planned = json.load(process.stdout)["gpus"]["sm80"]["cases"]
        usage = os.wait4(process.pid, 0)[2]
    if planned != count:
        sys.exit(f"{planned} cases were planned, not {count}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def a_million_cases(folder: Path) -> bool:
    write_project(folder)
    (folder / "test_big.py").write_text(BIG_SWEEP)
    (start, _), (tenth, _), (whole, memory) = (plan_of(folder, count) for count in (100, 10**5, 10**6))
    print(f"start-up: {start:.2f} s; 100,000 cases: {tenth:.2f} s; 1,000,000 cases: {whole:.2f} s")
    growth = (whole - start) / (tenth - start) / 10
    return all(
        [
            judge("time for each case, at a million / at 100,000", growth, at_most=1.3),
            judge("peak MB for a million cases", memory, at_most=200),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all([every_architecture(Path(scratch, "empty")), a_million_cases(Path(scratch, "big"))]))
