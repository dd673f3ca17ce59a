import os
import platform
import shutil
from pathlib import Path

import pytest

# With CI=true these must be present, because .ci/run installs them.
INSTALLED_BY_CI = {"aarch64-linux-gnu-g++", "qemu-aarch64", "qemu-x86_64"}
CPU_FLAGS = {"portable": set(), "avx2": {"avx2", "fma"}, "avx512": {"avx512f"}}


@pytest.fixture(scope="session")
def need():
    def find(tool):
        if path := shutil.which(tool):
            return path
        if os.environ.get("CI") == "true" and tool in INSTALLED_BY_CI:
            pytest.fail(f"{tool} is missing, though .ci/run installs it")
        pytest.skip(f"{tool} is not installed")

    return find


@pytest.fixture(scope="session")
def instruction_sets():
    """Those that this CPU has, best last, by the word of the operating system."""
    if platform.machine() != "x86_64":
        return ["portable"]
    if not Path("/proc/cpuinfo").exists():
        pytest.skip("there is no /proc/cpuinfo to say which instruction sets the CPU has")
    present = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, flags in CPU_FLAGS.items() if flags <= present]


@pytest.fixture(params=CPU_FLAGS)
def isa(request, instruction_sets, monkeypatch):
    if request.param not in instruction_sets:
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("FMHA_ISA", request.param)
    return request.param
