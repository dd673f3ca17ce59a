"""vLLM's step on an fp8 cache: the Triton write by slot, and then the unified kernel."""

import torch
from _vllm import STEP, Mode, operator

from fmha_harness import kernel

_write = operator("triton_reshape_and_cache_flash").triton_reshape_and_cache_flash
_forward = operator("triton_unified_attention").unified_attention


@kernel(kv_precisions="e4m3", contiguous=True, **STEP)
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
    scales = [torch.tensor([value], device=q.device) for value in (k_scale, v_scale)]
    _write(k_new, v_new, k, v, slot_mapping, "fp8", *scales)
    _forward(
        *(q, k, v, out, cu_seqlens_q, max_seqlen_q, kv_lens, max_seqlen_kv, scale, True, (-1, -1)),
        *(block_table, 0, None, *scales),
        kv_quant_mode=Mode.FP8_PER_TENSOR,
    )
