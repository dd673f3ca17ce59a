"""assert_attention against a plain float64 reference: its time, and how its memory grows with the length."""

import resource
import subprocess
import sys
import time
from functools import partial

import torch
from _measure import judge
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fmha_harness import assert_attention

SHAPES = {  # batch, heads, KV heads, queries, keys, d
    "prefill": (1, 8, 8, 1024, 1024, 64),
    "prefill, GQA": (1, 8, 2, 1024, 1024, 128),
    "short": (2, 8, 8, 256, 256, 64),
    "short, d = 128": (1, 4, 4, 512, 512, 128),
    "decode": (4, 8, 8, 1, 4096, 128),
}


def tensors(batch, heads, kv_heads, queries, keys, d, dtype=torch.float16):
    return [torch.randn(batch, *size, d).to(dtype) for size in ((heads, queries), *[(kv_heads, keys)] * 2)]


def plain(q, k, v, causal):
    k, v = (t.double() for t in (k, v))
    if q.shape[1] != k.shape[1]:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q.double() @ k.mT * q.shape[-1] ** -0.5
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


def least_seconds(*functions):
    """They take turns, so that a busy machine slows them alike."""
    best = [float("inf")] * len(functions)
    for _ in range(4):
        for at, function in enumerate(functions):
            started = time.process_time()
            function()
            best[at] = min(best[at], time.process_time() - started)
    return best


def peak_mebibytes(length):
    """Beyond the peak before the call, in a process of its own."""
    return float(subprocess.check_output([sys.executable, __file__, str(length)]))


def print_peak(length):
    for size in (16, length):
        q, k, v = tensors(1, 1, 1, size, size, 64, torch.float32)
        out = sdpa(q, k, v, is_causal=True)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert_attention(out, q, k, v, causal=True)
    print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)


def main():
    met = []
    # First, since a child starts with its parent's peak.
    short, long = peak_mebibytes(4096), peak_mebibytes(16384)
    print(f"memory: {short:.0f} MiB at s = 4,096 and {long:.0f} MiB at 16,384")
    met.append(judge("memory at 4 times the length", long / short, at_most=4))
    for name, shape in SHAPES.items():
        q, k, v = tensors(*shape)
        causal = name.startswith("prefill")
        out = plain(q, k, v, causal).to(q.dtype)
        ours, theirs = least_seconds(
            partial(assert_attention, out, q, k, v, causal=causal), partial(plain, q, k, v, causal)
        )
        print(f"{name} {shape}: {ours * 1e3:.0f} ms, and {theirs * 1e3:.0f} ms for the plain reference")
        met.append(judge(f"{name}, assert_attention / plain", ours / theirs, at_most=3))
    return all(met)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if sys.argv[1:]:
        print_peak(int(sys.argv[1]))
    else:
        sys.exit(not main())
