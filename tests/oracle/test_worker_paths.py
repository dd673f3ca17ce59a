"""What a worker sees beside a kernel's results: the path of each case, and calls that affect later ones."""

import subprocess
from pathlib import Path

import pytest

GOOD = """
def good(q, k, v, scale):
    return ((q.double() @ k.double().mT * scale).softmax(-1) @ v.double()).to(q.dtype)
"""
DISPATCHER = """
import torch
from good import good
from triton.runtime.jit import run

sdpa = torch.nn.functional.scaled_dot_product_attention

def attention(q, k, v, scale):
    import late
    s = q.shape[2]
    for _ in range(s):
        tile = 64 if s < 10 else 128
    run(s % 16 == 0)
    return sdpa(q, k, v, scale=scale) if s > 20 else good(q, k, v, scale)
"""
TRITON = """
from types import SimpleNamespace

def run(is_divisible):
    return SimpleNamespace(name="forward", hash=str(is_divisible))
"""


def sweep(project, kernel, cases, *options):
    project.write("good.py", GOOD)
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep({cases})")
    project.pytest("test_it.py", f"--fmha-kernel={kernel}", *options)
    return project.cases()


def test_cases_share_a_path_unless_a_branch_a_specialization_or_an_operator_parts_them(project):
    project.write("mine.py", DISPATCHER)
    project.write("late.py", "LOADED = [number for number in range(3)]")
    project.write("triton/__init__.py", "__version__ = '3.4'")
    project.write("triton/runtime/jit.py", TRITON)
    plain = "[FmhaArgs(s, s, probe='noise', seed=s) for s in (2, 9, 10, 15, 16, 21, 23)]"
    cases = sweep(project, "mine.py:attention", f"{plain} + [FmhaArgs(23, 23, head_dim_v=32, probe='noise')]")
    assert {case["outcome"] for case in cases} == {"passed"}
    paths = [case["path"] for case in cases]
    assert [paths.index(path) for path in paths] == [0, 0, 2, 2, 4, 5, 5, 7]
    assert "imports Triton 3.4, but the simulated GPU needs 3.7 or newer" in str(cases[0]["warnings"])
    borrows = ["torch's own attention" in str(case["warnings"]) for case in cases]
    assert borrows.index(True) == 5


def test_a_tracer_and_a_profiler_that_are_in_use_are_left_alone(project):
    project.write(
        "mine.py",
        """
        import sys, torch
        from good import good

        debugger = lambda *_: None
        sys.settrace(debugger)
        profile = torch.autograd.profiler.profile().__enter__()

        def attention(q, k, v, scale):
            assert sys.gettrace() is debugger and torch.autograd._profiler_enabled()
            return good(q, k, v, scale)
        """,
    )
    cases = sweep(project, "mine.py:attention", "[FmhaArgs(s, s, probe='noise') for s in (2, 3)]")
    assert [(case["outcome"], case["path"]) for case in cases] == [("passed", None)] * 2


@pytest.mark.slow
def test_a_failure_that_needs_earlier_calls_has_just_those_in_its_reproducer(project):
    project.write(
        "mine.py",
        """
        from good import good

        seen = set()

        def attention(q, k, v, scale):
            seen.add(s := q.shape[2])
            is_stale = s == 14 and {3, 9} <= seen
            return good(q, k, v, scale * (1 + is_stale + (s == 15)))
        """,
    )
    *_, stale, wrong = sweep(
        project, "mine.py:attention", "[FmhaArgs(s, s, probe='noise') for s in range(2, 16)]"
    )
    assert (stale["outcome"], wrong["outcome"]) == ("mismatch", "mismatch")
    earlier = [value.split()[2] for value in stale["argv"] if " " in value and value.startswith("-")]
    assert earlier == ["3", "9"]
    assert subprocess.run(stale["argv"], capture_output=True).returncode == 1
    assert "-x-after" not in wrong["argv"]


HOARDER = """
import mmap, time
from good import good

kept = []

def attention(q, k, v, scale):
    if q.shape not in [shape for shape, _ in kept]:
        time.sleep(0.5)
        kept.append((q.shape, {hoard}))
    assert len(kept) <= 2, "a third would exhaust it"
    return good(q, k, v, scale)
"""
THREE_SHAPES = "[FmhaArgs(s, s, probe='noise') for s in (2, 3, 4)]"


def test_a_kernel_that_keeps_mappings_for_each_shape_gets_a_new_worker_in_time(project):
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    if limit > 1 << 20:
        pytest.skip("this machine allows more mappings than a test can make")
    project.write("mine.py", HOARDER.format(hoard=f"[mmap.mmap(-1, 1) for _ in range({limit // 3})]"))
    cases = sweep(project, "mine.py:attention", THREE_SHAPES, "--fmha-isolate")
    assert [case["outcome"] for case in cases] == ["passed"] * 3
    assert ["half of the memory mappings" in str(case["warnings"]) for case in cases] == [False, False, True]


def test_a_kernel_that_keeps_memory_for_each_shape_gets_a_new_worker_in_time(project):
    project.write(
        "small_machine.py",
        "from fmha_harness.kernels.python import session\nsession.HOST_MEMORY = 1200 << 20",
    )
    project.write("mine.py", HOARDER.format(hoard="b'1' * (300 << 20)"))
    cases = sweep(project, "mine.py:attention", THREE_SHAPES, "-p", "small_machine")
    assert [case["outcome"] for case in cases] == ["passed"] * 3
    assert "half of the machine's memory" in str(cases[-1]["warnings"])
