"""The bundled CUDA kernel beside the flash-attention back end of torch's SDPA.

Exits 1 if a target is missed. Every figure is a ratio of two median times taken in turns in this one run.
"""

import argparse
import ctypes
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from _measure import ROOT, judge
from cpu_kernel import CAUSAL, PRECISIONS, Params, Tensor
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

TARGET = 0.7
TOKENS, CHANNELS = 16384, 2048  # batch times length, and heads times d: every case fills the GPU
DEVICE_MEMORY = 1
TURNS, CALLS = 7, 5


class Case:
    def __init__(self, library: ctypes.CDLL, precision: str, d: int, s: int, causal: bool):
        dtype, code = PRECISIONS[precision]
        batch, heads = TOKENS // s, CHANNELS // d
        tensors = torch.randn(4, batch, heads, s, d, dtype=dtype, device="cuda").unbind()
        self.q, self.k, self.v, self.out = tensors
        self.library, self.causal = library, causal
        self.operations = 4 * TOKENS * CHANNELS * ((s + 1) / 2 if causal else s)
        self.params = Params(
            version=1,
            memory=DEVICE_MEMORY,
            precision=code,
            features=CAUSAL * causal,
            sizes=(batch, heads, heads, s, s, d, d),
            tensors=tuple(Tensor(t.data_ptr(), t.stride()[:3]) for t in tensors),
            scale=d**-0.5,
        )

    def ours(self) -> torch.Tensor:
        reason = ctypes.create_string_buffer(256)
        if self.library.fmha_forward(ctypes.byref(self.params), reason, ctypes.c_size_t(len(reason))):
            sys.exit(f"The kernel refused a case: {reason.value.decode()}")
        return self.out

    def torchs(self) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(self.q, self.k, self.v, is_causal=self.causal)


def seconds(call: Callable[[], object]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # keeps the GPU busy while the host queues the timed calls
    start.record()
    for _ in range(CALLS):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1e-3 / CALLS


def compare_with_torch(library: ctypes.CDLL) -> list[float]:
    rows = []
    for precision, d, s, causal in itertools.product(
        PRECISIONS, (64, 128), (1024, 2048, 4096, 8192), (False, True)
    ):
        case = Case(library, precision, d, s, causal)
        torch.testing.assert_close(case.ours(), case.torchs(), atol=0.01, rtol=0.02)
        turns = [(seconds(case.ours), seconds(case.torchs)) for _ in range(TURNS)]
        ours, torchs = map(statistics.median, zip(*turns, strict=True))
        rate = case.operations * 1e-12 / ours
        rows.append((precision, d, s, causal, ours * 1e3, torchs * 1e3, rate, torchs / ours))
    headers = ("precision", "d", "s", "causal", "ours, ms", "torch, ms", "our TFLOP/s", "speed over torch's")
    print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n")
    return [row[-1] for row in rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, default=ROOT / "bin/libfmha.so")
    options = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        print("Nothing was measured: torch sees no GPU of sm80 or later, which its flash attention needs.")
        return 0
    if not options.library.is_file():
        parser.error(f"{options.library} is missing. Run `make setup`.")
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}\n")
    ratios = compare_with_torch(ctypes.CDLL(str(options.library.resolve())))
    met = [
        judge("speed over torch's, geometric mean", statistics.geometric_mean(ratios), at_least=TARGET),
        judge("speed over torch's, worst case", min(ratios), at_least=TARGET),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
