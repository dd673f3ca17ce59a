"""Resuming and wrapping kernels that run in a worker process, and moving them between GPUs."""

import os

import pytest

from fmha_harness import FmhaArgs
from fmha_harness.devices.catalogue import detected_gpu
from fmha_harness.devices.nvml import Machine
from fmha_harness.kernels.python_sources import python_sources
from fmha_harness.running.runner import Runner
from fmha_harness.running.settings import Settings

KERNEL = """
import os

def attention(q, k, v, scale):
    from parts import attend
    with open("log", "a") as log:
        print(os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("WRAPPED"), file=log)
    return attend(q, k, v, scale)
"""
PARTS = """
def attend(q, k, v, scale):
    return (((q.float() @ k.float().mT) * scale).softmax(-1) @ v.float()).to(q.dtype)
"""
CASE = "FmhaArgs(seq_len=16, min_seq_len=16, head_dim=16, precision='bf16')"


@pytest.mark.slow
def test_a_changed_source_file_invalidates_a_pass_even_if_it_is_imported_late(project):
    project.write("mine.py", KERNEL)
    project.write("parts.py", PARTS)
    project.write(
        "test_it.py", f"from fmha_harness import *\ntest_it = Sweep([{CASE}], exe_path='mine.py:attention')"
    )

    def run(*args):
        project.pytest("test_it.py", "--fmha-resume=report.jsonl", *args)
        return [(case["outcome"], case["resumed"]) for case in project.cases()]

    assert [run(), run()] == [[("passed", False)], [("passed", True)]]
    project.write("parts.py", PARTS.replace("* scale", "* scale * 2"))
    assert run() == [("mismatch", False)]


def test_a_wrapper_gets_the_process_in_which_the_kernel_runs(project):
    project.write("mine.py", KERNEL)
    project.write("parts.py", PARTS)
    project.write(
        "test_it.py", f"from fmha_harness import *\ntest_it = Sweep([{CASE}], exe_path='mine.py:attention')"
    )
    project.executable("tool", 'WRAPPED=yes "$@" && echo "==1== ERROR SUMMARY: 2 errors from 1 contexts" >&2')
    project.pytest("test_it.py", "--fmha-wrap=./tool")
    [case] = project.cases()
    assert (case["outcome"], "SUCCESS" in case["output"]) == ("sanitizer", True)
    assert set((project.path / "log").read_text().split()) == {"yes"}


def test_a_worker_follows_its_kernel_to_another_gpu(project):
    project.write("mine.py", KERNEL)
    project.write("parts.py", PARTS)
    gpus = tuple(detected_gpu("A100", 80, 40 << 30, f"GPU-{name}") for name in "ab")
    with Runner(Settings(root=project.path), Machine(gpus)) as runner:
        kernel = runner.kernel("mine.py:attention")
        kernel.move_to(gpus[1])
        assert runner.run(FmhaArgs(seq_len=16, precision="bf16"), (), kernel).outcome == "passed"
    assert set((project.path / "log").read_text().splitlines()) == {"GPU-b None"}


def test_sources_include_a_named_cuda_file_and_an_installed_kernels_package(project, monkeypatch):
    for name in ("csrc/kernel.cu", "unrelated.py", "site/fast/__init__.py", "site/fast/ops/core.so"):
        project.write(name, "")
    mine = project.write("mine.py", "def attention(q, k, v): return build('csrc/kernel.cu')")
    monkeypatch.syspath_prepend(project.path / "site")

    def own(*args):
        return {os.path.relpath(file) for file in python_sources(*args) if file.is_relative_to(project.path)}

    assert own("mine.py:attention", [mine], ()) == {"mine.py", "csrc/kernel.cu"}
    assert own("fast.ops:attention", [], ()) == {"site/fast/__init__.py", "site/fast/ops/core.so"}
    assert own("fast.ops:attention", [], ["fast"]) == set()
