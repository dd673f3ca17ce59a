"""The manual's scripts that show a library's fault. Each ends in a comment that says what goes wrong."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


def each_reproducer(page):
    found = re.findall(r"### (.*?)\n.*?```python\n(.*?)```", (DOCS / page).read_text(), re.S)
    assert found
    return pytest.mark.parametrize("source", [pytest.param(source, id=title) for title, source in found])


def assert_shows_its_fault(source):
    assert "fmha_harness" not in source
    [(how, wrong)] = re.findall(r"# (prints|ends with) (.*), but should print", source)
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    if how == "prints":
        assert wrong in result.stdout, result.stdout + result.stderr
    else:
        assert result.returncode == -signal.Signals[wrong], result.stdout + result.stderr
