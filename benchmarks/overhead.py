"""What the harness costs on top of pytest, and on top of launching a process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _measure import PYTEST, ROOT, empty_tests, judge, seconds

from fmha_harness import grid
from fmha_harness.kernels.kernel import BUILD_GATES
from fmha_harness.project import write_project

ROUNDS = 3
AXES = {"seq_len": list(range(1, 41)), "head_dim": list(range(1, 26))}


def dry_run(folder: Path) -> bool:
    os.environ.update(dict.fromkeys(BUILD_GATES, "1"))
    yardstick, ours = empty_tests(folder), [*PYTEST, "-m", "fmha", "--dry-run", "--mock-gpu", "sm80"]
    times = [(seconds(yardstick), seconds(ours)) for _ in range(ROUNDS)]
    empty, dry = map(min, zip(*times, strict=True))
    print(f"9,592 empty tests: {empty:.2f} s; the dry run of 9,592 cases: {dry:.2f} s")
    return judge("dry run / empty tests", dry / empty, at_most=1.5)


def launches(folder: Path) -> bool:
    """pytest's start-up and the writing of the report are charged to the harness."""
    write_project(folder)
    (folder / "test_it.py").write_text(f"from fmha_harness import *\ntest_it = Sweep(grid(**{AXES}))\n")
    binary, cases = ROOT / "bin/fmha.exe", grid(**AXES)

    def bare() -> float:
        commands = [[binary, *case.to_flags(), "-v", "1"] for case in cases]
        started = time.perf_counter()
        for command in commands:
            subprocess.run(command, capture_output=True, check=True)
        return time.perf_counter() - started

    ours = [*PYTEST, "test_it.py", f"--fmha-kernel={binary}", "--fmha-report=report.jsonl"]
    times = [(bare(), seconds(ours, folder)) for _ in range(ROUNDS)]
    loop, harness = map(min, zip(*times, strict=True))
    print(f"{len(cases)} launches: {loop:.2f} s in a bare loop, {harness:.2f} s under pytest")
    return judge("ms added to each launch", (harness - loop) * 1000 / len(cases), at_most=3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all([dry_run(Path(scratch, "empty")), launches(Path(scratch, "project"))]))
