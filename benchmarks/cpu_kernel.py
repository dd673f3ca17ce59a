"""The bundled CPU kernel beside torch's CPU flash attention, and the cost of a sliding window.

Exits 1 if a target is missed. Every figure is a ratio of two best times taken in turns in this one run.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

MEAN_TARGET, WORST_TARGET = 1.0, 0.7
WINDOW, WINDOW_LENGTH = 256, 8192
WINDOW_TARGET = 1.5  # time per visible score, over that of a plain causal mask
HEADS = 4

PRECISIONS = {"fp16_fp32": (torch.float16, 2), "bf16": (torch.bfloat16, 3)}
CAUSAL, WINDOW_LEFT = 1, 2


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))


class Params(ctypes.Structure):
    """fmha_params as far as window_left; the rest stays zero."""

    _fields_ = (
        *((name, ctypes.c_int32) for name in ("version", "memory", "precision", "features")),
        ("sizes", ctypes.c_int64 * 7),
        ("tensors", Tensor * 4),
        ("stream", ctypes.c_void_p),
        ("scale", ctypes.c_float),
        ("softcap", ctypes.c_float),
        ("window_left", ctypes.c_int64),
        ("rest", ctypes.c_char * 256),
    )


class Case:
    def __init__(self, library: ctypes.CDLL, precision: str, d: int, s: int, causal: bool, window: int = 0):
        dtype, code = PRECISIONS[precision]
        self.q, self.k, self.v, self.out = tensors = torch.randn(4, 1, HEADS, s, d).to(dtype).unbind()
        self.library, self.causal = library, causal
        self.scores = HEADS * sum(min(i + 1, window or s) if causal else s for i in range(s))
        self.params = Params(
            version=1,
            precision=code,
            features=CAUSAL * causal | WINDOW_LEFT * bool(window),
            sizes=(1, HEADS, HEADS, s, s, d, d),
            tensors=tuple(Tensor(t.data_ptr(), t.stride()[:3]) for t in tensors),
            scale=d**-0.5,
            window_left=window - 1,
        )

    def ours(self) -> torch.Tensor:
        reason = ctypes.create_string_buffer(256)
        if self.library.fmha_forward(ctypes.byref(self.params), reason, ctypes.c_size_t(len(reason))):
            sys.exit(f"The kernel refused a case: {reason.value.decode()}")
        return self.out

    def torchs(self) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(self.q, self.k, self.v, is_causal=self.causal)


def best_times(*calls: Callable[[], object], seconds: float = 0.8) -> list[float]:
    """Each call's best of at least three turns."""
    best = [float("inf")] * len(calls)
    deadline = time.perf_counter() + seconds
    turns = 0
    while turns < 3 or time.perf_counter() < deadline:
        turns += 1
        for n, call in enumerate(calls):
            time.sleep(0.01)  # torch's idle threads spin for a while, on the cores that the next call needs
            start = time.perf_counter()
            call()
            best[n] = min(best[n], time.perf_counter() - start)
    return best


def compare_with_torch(library: ctypes.CDLL) -> list[float]:
    rows, ratios = [], []
    for precision, d, s, causal in itertools.product(PRECISIONS, (64, 128), (512, 1024, 2048, 4096), (0, 1)):
        case = Case(library, precision, d, s, bool(causal))
        torch.testing.assert_close(case.ours(), case.torchs(), atol=0.01, rtol=0.02)
        ours, torchs = best_times(case.ours, case.torchs)
        ratios.append(torchs / ours)
        rows.append((precision, d, s, bool(causal), ours * 1e3, torchs * 1e3, 4e-9 * d * case.scores / ours))
    headers = ("precision", "d", "s", "causal", "ours, ms", "torch, ms", "our GFLOP/s", "speed-up")
    print(tabulate([(*row, ratio) for row, ratio in zip(rows, ratios, strict=True)], headers, floatfmt=".2f"))
    return ratios


def window_cost(library: ctypes.CDLL) -> float:
    full = Case(library, "fp16_fp32", 64, WINDOW_LENGTH, causal=True)
    narrow = Case(library, "fp16_fp32", 64, WINDOW_LENGTH, causal=True, window=WINDOW)
    full_time, narrow_time = best_times(full.ours, narrow.ours, seconds=3)
    time_share, score_share = narrow_time / full_time, narrow.scores / full.scores
    print(f"\nA window of {WINDOW} at s = {WINDOW_LENGTH} leaves {score_share:.1%} of a causal mask's scores")
    print(f"and takes {time_share:.1%} of its time.\n")
    return time_share / score_share


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--library", type=Path, default=Path(__file__).resolve().parents[1] / "bin/libfmha.so"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for both kernels")
    options = parser.parse_args()
    if not options.library.is_file():
        parser.error(f"{options.library} is missing. Run `make setup`.")
    os.environ["FMHA_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    library = ctypes.CDLL(str(options.library.resolve()))
    print(
        f"torch {torch.__version__} ({torch.backends.cpu.get_cpu_capability()}), {options.threads} threads\n"
    )

    ratios = compare_with_torch(library)
    mean, worst, window = statistics.geometric_mean(ratios), min(ratios), window_cost(library)
    results = [
        ("speed-up over torch, geometric mean", mean, f">= {MEAN_TARGET}", mean >= MEAN_TARGET),
        ("speed-up over torch, worst case", worst, f">= {WORST_TARGET}", worst >= WORST_TARGET),
        ("time per score, window over causal", window, f"<= {WINDOW_TARGET}", window <= WINDOW_TARGET),
    ]
    print(tabulate(results, ("figure", "measured", "target", "met"), floatfmt=".2f"))
    return 0 if all(met for *_, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
