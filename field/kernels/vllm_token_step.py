"""vLLM's step with a scale for each token and head: the Triton write by slot, and then the unified kernel."""

import torch
from _vllm import STEP, Mode, operator

from fmha_harness import kernel

_write = operator("triton_reshape_and_cache_flash").triton_reshape_and_cache_flash_per_token_head_quant
_forward = operator("triton_unified_attention").unified_attention


@kernel(kv_precisions=("e4m3", "int8"), kv_scales="token", **STEP)
def attention(
    q,
    k,
    v,
    out,
    k_new,
    v_new,
    slot_mapping,
    cu_seqlens_q,
    block_table,
    kv_lens,
    max_seqlen_q,
    max_seqlen_kv,
    scale,
    k_scale,
    v_scale,
):
    mode = Mode.INT8_PER_TOKEN_HEAD if k.dtype == torch.int8 else Mode.FP8_PER_TOKEN_HEAD
    _write(k_new, v_new, k, v, k_scale, v_scale, slot_mapping, mode)
    _forward(
        *(q, k, v, out, cu_seqlens_q, max_seqlen_q, kv_lens, max_seqlen_kv, scale, True, (-1, -1)),
        *(block_table, 0, None, None, None),
        kv_quant_mode=mode,
        k_scale_cache=k_scale,
        v_scale_cache=v_scale,
    )
