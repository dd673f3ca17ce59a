"""ExecuTorch's `custom_sdpa` and `update_cache`: the flash attention of its language models."""

from importlib.metadata import distribution

import torch
from _masks import additive

from fmha_harness import kernel, sequence_groups

torch.ops.load_library(
    distribution("executorch").locate_file("executorch/extension/llm/custom_ops/libcustom_ops_aot_lib.so")
)


def _refusal(case):
    if any(not 0 < group.queries <= group.keys for group in sequence_groups(case)):
        return "it takes at least one query, and each query's own key is in the cache"
    return None


@kernel(
    layout="bshd",
    precisions=("fp32", "fp16_fp32", "bf16"),
    refuses=_refusal,
    equal_head_dims=True,
    empty_rows="undefined",  # NaN
    devices="cpu",
    contiguous=True,
    differentiable=False,
)
def attention(q, k, v, scale, causal=False, mask=None, bias=None, kv_lens=None, k_new=None, v_new=None):
    queries, out = q.shape[1], torch.empty_like(q)
    if kv_lens is None and mask is None and bias is None:
        return torch.ops.llama.custom_sdpa(q, k, v, k.shape[1] - queries, None, 0.0, causal, scale)
    for at in range(len(q)):  # a batch has one position
        b, keys = slice(at, at + 1), k.shape[1] if kv_lens is None else int(kv_lens[at])
        start = keys if k_new is not None else keys - queries
        keys = start + queries
        if k_new is not None:
            torch.ops.llama.update_cache(k_new[b], k[b], start)
            torch.ops.llama.update_cache(v_new[b], v[b], start)
        if mask is None and bias is None:
            out[b] = torch.ops.llama.custom_sdpa(q[b], k[b], v[b], start, None, 0.0, causal, scale)
            continue
        added = additive(queries, keys, causal, *(t if t is None else t[b, ..., :keys] for t in (mask, bias)))
        for h in range(q.shape[2]):  # and one mask for all heads, over the whole cache
            kv = h // (q.shape[2] // k.shape[2])
            head = (t.contiguous() for t in (q[b, :, h, None], k[b, :keys, kv, None], v[b, :keys, kv, None]))
            rows = added[0, h].float().contiguous()
            out[b, :, h, None] = torch.ops.llama.custom_sdpa(*head, start, rows, 0.0, False, scale)
    return out
