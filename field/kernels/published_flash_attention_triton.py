"""flash-attention-triton, for its gradients. It converts bf16 to fp16, which would fail most cases."""

from flash_attention_triton.flash_attention_2 import flash_attention_v2

from fmha_harness import kernel

MASK = {"always_causal": True, "alignment": "top_left", "empty_rows": "undefined"}


@kernel(precisions="fp16_fp32", head_dims=(16, 40, 64, 128), group_sizes=1, **MASK)
def attention(q, k, v, scale):
    return flash_attention_v2(q, k, v, scale)
