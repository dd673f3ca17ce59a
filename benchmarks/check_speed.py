"""`check` against the last release, and on two workers against one. It needs git and two idle cores."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from _measure import HARNESS, ROOT, judge, seconds

RELEASE = "6bb834c"
CHECK = (*HARNESS, "check", "torch-sdpa")
ROUNDS = 3


def against_the_release(folder: Path) -> bool:
    """`python -m` imports the package in the current folder, and so do its workers."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    where = [sys.executable, "-c", "import fmha_harness; print(fmha_harness.__file__)"]
    if not Path(subprocess.check_output(where, cwd=folder, text=True)).is_relative_to(folder.resolve()):
        sys.exit("the release's package is not the one that Python imports; unset PYTHONSAFEPATH")
    times = [(seconds(CHECK, folder), seconds(CHECK)) for _ in range(ROUNDS)]
    released, ours = map(min, zip(*times, strict=True))
    print(f"check torch-sdpa: {released:.1f} s at {RELEASE}, {ours:.1f} s now")
    return judge(f"now / {RELEASE}", ours / released, at_most=1.3)


def two_workers() -> bool:
    os.environ["OMP_NUM_THREADS"] = "1"
    one, two = (seconds([*CHECK, "--tier=standard", f"-j{jobs}"]) for jobs in (1, 2))
    print(f"the standard tier, one thread for each worker: {one:.1f} s with -j 1, {two:.1f} s with -j 2")
    return judge("speed-up of -j 2", one / two, at_least=1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all([against_the_release(Path(scratch)), two_workers()]))
