"""ONNX Runtime's own `GroupQueryAttention`, which rotates, appends to a cache and attends to it."""

import torch
from _onnx import DECLARED, NOT_EMPTY, run

from fmha_harness import first_skip, kernel, masking, rotated_channels, sequence_groups


def _refusal(case):
    causal, window, *_ = masking(case)
    continues = case.batch > 1 and any(1 < group.queries < group.keys for group in sequence_groups(case))
    skip = first_skip(
        (
            case.head_dim % 8 or case.head_dim_v not in (None, case.head_dim),
            "it needs dv = d, a multiple of 8",
        ),
        (case.scale_bmm1 == 0, "a scale of 0 asks for its default"),
        (window and not causal, "it takes a window only if causal"),
        (continues and not causal, "it continues a batch of prompts only if causal"),
        (case.rotary and (rotated_channels(case) % 16 or case.head_dim % 16), "it rotates 16s of channels"),
    )
    return skip and skip.reason


@kernel(
    layout="bshd",
    precisions=("fp32", "fp16_fp32"),
    refuses=_refusal,
    empty_rows="undefined",  # a row whose bias is all -inf gives NaN
    **NOT_EMPTY,
    **DECLARED,
)
def attention(
    q,
    k,
    v,
    scale,
    kv_lens,
    k_new,
    v_new,
    causal=False,
    window=None,
    softcap=None,
    bias=None,
    sinks=None,
    rotary_cos=None,
    rotary_sin=None,
    rotary_interleaved=False,
):
    (batch, queries, heads, _), lengths = q.shape, kv_lens + q.shape[1]
    past_k, past_v = (cache.transpose(1, 2).clone(memory_format=torch.contiguous_format) for cache in (k, v))
    inputs = dict(enumerate((q.flatten(2), k_new.flatten(2), v_new.flatten(2), past_k, past_v)))
    inputs |= {5: lengths - 1, 6: lengths.max(), 10: None if bias is None else bias[..., : lengths.max()]}
    inputs |= {
        at: t.to(q.dtype) for at, t in ((7, rotary_cos), (8, rotary_sin), (11, sinks)) if t is not None
    }
    if batch > 1 and queries > 1 and kv_lens.any():
        inputs[16] = torch.full_like(kv_lens, queries)
    left = window[0] if window else None
    out = run(
        "com.microsoft.GroupQueryAttention",
        inputs,
        in_place=(3, 4),
        num_heads=heads,
        kv_num_heads=k.shape[2],
        scale=float(scale),
        causal=int(causal),
        softcap=float(softcap or 0),
        local_window_size=-1 if left is None else left + 1,  # with the query's own key
        do_rotary=int(rotary_cos is not None),
        rotary_interleaved=int(rotary_interleaved),
    )
    k[:], v[:] = past_k.transpose(1, 2), past_v.transpose(1, 2)
    return out.view(q.shape)
