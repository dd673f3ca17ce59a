"""The simulated GPU against Triton's interpreter, a Triton kernel's smoke tier against torch's, and its
memory.

It needs Triton, and so runs in the environment of `make test-adapters`. Each side gets one thread.
"""

import os
import resource
import subprocess
import sys
import tempfile
import timeit

from _measure import HARNESS, ROOT, judge, seconds

PYTHON = ROOT / "build/env/adapters/bin/python"


def kernels():
    """Each as a call, with 4 heads of 64 in fp16."""
    import torch
    import triton
    import triton.language as tl

    from fmha_harness.adapters.triton_flash import attention

    @triton.jit
    def paged_decode(q, k, v, table, lengths, out, pages, GROUP: tl.constexpr):
        """One program for each sequence, KV head and split of 512 keys. It leaves the merge out."""
        sequence, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        rows, d = tl.arange(0, 16)[:, None], tl.arange(0, 64)[None, :]
        first = (sequence * tl.num_programs(1) + head) * GROUP
        tile, length = tl.load(q + (first + rows) * 64 + d, rows < GROUP, 0.0), tl.load(lengths + sequence)
        peak, total = tl.full((16, 1), float("-inf"), tl.float32), tl.zeros((16, 1), tl.float32)
        result = tl.zeros((16, 64), tl.float32)
        for start in range(split * 512, tl.minimum(split * 512 + 512, length), 64):
            j = start + tl.arange(0, 64)
            slot = tl.load(table + sequence * pages + j // 16, j < length, 0) * 16 + j % 16
            at, live = (slot[:, None] * tl.num_programs(1) + head) * 64 + d, j[:, None] < length
            scores = tl.dot(tile, tl.trans(tl.load(k + at, live, 0.0))) * 0.125
            scores = tl.where(j[None, :] < length, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            weights, decay, peak = tl.exp(scores - new_peak), tl.exp(peak - new_peak), new_peak
            total = total * decay + tl.sum(weights, 1, keep_dims=True)
            result = tl.dot(weights.to(tl.float16), tl.load(v + at, live, 0.0), result * decay)
        at = ((first + rows) * tl.num_programs(2) + split) * 64 + d
        tl.store(out + at, result / tl.maximum(total, 1.0), rows < GROUP)

    torch.manual_seed(0)
    prefill, (k, v) = torch.randn(3, 1, 4, 1024, 64).half(), torch.randn(2, 1024, 16, 4, 64).half()
    q, out = torch.randn(8, 16, 64).half(), torch.empty(8, 16, 4, 64)
    table, lengths = torch.randperm(1024).int(), torch.randint(1, 2049, (8,)).int()
    return {
        "prefill": lambda: attention(*prefill, 0.125, causal=True),
        "paged decode": lambda: paged_decode[(8, 4, 4)](q, k, v, table, lengths, out, 128, 4),
    }


def simulated_gpu():
    from fmha_harness.kernels.worker.loader import preload
    from fmha_harness.simulator.model import simulated_device

    preload(oracle=False)  # with the worker's settings of the allocator
    from fmha_harness.simulator.gpu import SimulatedGpu

    return SimulatedGpu(simulated_device(None))


def print_times():
    print(*(min(timeit.repeat(call, number=1, repeat=3)) for call in kernels().values()))


def print_growth():
    """The MiB that a grid of 65,536 programs takes beyond its inputs. All their tiles at once would take
    GiB."""
    import torch

    from fmha_harness.adapters.triton_flash import attention

    attention(*torch.zeros(3, 1, 2, 2, 16).half(), 0.25)
    tensors = torch.ones(3, 256, 256, 2, 16).half()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    attention(*tensors, 0.25)
    print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)


def measured(part, **variables):
    printed = subprocess.check_output(
        [PYTHON, __file__, part], env=os.environ | variables, stderr=subprocess.DEVNULL
    )
    return list(map(float, printed.split()))


def main():
    subprocess.run(["make", "--silent", "build/env/adapters/installed"], cwd=ROOT, check=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    times = zip(measured("interpreted", TRITON_INTERPRET="1"), measured("simulated"), strict=True)
    met = [
        judge(f"{name}, times as fast as the interpreter", theirs / ours, at_least=10)
        for name, (theirs, ours) in zip(("prefill", "paged decode"), times, strict=True)
    ]
    met.append(judge("MiB for a grid of 65,536 programs", measured("memory")[0], at_most=100))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        triton, torch = (
            seconds([PYTHON, *HARNESS[1:], "check", name]) for name in ("triton-flash", "torch-sdpa")
        )
    met.append(
        judge("check triton-flash from a cold cache, over check torch-sdpa", triton / torch, at_most=6)
    )
    return int(not all(met))


if __name__ == "__main__":
    if sys.argv[1:] == ["interpreted"]:
        print_times()
    elif sys.argv[1:]:
        with simulated_gpu().running({}):
            print_times() if sys.argv[1] == "simulated" else print_growth()
    else:
        sys.exit(main())
