"""Stands in for FlashInfer 0.7.8, with its wrappers' parameters as far as the data types."""

import math

import torch
from plain_attention import attend, gather, require, split


def _within_splits(queries, keys, left, bias):
    """Its plan gives each tile of 64 queries only enough splits of 128 keys for a causal window."""
    if min(keys, left + 64) <= 128:
        return bias
    first = (torch.arange(queries)[:, None] // 64 * 64 + keys - queries - left).clamp(min=0)
    reached = (torch.arange(keys) < first + math.ceil((left + 64) / 128) * 128).double().log()
    return reached if bias is None else reached + bias


def _decoded(pool, scale, block_scales):
    if block_scales is not None:
        codes = torch.stack([pool % 16, pool // 16], -1).flatten(-2).long()
        pool = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
        pool = pool * block_scales.float().repeat_interleave(16, -1)
    return pool if scale is None else pool.float() * scale


class _Wrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD", backend="auto"):
        assert (float_workspace_buffer.dtype, kv_layout) == (torch.uint8, "NHD")

    @property
    def backend(self):
        plan = self.planned
        is_short = "paged_kv_indptr" in plan and plan["qo_indptr"].diff().max() <= 64
        is_hopper = torch.cuda.get_device_capability()[0] == 9
        return "fa3" if is_hopper and plan["custom_mask"] is None and not is_short else "fa2"

    def _run(self, q, ks, vs, return_lse):
        plan = self.planned
        assert q.dtype == plan["q_data_type"]
        assert q.shape[1:] == (plan["num_qo_heads"], plan["head_dim_qk"])
        assert vs[0].shape[1:] == (plan["num_kv_heads"], plan["head_dim_vo"] or plan["head_dim_qk"])
        qs, biases, causal = split(q, plan["qo_indptr"]), [None] * len(ks), plan["causal"]
        if plan["custom_mask"] is not None:
            shapes = [(len(q), len(k)) for q, k in zip(qs, ks, strict=True)]
            masks = plan["custom_mask"].split([math.prod(shape) for shape in shapes])
            biases = [mask.view(shape).double().log() for mask, shape in zip(masks, shapes, strict=True)]
            causal = False
        if self.backend == "fa2" and plan["window_left"] >= 0 and not plan["causal"]:
            members = zip(qs, ks, biases, strict=True)
            biases = [_within_splits(len(q), len(k), plan["window_left"], bias) for q, k, bias in members]
        options = plan["sm_scale"], causal, (plan["window_left"], -1), plan["logits_soft_cap"] or 0
        members = zip(qs, ks, vs, biases, strict=True)
        outs, lses = zip(*(attend(*qkv, *options, bias=bias) for *qkv, bias in members), strict=True)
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

    def run(
        self, q, paged_kv_cache, *, k_scale=None, v_scale=None, return_lse=False, kv_cache_sf=(None, None)
    ):
        plan = self.planned
        k, v = paged_kv_cache
        assert k.dtype == (plan["kv_data_type"] or q.dtype)
        if self.backend == "fa3":
            require(k.stride()[:2] == v.stride()[:2], "K and V must have the same page and token strides")
        pages, last = plan["paged_kv_indptr"].diff(), plan["paged_kv_last_page_len"]
        assert ((last <= plan["page_size"]) & ((last > 0) == (pages > 0))).all()
        lengths = (pages - 1).clamp(min=0) * plan["page_size"] + last
        table = split(plan["paged_kv_indices"], plan["paged_kv_indptr"])
        pools = map(_decoded, paged_kv_cache, (k_scale, v_scale), kv_cache_sf)
        return self._run(q, *(gather(pool, table, lengths) for pool in pools), return_lse)


class BatchDecodeWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD", use_cuda_graph=False, use_tensor_cores=False):
        self.prefill = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout)
        self.use_tensor_cores = use_tensor_cores

    def run(self, q, paged_kv_cache, *, k_scale=None, v_scale=None, return_lse=False):
        k, v = paged_kv_cache
        require(self.use_tensor_cores or k.stride() == v.stride(), "K and V must have the same strides")
        return self.prefill.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    def plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, *,
        pos_encoding_mode="NONE", window_left=-1, window_right=0, logits_soft_cap=None,
        q_data_type=torch.float16, kv_data_type=None, o_data_type=None, data_type=None, sm_scale=None,
    ):  # fmt: skip
        assert self.use_tensor_cores or num_qo_heads // num_kv_heads in (1, 2, 3, 4, 6, 8, 16)
        self.prefill.plan(
            torch.arange(len(indptr), dtype=torch.int32), indptr, indices, last_page_len, num_qo_heads,
            num_kv_heads, head_dim, page_size, sm_scale=sm_scale, window_left=window_left,
            logits_soft_cap=logits_soft_cap, q_data_type=q_data_type, kv_data_type=kv_data_type,
        )  # fmt: skip


def trtllm_fmha_v2_prefill(
    qkv, input_layout, workspace_buffer, seq_lens, max_q_len, max_kv_len, bmm1_scale, bmm2_scale, batch_size,
    cum_seq_lens_q, cum_seq_lens_kv, block_tables=None, out=None, out_dtype=None, sinks=None,
    pos_encoding_mode=None, logits_soft_cap_scale=None, mask_mode="causal", window_left=-1,
    chunked_attention_size=0, save_softmax_stats=False,
):  # fmt: skip
    """As on sm90."""
    tensors = qkv if isinstance(qkv, tuple) else (qkv,)
    require(all(tensor.is_contiguous() for tensor in (*tensors, out)), "strides follow from the shapes")
    require(mask_mode != "padding" or (window_left < 0 and not chunked_attention_size), "it must be causal")
    assert (mask_mode == "sliding_window") == (window_left >= 0)
    assert (len(seq_lens), input_layout == "CONTIGUOUS_Q_KV" or not save_softmax_stats) == (batch_size, True)
    q, k, v = tensors if len(tensors) == 3 else (*tensors[:-1], *tensors[-1].float().unbind(1))
    qs, cap = split(q.float().to(out.dtype), cum_seq_lens_q, max_q_len), logits_soft_cap_scale or 0
    if input_layout == "Q_PAGED_KV_HND":
        ks, vs = (gather(pool.transpose(1, 2), block_tables, seq_lens) for pool in (k, v))
    else:
        ks, vs = (split(tensor, cum_seq_lens_kv, max_kv_len) for tensor in (k, v))
    options = bmm1_scale, mask_mode != "padding", (window_left, -1), cap, None, chunked_attention_size
    members = zip(qs, ks, vs, strict=True)
    outs, lses = zip(*(attend(q, k, v * bmm2_scale, *options) for q, k, v in members), strict=True)
    out.copy_(torch.cat(outs))
    lse = torch.cat(lses, 1).T  # any maximum will do, with the sum that goes with it
    top = (lse - 1) / math.sqrt(q.shape[-1]) / (1 if cap else bmm1_scale)
    return (out, torch.stack([top, torch.full_like(lse, math.e)], -1)) if save_softmax_stats else out
