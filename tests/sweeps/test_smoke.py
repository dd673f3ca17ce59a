"""Every feature of the binary, once or twice, in seconds. Select with `-m smoke`."""

from pathlib import Path

from fmha_harness import FmhaArgs, FmhcaArgs, Sweep
from rules import (
    architecture_rule,
    checker_rule,
    native_head_size,
    native_kernels,
    newer_features_rule,
    sliding_window_rule,
)

FEATURES = """
-fp16
-fp16-fp32
-bf16
-e4m3
-e4m3-fp16
-e4m3-fp32 -bf16-output
-e4m3 -fp16-output -causal-mask
-int8
-int8 -il
-int8 -scale-softmax 256 -scale-bmm2 0.125 -scale-max
-causal-mask
-custom-mask
-sliding-window-size 54
-sliding-or-chunked-causal-mask -sliding-window-size 1
-bidirectional-sliding-window-mask -sliding-window-size 65
-chunked-attention-size 32
-multi-query-attention
-grouped-query-attention 2 -causal-mask
-contiguous-q-kv -s-q 63 -causal-mask
-separate-q-k-v -d 192 -dv 128 -bf16
-paged-kv
-paged-kv -tokens-per-block 16 -s-q 1 -grouped-query-attention 3
-paged-kv -d 576 -dv 512 -s-q 2 -multi-query-attention -bf16
-pad-s
-fix-s -min-s 77
-alibi
-softcapping-scale-bmm1 30 -d 128
-use-attention-sinks -causal-mask
-save-softmax -contiguous-q-kv
-scale-bmm1 0.05
-d 40 -s 129 -min-s 129
-1s
-1s-q -1s-k -range-v 9 -scale-v 0.25
-1s-v -range-q 3 -range-k 5 -scale-q 0.5 -scale-k 0.5
-runs 2 -warm-up-runs 1 -epsilon 0.02
-v1 -force-non-flash-attention -force-unroll -ignore-b1opt
-use-tma
-force-non-granular-tiling
-dropout 0.1 -force-flash-attention
-x-fp32 -x-seed 7
-x-s-q 200 -separate-q-k-v -causal-mask
-x-kv-lens 0,128,5 -x-q-lens 3,0,5 -separate-q-k-v
-x-window 17,3 -x-alibi
-x-cpu
"""


def features():
    base = FmhaArgs(seq_len=128, batch=3, num_head=6)
    return [base.with_flags(line.split()) for line in FEATURES.strip().splitlines()]


test_smoke = Sweep(
    features,
    rules=[
        sliding_window_rule,
        native_head_size,
        native_kernels,
        checker_rule,
        newer_features_rule,
        architecture_rule,
    ],
    marks="smoke",
)
# A stock build has no kernel for fmhca.exe, so a project may hold fmha.exe alone. A rule then skips the case.
BIN = Path(__file__).parents[2] / "bin"
LACKS_FMHCA = (BIN / "fmha.exe").exists() and not (BIN / "fmhca.exe").exists()

test_smoke_cross_attention = Sweep(
    [FmhcaArgs(seq_len_q=200, seq_len_kv=77, min_seq_len=200, head_dim=40, batch=2, num_head=3)],
    exe_path="bin/fmha.exe" if LACKS_FMHCA else "bin/fmhca.exe",
    marks="smoke",
)
