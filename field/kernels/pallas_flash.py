"""JAX's Pallas flash attention for GPUs, in interpret mode."""

import math

from _pallas import DECLARED, call
from jax.experimental.pallas.ops.gpu.attention import mha

from fmha_harness import kernel, masking, sequence_groups

_LENGTHS = (range(1, 128), range(128, 1 << 20, 128))
"""A length must be whole tiles, and a tile is at most the length."""


def _refusal(case):
    if masking(case)[0] and any(group.queries != group.keys for group in sequence_groups(case)):
        return "its diagonal starts at the top left: it matches ours only for equal lengths"
    return "it takes one head size" if case.head_dim_v not in (None, case.head_dim) else None


@kernel(
    layout="bshd",
    precisions=("fp32", "fp16_fp32", "bf16"),
    query_lens=_LENGTHS,
    key_lens=_LENGTHS,
    group_sizes=1,
    tiles=128,
    refuses=_refusal,
    **DECLARED,
)
def attention(q, k, v, scale, causal=False, return_lse=False):
    found = call(
        mha, q, k, v, None, sm_scale=scale, causal=causal, interpret=True, return_residuals=return_lse
    )
    return (found[0], found[1] * math.log(2)) if return_lse else found
