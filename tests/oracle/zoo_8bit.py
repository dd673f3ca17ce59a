"""Faults of 8-bit kernels, and correct variants. Each entry is a kernel and the recipe that shows it."""

import torch

from fmha_harness import kernel
from fmha_harness.adapters import emulated
from fmha_harness.attention.formats import FORMATS
from fmha_harness.attention.precision.quantizers import apply_scale
from fmha_harness.attention.precision.recipes import QUANTIZERS


def make(*switches):
    on = switches.count

    def rounded(weights, format):
        if on("weights_clip"):  # as after a rescale that was put off
            return format.round(weights * 4 * format.full_scale) / 4 / format.full_scale
        if on("weights_flush") or on("unscaled_weights"):
            return format.round(weights)
        if on("weights_in_the_wrong_format"):
            return FORMATS["e5m2"].round(weights * 448) / 448
        return emulated.round_weights(weights, format)

    @kernel(
        precisions=("e4m3", "hif8", "fp16_fp32", "bf16"),
        quantizers=QUANTIZERS,
        kv_precisions="int4",
        scales_weights=not on("unscaled_weights"),
    )
    def attention(q, k, v, scale, out, q_scale=1.0, k_scale=1.0, v_scale=1.0, scale_block=None, causal=False):
        format, kv_format = emulated.format_of(q, q=q), emulated.format_of(k, q=q)
        if on("v_read_as_e5m2") and format.name == "e4m3":
            v = v.view(torch.float8_e5m2)
        if on("nibbles_swapped") and kv_format.bits == 4:
            k = k << 4 | k >> 4
        q, k, v = format.decode(q), kv_format.decode(k), kv_format.decode(v)
        if on("k_scale_dropped"):
            k_scale = 1.0
        if on("v_scale_dropped"):
            v_scale = 1.0
        if on("q_and_v_scales_swapped"):
            q_scale, v_scale = v_scale, q_scale
        if on("q_scale_used_for_k"):
            k_scale = q_scale
        if on("v_scale_inverted"):
            v_scale = 1 / v_scale
        if on("scale_of_first_head"):
            k_scale = k_scale[:, :1]
        if on("scale_of_first_block"):
            k_scale = k_scale[..., :1].expand_as(k_scale)
        if on("v_blocks_along_channels") and v.shape[2]:
            # The same buffer, read as if it were laid out like K's.
            blocks = -(-v.shape[3] // scale_block)
            index = torch.arange(v.shape[2] * blocks) % (v_scale.shape[2] * v_scale.shape[3])
            v = apply_scale(v, v_scale.flatten(2)[..., index].unflatten(2, (-1, blocks)), scale_block)
        else:
            v = apply_scale(v, v_scale, scale_block, -2)
        q, k = apply_scale(q, q_scale, scale_block), apply_scale(k, k_scale, scale_block)
        if on("decodes_to_16_bits"):
            q, k, v = (tensor.to(out.dtype).float() for tensor in (q, k, v))
        result, _ = emulated.attend(q, k, v, scale, causal, None, lambda weights: rounded(weights, format))
        return out.copy_(result * (0 if on("zeroed_output") else -1 if on("sign_flipped_output") else 1))

    return attention


CORRECT = ("plain", "unscaled_weights", "decodes_to_16_bits")
FAULTS = {
    "k_scale_dropped": "bf16_with_fp8_mixed",
    "v_scale_dropped": "fp16_with_fp8_current_scaling_mixed",
    "q_and_v_scales_swapped": "bf16_with_fp8_current_scaling_mixed",
    "q_scale_used_for_k": "fp16_with_fp8_mixed",
    "v_scale_inverted": "hif8",
    "scale_of_first_head": "hif8",
    "scale_of_first_block": "bf16_with_fp8_subchannel_scaling_mixed",
    "v_blocks_along_channels": "bf16_with_mxfp8_mixed",
    "v_read_as_e5m2": "bf16_with_fp8_mixed",
    "weights_in_the_wrong_format": "fp16_with_fp8_mixed",
    "weights_clip": "fp16_with_mxfp8_mixed",
    "weights_flush": "bf16_with_fp8_mixed",
    "zeroed_output": "fp16_with_fp8_subchannel_scaling_mixed",
    "sign_flipped_output": "hif8",
    "nibbles_swapped": None,
}
