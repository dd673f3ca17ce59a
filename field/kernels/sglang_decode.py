"""SGLang's split-KV Triton decode kernels over a pool of slots."""

import torch
from _engine import DECLARED
from _sglang import operator, slots_of, starts_of

from fmha_harness import kernel

_forward = operator("decode_attention").decode_attention_fwd


# A sequence without keys gives NaN.
@kernel(query_lens=1, tiles=32, contiguous=True, empty_rows="undefined", vary={"splits": (1, 3)}, **DECLARED)
def attention(q, k, v, out, block_table, kv_lens, scale, softcap=None, sinks=None, splits=1):
    batch, _, heads, _ = q.shape
    slots = slots_of(block_table, k.shape[1], 0 * kv_lens, kv_lens)
    partials = torch.full((batch, heads, splits, v.shape[3]), torch.nan, device=q.device)
    lses = torch.full((batch, heads, splits), torch.nan, device=q.device)
    _forward(
        *(q[:, 0], k.flatten(0, 1), v.flatten(0, 1), out[:, 0], starts_of(kv_lens), slots, partials, lses),
        *(torch.full_like(kv_lens, splits), splits, scale, 1.0, 1.0),
        logit_cap=softcap or 0.0,
        sinks=sinks,
    )
