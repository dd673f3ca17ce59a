"""Set-up for the tests of the harness itself. The sweeps need none of it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from _pytest.mark.expression import Expression

from fmha_harness.kernels.kernel import BUILD_GATES
from fmha_harness.plugin.planning import PLANNING
from fmha_harness.project import write_project

TESTS = Path(__file__).parent
OWN_FOLDERS = {
    TESTS / name
    for name in (
        "adapt",
        "adapters",
        "bundled",
        "fleet",
        "gpu",
        "harness",
        "oracle",
        "released",
        "search",
        "simulator",
        "stock",
        "triage",
    )
}
OWN_MARKERS = {
    "toolchain": "makes a build or an environment of its own; run with `make test-toolchain`",
    "slow": "takes five seconds or more, or runs a zoo; run with `make test-slow`",
}


def pytest_configure(config):
    config.pluginmanager.import_plugin("pytester")  # `pytest_plugins` is only for the root conftest
    for name, meaning in OWN_MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_ignore_collect(collection_path, config):
    """A run of sweeps, such as `-m debug`, need not import our own tests, and torch with them."""
    if collection_path in OWN_FOLDERS and config.pluginmanager.has_plugin(PLANNING):
        return True
    if collection_path in OWN_FOLDERS and config.option.markexpr:
        expression = Expression.compile(config.option.markexpr)
        marks = [None, *OWN_MARKERS]
        if not any(expression.evaluate(lambda name, mark=mark, **_: name == mark) for mark in marks):
            return True
    return None


class Project:
    """A fresh copy of the carried project, driven as a user drives it."""

    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path
        write_project(self.path)

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def executable(self, name, script):
        path = self.write(name, "#!/bin/sh\n" + textwrap.dedent(script))
        path.chmod(0o755)
        return path

    def use_bundled_kernel(self):
        (self.path / "bin").symlink_to(TESTS.parent / "bin")

    def time_briefly(self):
        """Beside other tests a kernel's times never settle, and each timing would go on to its limit."""
        with (self.path / "conftest.py").open("a") as conftest:
            print("from fmha_harness.running.timing.rounds import _LIMITS", file=conftest)
            print("_LIMITS.update(dict.fromkeys(_LIMITS, _LIMITS['steady']))", file=conftest)

    def pytest(self, *args, timeout=300):
        return self.pytester.runpytest_subprocess("--fmha-report=report.jsonl", *args, timeout=timeout)

    def cli(self, *args, timeout=600):
        command = [sys.executable, "-m", "fmha_harness", *map(str, args)]
        return subprocess.run(command, cwd=self.path, capture_output=True, text=True, timeout=timeout)

    def lines(self, name="report.jsonl"):
        return [json.loads(line) for line in (self.path / name).read_text().splitlines()]

    def cases(self, name="report.jsonl"):
        return [line for line in self.lines(name) if line["type"] == "case"]

    def outcomes(self):
        """By the name of the test, without its parameters."""
        return {case["test"].split("::")[-1].partition("[")[0]: case["outcome"] for case in self.cases()}


@pytest.fixture(autouse=True)
def _own_folders(tmp_path_factory, monkeypatch):
    """No test meets the wrappers that another has saved."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def project(pytester, monkeypatch):
    for name in (*BUILD_GATES, "PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the same results on a GPU box
    monkeypatch.setenv("COLUMNS", "200")
    return Project(pytester)


@pytest.fixture
def eventually():
    def wait(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        return condition()

    return wait


@pytest.fixture
def is_gone():
    def gone(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid).strip()], capture_output=True, text=True)
        return not state.stdout.strip() or state.stdout.strip().startswith("Z")

    return gone


@pytest.fixture(scope="session")
def fake_nvml_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    compiler = os.environ.get("CXX", "c++").split()
    source = TESTS / "fake_nvml.cpp"
    subprocess.run(
        [*compiler, "-std=c++17", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True
    )
    return folder


@pytest.fixture
def fake_gpus(project, fake_nvml_folder, monkeypatch):
    """Gives the project's subprocesses GPUs. The format of each is in fake_nvml.cpp."""

    def install(*gpus):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_nvml_folder))
        monkeypatch.setenv("FAKE_NVML_GPUS", ";".join(gpus))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install
