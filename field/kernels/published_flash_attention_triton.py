"""flash-attention-triton, for its gradients. It converts bf16 to fp16, which would fail most cases."""

from flash_attention_triton.flash_attention_2 import flash_attention_v2

from fmha_harness import kernel

attention = kernel(precisions="fp16_fp32", head_dims=(16, 40, 64, 128), read_conventions=True)(
    flash_attention_v2
)
