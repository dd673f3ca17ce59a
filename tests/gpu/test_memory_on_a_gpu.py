"""CUDA's allocator under `--isolate` and memcheck, and its profiler. These have not yet run on a GPU."""

import shutil

import pytest
import torch

from fmha_harness.kernels.worker.isolation.memory import Lender

KERNEL = """
import torch
from fmha_harness import kernel

@kernel(replayable=True)
def attention(q, k, v, scale):
    {}
    return ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).to(q.dtype)
"""
READS_PAST_K = """
    class Beyond:
        __cuda_array_interface__ = {
            "shape": (k.numel() + 8,), "typestr": "<i2", "data": (k.data_ptr(), False), "version": 2
        }
    torch.as_tensor(Beyond(), device="cuda").max()
"""
needs_sanitizer = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")


def sweep(project, lengths, *options):
    cases = f"[FmhaArgs(s, s, precision='bf16', probe='noise') for s in {lengths}]"
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep({cases})")
    project.pytest("test_it.py", "--fmha-kernel=mine.py:attention", "--fmha-timeout=600", *options)
    return project.cases()


@pytest.mark.parametrize("size", [4096, 2 << 20, 40 << 20])
def test_no_segment_holds_both_a_slot_and_a_tensor_of_the_oracles(size):
    lender, ours, slots = Lender(), [], []
    for _ in range(4):
        ours.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        lender.lend(ours[-1])
        [(_, slot)] = lender.mirrors(ours[-1:])
        slots.append(slot)
    for segment in torch.cuda.memory_snapshot():
        span = range(segment["address"], segment["address"] + segment["total_size"])
        assert not all(any(tensor.data_ptr() in span for tensor in side) for side in (ours, slots))


@needs_sanitizer
def test_memcheck_finds_a_read_past_an_input_that_leaves_the_output_right(project):
    project.write("mine.py", KERNEL.format(READS_PAST_K))
    assert [case["outcome"] for case in sweep(project, [32])] == ["passed"]
    [case] = sweep(project, [32], "--fmha-wrap=memcheck")
    assert (case["outcome"], "Invalid __global__ read" in case["message"]) == ("sanitizer", True)


@needs_sanitizer
@pytest.mark.parametrize("options", [[], ["--fmha-isolate"]])
def test_a_right_kernel_is_clean_under_memcheck(project, options):
    project.write("mine.py", KERNEL.format(""))
    assert [case["outcome"] for case in sweep(project, [32], "--fmha-wrap=memcheck", *options)] == ["passed"]


def test_the_kernels_of_cublas_and_softmax_are_one_path(project):
    project.write("mine.py", KERNEL.format(""))
    cases = sweep(project, [8, 50, 300, 1500])
    assert len({case["path"] for case in cases}) == 1
    assert "profiler" not in str([case["warnings"] for case in cases])
