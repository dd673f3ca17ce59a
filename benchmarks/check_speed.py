"""`check` against earlier commits, and on two workers against one. It needs git and two idle cores."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from _measure import HARNESS, ROOT, judge, seconds

EARLIER = {"6bb834c": 1.3, "2520d18": 1.25}
"""The last release, and the last commit whose smoke had no large indices, each with the most that the time
may have grown since."""
CHECK = (*HARNESS, "check", "torch-sdpa")
ROUNDS = 3


def unpacked(commit: str, scratch: Path) -> Path:
    """`python -m` imports the package in the current folder, and so do its workers."""
    (folder := scratch / commit).mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    where = [sys.executable, "-c", "import fmha_harness; print(fmha_harness.__file__)"]
    if not Path(subprocess.check_output(where, cwd=folder, text=True)).is_relative_to(folder.resolve()):
        sys.exit(f"the package of {commit} is not the one that Python imports; unset PYTHONSAFEPATH")
    return folder


def against_earlier(scratch: Path) -> bool:
    folders = [ROOT, *(unpacked(commit, scratch) for commit in EARLIER)]
    times = [[seconds(CHECK, folder) for folder in folders] for _ in range(ROUNDS)]
    ours, *theirs = map(min, zip(*times, strict=True))
    print(f"check torch-sdpa: {ours:.1f} s now")
    pairs = zip(EARLIER.items(), theirs, strict=True)
    verdicts = [judge(f"now / {commit}", ours / time, at_most=most) for (commit, most), time in pairs]
    return all(verdicts)


def two_workers() -> bool:
    os.environ["OMP_NUM_THREADS"] = "1"
    one, two = (seconds([*CHECK, "--tier=standard", f"-j{jobs}"]) for jobs in (1, 2))
    print(f"the standard tier, one thread for each worker: {one:.1f} s with -j 1, {two:.1f} s with -j 2")
    return judge("speed-up of -j 2", one / two, at_least=1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all([against_earlier(Path(scratch)), two_workers()]))
