"""What the benchmarks share: timing a command, and judging a figure against its target."""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
HARNESS = (sys.executable, "-m", "fmha_harness")


def seconds(command: Sequence[object], cwd: Path = ROOT) -> float:
    """The wall time of a command that must succeed."""
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def empty_tests(folder: Path, count: int = 9592) -> list[object]:
    """The command for the yardstick: pytest on that many empty parametrised tests."""
    folder.mkdir(exist_ok=True)
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_empty.py").write_text(
        f"import pytest\n@pytest.mark.parametrize('n', range({count}))\ndef test_empty(n): pass\n"
    )
    return [*PYTEST, folder]


def judge(name: str, value: float, *, at_most: float | None = None, at_least: float | None = None) -> bool:
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    bounds = [f"{word} {bound:g}" for word, bound in (("at least", at_least), ("at most", at_most)) if bound]
    print(f"{name}: {value:.2f} ({', '.join(bounds)}: {'met' if met else 'MISSED'})", flush=True)
    return met
