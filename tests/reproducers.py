"""The manual's scripts that show a library's fault. Each ends in a comment that says what goes wrong."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

FAULTS = Path(__file__).parents[1] / "docs/examples/faults"


def each_reproducer(*, gpu):
    sources = {file.stem: file.read_text() for file in sorted(FAULTS.glob("*.py"))}
    found = [pytest.param(source, id=name) for name, source in sources.items() if ('"cuda"' in source) == gpu]
    assert found
    return pytest.mark.parametrize("source", found)


def assert_shows_its_fault(source):
    assert "fmha_harness" not in source
    [(how, wrong)] = re.findall(r"# (prints|ends with) (.*), but should print", source)
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    if how == "prints":
        assert wrong in result.stdout, result.stdout + result.stderr
    else:
        assert result.returncode == -signal.Signals[wrong], result.stdout + result.stderr
