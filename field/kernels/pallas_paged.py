"""JAX's Pallas split-KV decode over a paged cache, for GPUs, in interpret mode."""

import torch
from _pallas import DECLARED, call
from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

from fmha_harness import kernel

_PAGES_A_BLOCK = 2


def _refusal(case):
    return "it takes one head size" if case.head_dim_v not in (None, case.head_dim) else None


@kernel(
    precisions=("fp32", "fp16_fp32", "bf16"),
    query_lens=1,
    vary={"splits": (1, 4), "zeroed": (True, False)},  # as for ONNX Runtime's `Attention`
    refuses=_refusal,
    **DECLARED,
)
def attention(q, k, v, block_table, kv_lens, scale, softcap=None, splits=1, zeroed=True):
    whole = _PAGES_A_BLOCK * splits  # it asks that of the table's width
    table = torch.nn.functional.pad(block_table, (0, -block_table.shape[1] % whole))
    options = {"k_splits": splits, "pages_per_compute_block": _PAGES_A_BLOCK, "attn_logits_soft_cap": softcap}
    pools = (pool.permute(2, 0, 1, 3) for pool in (k, v.nan_to_num(0, 0, 0) if zeroed else v))
    return call(paged_attention, q[:, 0] * scale, *pools, table, kv_lens, interpret=True, **options)[:, None]
