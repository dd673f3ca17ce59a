"""What stand-ins can't show: the driver, sticky errors, the device's clock and compute-sanitizer."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from reproducers import assert_shows_its_fault, each_reproducer

SWEEP = """
from fmha_harness import Sweep, grid

test_lengths = Sweep(grid(seq_len=[16, 32, 48], min_seq_len=48, precision="bf16"))
"""
KERNEL = """
import torch

def attention(q, k, v, scale, causal=False):
    assert q.is_cuda
    {}
    scores = q.float() @ k.float().mT * scale
    if causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(1), -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)
"""
needs_toolkit = pytest.mark.skipif(
    not (shutil.which("nvcc") and shutil.which("compute-sanitizer")), reason="needs the CUDA toolkit"
)


def test_the_bundled_binary_runs_on_the_gpu_that_the_rules_saw(project):
    project.pytest("-m", "debug", "--mock-gpu=sm80", "-n2").assert_outcomes(passed=2, skipped=1, xfailed=1)
    launched = [case for case in project.cases() if case["executed"]]
    assert all(torch.cuda.get_device_name() in case["device"] for case in launched)
    assert {case["device_uuid"][:4] for case in launched} <= {"GPU-", "MIG-"}


@pytest.mark.parametrize(
    ("fault", "outcome", "attempts"),
    [
        ("q.flatten()[torch.full((1,), 1 << 40, device='cuda')]", "crash", 1),
        ("torch.empty(1 << 42, device='cuda')", "oom", 2),
    ],
    ids=["device_assert", "out_of_memory"],
)
def test_only_the_guilty_case_fails(project, fault, outcome, attempts):
    project.write("mine.py", KERNEL.format(f"if k.shape[2] == 32: {fault}"))
    project.write("test_mine.py", SWEEP)
    project.pytest("test_mine.py", "--fmha-kernel=mine.py:attention")
    found = [(case["outcome"], case["attempts"]) for case in project.cases()]
    assert found == [("passed", 1), (outcome, attempts), ("passed", 1)]


def test_an_unwritten_output_is_not_right_by_luck(project):
    source = """
        import torch

        def attention(q, k, v, scale, calls=[]):
            out = torch.empty_like(q)
            rows = slice(1 if calls else 0, None)
            calls.append(1)
            out[:, :, rows] = ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float())[:, :, rows]
            return out
    """
    project.write("mine.py", source)
    result = project.cli(
        "run", "mine.py:attention", "-bf16", "-b", 2, "-h", 2, "-s", 40, "-x-probe", "strided"
    )
    assert result.returncode == 1, result.stdout + result.stderr
    assert re.search("row 0 of 40 .* is nan", result.stdout), result.stdout


def test_a_fault_is_shrunk_named_and_exported(project):
    project.write("mine.py", KERNEL.format(""))
    flags = ["-bf16", "-b", "2", "-h", "2", "-s", "300", "-causal-mask"]
    result = project.cli("shrink", "--export", "bug", "mine.py:attention", *flags)
    assert "cause: the causal mask is one key too wide" in result.stdout, result.stdout + result.stderr
    assert " -s 2 " in result.stdout
    script = subprocess.run([sys.executable, "bug/repro.py"], capture_output=True, text=True)
    assert (script.returncode, script.stderr) == (1, ""), script.stdout


@pytest.mark.parametrize("kernel", ["bin/fmha.exe", "bin/libfmha.so", "torch-sdpa-flash"])
def test_a_bench_case_is_timed_on_the_device(project, kernel):
    source = """
        from fmha_harness import FmhaArgs, Sweep

        test_one = Sweep([FmhaArgs(seq_len=2048, min_seq_len=2048, num_head=32)], marks="bench")
    """
    project.write("test_speed.py", source)
    project.pytest("test_speed.py", f"--fmha-kernel={kernel}").assert_outcomes(passed=1)
    [case] = project.cases()
    assert case["metrics"]["rounds"] >= 9
    assert "yardstick_us" not in case["metrics"]


@needs_toolkit
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def test_the_bundled_kernel_is_clean_under_a_sanitizer(project, tool):
    project.write("test_mine.py", SWEEP.replace("[16, 32, 48]", "200, head_dim=[40, 128, 256], causal=True"))
    project.pytest("test_mine.py", f"--fmha-wrap={tool}").assert_outcomes(passed=3)


@needs_toolkit
def test_memcheck_finds_what_a_binarys_own_check_does_not(project):
    source = r"""
        #include <cstdio>
        __global__ void overrun(int* data) { data[threadIdx.x] = 1; }
        int main() {
          int* data;
          cudaMalloc(&data, 31 * sizeof(int));
          overrun<<<1, 32>>>(data);
          cudaDeviceSynchronize();
          puts("Tested........: 1\nFailed........: 0\nInfs..........: 0\nChecks........: SUCCESS");
        }
    """
    subprocess.run(["nvcc", "-arch=native", project.write("overrun.cu", source), "-o", "overrun"], check=True)
    project.write("test_mine.py", SWEEP.replace("[16, 32, 48]", "48"))
    options = ("test_mine.py", "--fmha-kernel=./overrun", "--disable-rules")
    project.pytest(*options).assert_outcomes(passed=1)
    project.pytest(*options, "--fmha-wrap=memcheck")
    [case] = project.cases()
    assert (case["outcome"], case["message"]) == ("sanitizer", "Invalid __global__ write of size 4 bytes")


@each_reproducer(gpu=True)
def test_the_manuals_reproducers_show_their_faults(source):
    if (torch.cuda.get_device_capability(), torch.backends.cudnn.version() // 100) != ((9, 0), 919):
        pytest.skip("these faults are known only in cuDNN 9.19 on sm90")
    assert_shows_its_fault(source)
