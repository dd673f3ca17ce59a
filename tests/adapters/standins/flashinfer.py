"""Stands in for FlashInfer 0.7, with its wrappers' parameters as far as the data types."""

import math

import torch
from plain_attention import attend, gather, split


class _Wrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD"):
        assert (float_workspace_buffer.dtype, kv_layout) == (torch.uint8, "NHD")

    def _run(self, q, ks, vs, return_lse):
        plan = self.planned
        assert q.dtype == plan["q_data_type"]
        assert q.shape[1:] == (plan["num_qo_heads"], plan["head_dim_qk"])
        assert vs[0].shape[1:] == (plan["num_kv_heads"], plan["head_dim_vo"] or plan["head_dim_qk"])
        options = plan["sm_scale"], plan["causal"], (plan["window_left"], -1), plan["logits_soft_cap"] or 0
        members = zip(split(q, plan["qo_indptr"]), ks, vs, strict=True)
        outs, lses = zip(*(attend(*qkv, *options) for qkv in members), strict=True)
        return (torch.cat(outs), torch.cat(lses, 1).T / math.log(2)) if return_lse else torch.cat(outs)


class BatchPrefillWithRaggedKVCacheWrapper(_Wrapper):
    def plan(
        self, qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo=None,
        custom_mask=None, packed_custom_mask=None, causal=False, pos_encoding_mode="NONE",
        use_fp16_qk_reduction=False, window_left=-1, logits_soft_cap=None, sm_scale=None, rope_scale=None,
        rope_theta=None, q_data_type=torch.float16, kv_data_type=None, o_data_type=None,
    ):  # fmt: skip
        self.planned = locals()

    def run(self, q, k, v, *, return_lse=False):
        return self._run(q, *(split(tensor, self.planned["kv_indptr"]) for tensor in (k, v)), return_lse)


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads,
        num_kv_heads, head_dim_qk, page_size, head_dim_vo=None, custom_mask=None, packed_custom_mask=None,
        causal=False, pos_encoding_mode="NONE", use_fp16_qk_reduction=False, sm_scale=None, window_left=-1,
        logits_soft_cap=None, rope_scale=None, rope_theta=None, q_data_type=torch.float16, kv_data_type=None,
        o_data_type=None,
    ):  # fmt: skip
        self.planned = locals()

    def run(self, q, paged_kv_cache, *, return_lse=False):
        plan = self.planned
        pages, last = plan["paged_kv_indptr"].diff(), plan["paged_kv_last_page_len"]
        assert ((last <= plan["page_size"]) & ((last > 0) == (pages > 0))).all()
        lengths = (pages - 1).clamp(min=0) * plan["page_size"] + last
        table = split(plan["paged_kv_indices"], plan["paged_kv_indptr"])
        return self._run(q, *(gather(pool, table, lengths) for pool in paged_kv_cache), return_lse)
