"""Resuming and wrapping kernels that run in a worker process, and moving them between GPUs."""

import os
import shutil
from pathlib import Path

import pytest

import fmha_harness
from fmha_harness import FmhaArgs
from fmha_harness.devices.catalogue import detected_gpu
from fmha_harness.devices.nvml import Machine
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


def check(project, *args):
    """The outcome of one small case, and whether it was resumed."""
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep([{CASE}])")
    project.pytest("test_it.py", "--fmha-kernel=mine.py:attention", "--fmha-resume=report.jsonl", *args)
    [case] = project.cases()
    return case["outcome"], case["resumed"]


@pytest.mark.slow
def test_a_change_in_an_installed_package_that_is_imported_late_undoes_a_pass(project, monkeypatch):
    project.write("mine.py", KERNEL.replace("from parts", "from fast.parts"))
    project.write("site-packages/fast/__init__.py", "")
    project.write("site-packages/fast/parts.py", PARTS)
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site-packages"))
    assert [check(project), check(project)] == [("passed", False), ("passed", True)]
    project.write("site-packages/fast/parts.py", PARTS.replace("* scale", "* scale * 2"))
    assert check(project) == ("mismatch", False)


@pytest.mark.slow
def test_an_edit_where_pip_installed_a_module_undoes_a_pass(project, monkeypatch):
    project.write("mine.py", KERNEL.replace("from parts", "from fast"))
    module = project.write("site-packages/fast.py", PARTS)
    record = project.write("site-packages/fast-1.dist-info/RECORD", "fast.py,sha256=abc,1\n")
    for file in (module, record):
        os.utime(file, (1e9, 1e9))
    monkeypatch.setenv("PYTHONPATH", str(project.path / "site-packages"))
    assert [check(project), check(project)] == [("passed", False), ("passed", True)]
    module.write_text(PARTS.replace("* scale", "* scale * 2"))
    assert check(project) == ("mismatch", False)


@pytest.mark.slow
def test_a_variable_that_a_helper_reads_at_import_undoes_a_pass_also_within_a_run(project, monkeypatch):
    project.write("mine.py", KERNEL)
    switch = "import os\nGAIN = 1 + bool(os.environ.get('_'.join(['FAST', 'PATH'])))\n"
    project.write("parts.py", switch + PARTS.replace("* scale", "* scale * GAIN"))
    assert check(project) == ("passed", False)
    project.write(
        "test_switch.py",
        f"""
        import pytest
        from fmha_harness import *

        @pytest.mark.parametrize("switch", [None, "1"])
        def test_it(switch, monkeypatch):
            if switch:
                monkeypatch.setenv("FAST_PATH", switch)
            fmha_harness("mine.py:attention", {CASE})
        """,
    )
    project.pytest("test_switch.py", "--fmha-resume=report.jsonl")
    assert [(c["outcome"], c["resumed"]) for c in project.cases()] == [("passed", True), ("mismatch", False)]


@pytest.mark.slow
def test_a_launch_that_uses_a_file_which_could_not_be_foreseen_is_not_resumable(project):
    project.write("parts.py", PARTS)
    project.write("tuned.txt", "1")
    project.write("hidden.py", "")
    project.write(
        "mine.py",
        """
        import importlib, pathlib
        from parts import attend

        def attention(q, k, v, scale):
            if q.shape[2] == 2: pathlib.Path("tuned" + ".txt").read_text()
            if q.shape[2] == 3: importlib.import_module("hid" + "den")
            return attend(q, k, v, scale)
        """,
    )
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        test_it = Sweep([FmhaArgs(1, 1), FmhaArgs(2, 2)], exe_path="mine.py:attention")
        test_other = Sweep([FmhaArgs(3, 3)], exe_path="mine:attention")
        """,
    )
    project.pytest("test_it.py").assert_outcomes(passed=3)
    assert [bool(case["launch_key"]) for case in project.cases()] == [True, False, False]


@pytest.mark.slow
def test_a_change_in_the_harness_or_behind_a_script_undoes_a_binarys_pass(project):
    shutil.copytree(Path(fmha_harness.__file__).parent, project.path / "fmha_harness")  # found first
    project.executable("bin/fmha.exe", 'exec "$(dirname "$0")/real" "$@"')
    project.executable("bin/real", "echo 'Checks........: SUCCESS'")
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep([FmhaArgs()])")

    def is_resumed():
        project.pytest("test_it.py", "--fmha-resume=report.jsonl").assert_outcomes(passed=1)
        return project.cases()[0]["resumed"]

    assert [is_resumed(), is_resumed()] == [False, True]
    for changed in ("fmha_harness/cases/geometry.py", "bin/real"):
        with (project.path / changed).open("a") as file:
            file.write("\n")
        assert not is_resumed()


@pytest.mark.slow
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


@pytest.mark.slow
def test_under_a_wrapper_a_kernels_words_are_no_verdict(project):
    project.write(
        "mine.py",
        """
        import os
        from parts import attend

        def attention(q, k, v, scale):
            if q.shape[2] == 1:
                print("Checks........: SUCCESS", flush=True)
                os._exit(0)
            print("Checks........: FAILED\\n" * 9999)
            return attend(q, k, v, scale)
        """,
    )
    project.write("parts.py", PARTS)
    project.executable("tool", 'echo "$@"; "$@"; seq 99999')
    cases = "[FmhaArgs(s, s, probe='noise') for s in (1, 2)]"
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep({cases})")
    project.pytest("test_it.py", "--fmha-kernel=mine.py:attention", "--fmha-wrap=./tool")
    assert [case["outcome"] for case in project.cases()] == ["crash", "passed"]
    assert project.cases()[1]["metrics"]["tested"] > 0


@pytest.mark.slow
def test_a_worker_follows_its_kernel_to_another_gpu(project):
    project.write("mine.py", KERNEL)
    project.write("parts.py", PARTS)
    gpus = tuple(detected_gpu("A100", 80, 40 << 30, f"GPU-{name}") for name in "ab")
    with Runner(Settings(root=project.path), Machine(gpus)) as runner:
        kernel = runner.kernel("mine.py:attention")
        (project.path / "log").unlink()  # of the call that showed its layout
        kernel.move_to(gpus[1])
        assert runner.run(FmhaArgs(seq_len=16, precision="bf16"), (), kernel).outcome == "passed"
    assert set((project.path / "log").read_text().splitlines()) == {"GPU-b None"}
