"""vLLM's unified Triton kernel, as every release from 0.10.1 takes it: causal, with pages of 16 or 32."""

from importlib.metadata import files

import torch
from _vllm import module

from fmha_harness import kernel, sequence_groups

(_file,) = (file for file in files("vllm") if file.match("ops/triton_unified_attention.py"))  # it has moved
_forward = module(".".join(_file.with_suffix("").parts)).unified_attention


def _refusal(case):
    is_short = any(group.queries > group.keys for group in sequence_groups(case))
    return "each query's own key is in the cache" if is_short else None


@kernel(
    allows="tf32",
    page_sizes=(16, 32),
    ignores_masked_nan=True,  # the engine gives the pages behind a window to other sequences
    differentiable=False,
    always_causal=True,
    equal_head_dims=True,
    refuses=_refusal,
)
def attention(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    block_table,
    kv_lens,
    max_seqlen_q,
    max_seqlen_kv,
    scale,
    causal=False,
    window=None,
    softcap=None,
    sinks=None,
):
    block_table = torch.nn.functional.pad(
        block_table, (0, 2)
    )  # it reads a whole tile's entries, with no mask
    left = window[0] if window and window[0] is not None else -1
    _forward(
        *(q, k, v, out, cu_seqlens_q, max_seqlen_q, kv_lens, max_seqlen_kv, scale, True, (left, 0)),
        *(block_table, softcap or 0, None, None, None),
        sinks=sinks,
    )
