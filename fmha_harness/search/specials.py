"""Cases that are too particular, or too large, to be crossed with everything."""

from fmha_harness.search.axes import Setting, dims, heads, lengths, ragged

_CAUSAL = {"causal": True}
_PAGED = {"layout": "paged_kv"}
_ONCE = {"probe": "noise"}
_QUICK = {"probe": "quick"}

SMOKE: list[Setting] = [
    lengths(5, 0, 2),
    ragged((0, 0), (1, 1), (129, 129), (0, 5), (5, 0)) | dims(32) | _CAUSAL | _QUICK,
    # An axis of size 1 may have any stride, even in a tensor that counts as contiguous.
    *(lengths(*pair) | heads(1) | {"probe": "strided"} for pair in ((1, 9), (9, 1), (1, 1))),
    # Long sums, which show a narrow accumulator.
    lengths(2, 16400) | heads(1) | dims(16),
    lengths(300, 300) | heads(1) | dims(32),
    # Split keys, in a decode and in a chunk. Longer sums may drift by as much as a partial output is rounded.
    *(shape | {"probe": "opposed"} for shape in (lengths(1, 1100, 4), lengths(24, 1100))),
    # Below and above the width of a vector.
    *(lengths(s, s) | {"probe": "nan_query"} for s in (3, 130)),
    lengths(4, 256) | {"probe": "masked_nan", "window": (31, 0)},
    lengths(4, 256) | {"probe": "masked_nan", "window": (31, 0)} | _PAGED,
    # Decode has its own path. This window starts inside a tile of any size, and fits a short cache.
    *(lengths(1, 90) | {"probe": "masked_nan", "window": (20, 0)} | layout for layout in ({}, _PAGED)),
    lengths(4, 40) | {"probe": "masked_nan", "mask_pattern": "prefix"},
]

BINARY: list[Setting] = [
    *(
        lengths(40, 16400) | heads(2, 1) | {"precision": precision}
        for precision in ("fp16", "fp16_fp32", "bf16", "fp32")
    ),
    lengths(40, 16400) | _CAUSAL | _PAGED,
    *(lengths(8400, 8400) | heads(1) | dims(16) | mask for mask in ({}, _CAUSAL)),
]
"""Long rows in each precision, in a cache and in a prefill. Only for a binary, which needs no oracle."""

DROPOUT: list[Setting] = [
    # Enough draws to show a small error in the rate, and a mask that repeats from tile to tile.
    lengths(260, 260, 2) | heads(2, 1) | _QUICK | {"dropout_p": 0.5},
    lengths(130, 130) | heads(6, 2) | _CAUSAL | _QUICK | {"dropout_p": 0.1},
    lengths(33, 33, 2) | _QUICK | {"dropout_p": 0.9},
    lengths(5, 1100) | dims(128) | _QUICK | {"dropout_p": 0.5},
    ragged((70, 90), (0, 3), (70, 70), (1, 1)) | _QUICK | {"dropout_p": 0.5},
]
"""Only for kernels that name `dropout_p`, as is the next."""

# A 32-bit counter wraps after 64 of these heads.
HUGE_DROPOUT: list[Setting] = [lengths(8192, 8192) | heads(128) | dims(128) | _ONCE | {"dropout_p": 0.5}]

# dK and dV are long sums.
BACKWARD: list[Setting] = [lengths(2100, 20) | heads(1)]
"""Only for backward cases."""

STANDARD: list[Setting] = [
    *(lengths(1025, 1025) | heads(1) | more for more in ({}, _CAUSAL, {"window": (511, 0)})),
    *(lengths(33, 33) | dims(d) for d in (1, 3, 8, 104, 512)),
    lengths(40, 40) | {"precision": "int8", "scale_softmax": 127.0},
]

FULL: list[Setting] = [
    *(lengths(65, 65) | _CAUSAL | {"scale_bmm1": scale} for scale in (-0.125, 0.0, 1e-4)),
    # Offsets beyond 32 bits within one sequence, and in contiguous tensors: of Q, of K, and of the mask.
    lengths(70, 70) | heads(1) | {"probe": "far"},
    lengths(16384, 2, 33) | heads(32) | dims(128) | _ONCE,
    lengths(1, 16384, 33) | heads(32) | dims(128) | _ONCE,
    lengths(65537, 65537) | heads(1) | dims(32) | {"mask_pattern": "prefix"} | _ONCE,
    # A grid's second and third axes stop at 65,535. These run however long they take.
    lengths(2, 2, 65537) | heads(1) | dims(16) | _ONCE,
    lengths(2, 2) | heads(65537) | dims(16) | _ONCE,
    ragged(*[(1, 1), (2, 9), (0, 0)] * 400) | heads(1) | _ONCE,
    # Very long rows and columns.
    lengths(65537, 65537) | heads(1) | dims(32) | _CAUSAL | _ONCE,
    lengths(65537, 16) | heads(1),
    lengths(2, 131073) | heads(1),
]
