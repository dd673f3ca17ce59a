"""A hand-written backward pass and dropout, with a switch for each fault and each freedom."""

import math
import random

import torch
from zoo_kernel import LOG2E, Attention, as_if_contiguous, one_more_row

from fmha_harness import kernel


class Dropout:
    """The factor on each weight, from a seed."""

    def __init__(self, on):
        self.on, self.own = on, torch.Generator().manual_seed(1)

    def seed(self, given):
        if self.on("ignores_the_seed"):
            return int(torch.randint(2**31, (), generator=self.own))
        if self.on("constant_seed"):
            return 7
        if self.on("generator_not_advanced"):
            return torch.initial_seed()
        return int(torch.randint(2**31, ())) if given is None else given

    def factors(self, seed, shape, rate, dtype):
        on, (_, heads, _, keys) = self.on, shape
        draws = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
        if on("heads_share_a_mask"):
            draws = draws[:, :1].expand(shape)
        if on("sequences_share_a_mask"):
            draws = draws[:1].expand(shape)
        if on("mask_repeats_each_tile"):
            draws = draws[..., torch.arange(keys) % 128]
        if on("heads_are_one_draw_apart"):
            draws = torch.stack([draws[:, 0].roll(-head, -1) for head in range(heads)], 1)
        keep = draws < (rate if on("keeps_at_the_drop_rate") else 1 - rate - 0.02 * on("rate_slightly_high"))
        if on("compares_bytes"):
            keep = (draws * 256).floor() <= math.floor(255 * (1 - rate))
        factor = torch.tensor(1 if on("kept_weights_not_scaled") else 1 / (1 - rate))
        return keep * (factor.to(dtype).float() if on("rounds_the_factor") else factor)


class Training(torch.autograd.Function):
    """Dense tensors, as [batch, heads, length, dim]."""

    @staticmethod
    def forward(ctx, q, k, v, sinks, attend, scale, masks, softcap, slopes, rate, seed):
        on, dtype = attend.on, q.dtype
        wide_q, wide_k, wide_v = attend.load(q, k, v)
        visible = attend.visible(q.shape[2], k.shape[2], *masks)
        scores = attend.scores(wide_q, wide_k, dtype, scale, softcap, slopes, visible)
        column = None if sinks is None else sinks[:, None, None]
        out, lse = attend.online(scores, wide_v, dtype, column)
        if rate:
            seed = attend.dropout.seed(seed)
            weights = scores.softmax(-1).nan_to_num(0) * (scores.logsumexp(-1, True) - lse).exp().nan_to_num(
                0
            )
            weights = attend.rounded(weights, dtype) * attend.dropout.factors(seed, scores.shape, rate, dtype)
            if on("renormalises_after_dropout"):
                weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
            out = attend.rounded(weights, dtype) @ wide_v
        result = out.to(dtype)
        ctx.save_for_backward(q, k, v, out if on("keeps_wide_output") else result, lse)
        ctx.rest = attend, scale, masks, softcap, slopes, rate, seed, column
        return result

    @staticmethod
    def backward(ctx, d_out):
        return *Backward(*ctx.rest)(*ctx.saved_tensors, d_out), *[None] * 7


class Backward:
    def __init__(self, attend, scale, masks, softcap, slopes, rate, seed, sinks):
        self.attend, self.on = attend, attend.on
        self.scale, self.masks, self.softcap, self.slopes = scale, masks, softcap, slopes
        self.rate, self.seed, self.sinks = rate, seed, sinks

    def __call__(self, q, k, v, out, lse, d_out):
        on, scale, self.dtype, kv_heads = self.on, self.scale, q.dtype, k.shape[1]
        d_out = self.load(d_out)
        q, k, v = self.attend.load(q, k, v)
        if on("lse_saved_in_16_bits"):
            lse = self.narrow(lse)
        p, slope = self.weights(q, k, lse)
        keep = self.keep(p.shape)
        dp = d_out @ v.mT * (1 if on("dp_ignores_the_mask") else keep)
        dp = self.narrow(dp) if on("rounds_dp") else dp
        delta = self.delta(d_out, out.float(), p, dp)
        ds = (self.narrow(p) if on("ds_from_rounded_weights") else p) * (dp - delta) * slope
        dv = self.summed(self.rounded(p * (1 if on("dv_ignores_the_mask") else keep)).mT, d_out)
        if on("scales_ds_first"):
            ds, scale = ds * scale, 1
        ds = self.rounded(ds)
        if on("ds_through_fp16"):
            ds = ds.half().float()
        if on("rounds_scaled_k"):
            dq = self.summed(ds, self.narrow(k * (scale * LOG2E))) / LOG2E
        else:
            dq = self.summed(ds, k) * scale
        if on("last_query_tile_skipped") and q.shape[2] > 128:
            ds = ds * (torch.arange(q.shape[2]) < q.shape[2] // 64 * 64)[:, None]
        dk = self.summed(ds.mT, q) * (1 if on("dk_not_scaled") else scale)
        grads = self.store(dq, self.over_heads(dk, kv_heads), self.over_heads(dv, kv_heads), lse, p)
        return *grads, self.d_sinks(lse, delta)

    def narrow(self, x):
        return x.to(self.dtype).float()

    def rounded(self, x):
        return x if self.on("keeps_weights") else self.narrow(x)

    def load(self, d_out):
        on, cache = self.on, self.attend.cache
        if on("ignores_do_strides"):
            d_out = as_if_contiguous(d_out)
        if on("writes_past_do") and d_out.shape[2] % 64:
            one_more_row(d_out)[-1, -1, -1] = 0
        if on("caches_do_by_address"):
            if cache.get("tensor") is not d_out:
                cache.update(tensor=d_out, values=d_out.clone())
            d_out = cache["values"]
        wide = d_out.to(torch.float32, copy=True)
        if on("uses_do_as_scratch"):
            d_out.zero_()
        return wide

    def weights(self, q, k, lse):
        """P again, from the LSE, and the softcap's derivative."""
        on, attend, (causal, window, *others) = self.on, self.attend, self.masks
        queries, keys, scale = q.shape[2], k.shape[2], self.scale
        if on("backward_window_too_wide") and window and window[0] is not None:
            window = (window[0] + 1, window[1])
        visible = attend.visible(
            queries, keys, causal and not on("backward_causal_top_left"), window, *others
        )
        if causal and on("backward_causal_top_left"):
            visible = visible & torch.ones(queries, keys, dtype=torch.bool).tril()
        everything, slopes = torch.tensor(True), None if on("backward_without_alibi") else self.slopes
        if on("rounds_scaled_k"):
            k, scale = self.narrow(k * (scale * LOG2E)), 1 / LOG2E
        scores = attend.scores(q, k, self.dtype, scale, self.softcap, slopes, everything)
        slope = 1
        if self.softcap and not on("softcap_not_differentiated"):
            capped = attend.scores(q, k, self.dtype, scale, self.softcap, None, everything)
            slope = 1 - (capped / self.softcap) ** 2
        if on("empty_rows_give_nan"):
            return (scores.masked_fill(~visible, -math.inf) - lse).exp(), slope
        lse = lse.masked_fill(lse == -math.inf, math.inf)
        p = (scores - lse).exp()
        p = p * visible if on("masks_by_multiplying") else p.masked_fill(~visible, 0)
        if on("padded_keys_overflow") and keys % 64:
            p = p + 0 * (-lse).exp()
        return p + 1e-7 * ~visible if on("hidden_keys_leak") else p, slope

    def keep(self, shape):
        if not self.rate:
            return 1
        on, dropout = self.on, self.attend.dropout
        seed = dropout.seed(None) if on("backward_draws_again") else self.seed
        keep = dropout.factors(seed, shape, self.rate, self.dtype)
        if on("backward_mask_wraps"):
            keep = keep.flatten()[torch.arange(keep.numel()) % 65536].view(shape)
        return keep * (1 - self.rate) if on("backward_factor_missing") else keep

    def delta(self, d_out, out, p, dp):
        if self.on("delta_from_weights"):
            return (p * dp).sum(-1, keepdim=True)
        used = 128 if self.on("delta_of_128_channels") else None
        return (d_out * out)[..., :used].sum(-1, keepdim=True) * (not self.on("delta_left_out"))

    def summed(self, left, right):
        """A product, a tile of the summed axis at a time."""
        tile = 16 if self.on("gradients_summed_in_16_bits") else self.attend.tile
        starts = list(range(0, left.shape[-1], tile))
        if self.on("sums_in_any_order"):
            self.attend.order.shuffle(starts)
        total = left.new_zeros(*left.shape[:-1], right.shape[-1])
        for at in starts:
            total += left[..., at : at + tile] @ right[..., at : at + tile, :]
            total = self.narrow(total) if self.on("gradients_summed_in_16_bits") else total
        return total

    def over_heads(self, gradient, kv_heads):
        on = self.on
        if on("group_gradients_cycled"):
            return gradient.unflatten(1, (-1, kv_heads)).sum(1)
        each = gradient.unflatten(1, (kv_heads, -1))
        if on("group_overwrites"):
            return each[:, :, -1]
        each = self.narrow(each) if on("rounds_each_head") else each
        return each.mean(2) if on("group_is_averaged") else each.sum(2)

    def store(self, dq, dk, dv, lse, p):
        on, cache = self.on, self.attend.cache
        if on("dq_buffer_not_cleared"):
            dq = cache[dq.shape] = dq + cache.get(dq.shape, 0)
        if on("keys_without_queries_unwritten") and not dq.shape[2]:
            dk = torch.empty_like(dk)
        if on("unseen_keys_unwritten") and dv.shape[1] == p.shape[1]:
            dv = dv.where(p.any(2)[..., None] | (not dq.shape[2]), torch.empty_like(dv))
        return [gradient.to(self.dtype) for gradient in (dq, dk, dv)]

    def d_sinks(self, lse, delta):
        if self.sinks is None or self.on("sinks_get_no_gradient"):
            return None
        each = -(self.sinks - lse).exp() * delta
        return (each[:1] if self.on("sinks_gradient_of_first_sequence") else each).sum((0, 2, 3))


def training(*switches, tile=64, layout="bhsd", **declared):
    """With `takes_a_seed`, its mask comes from `dropout_seed`; otherwise from torch's generator."""
    attend = Attention(switches, tile)
    attend.dropout, attend.order = Dropout(attend.on), random.Random(0)
    declare = kernel(precisions=("fp16_fp32", "bf16", "fp32"), devices="cpu", layout=layout, **declared)

    def seeded(
        q, k, v, scale, causal=False, window=None, chunk_size=None, mask=None, softcap=None,
        alibi_slopes=None, sinks=None, dropout_p=0.0, dropout_seed=None,
    ):  # fmt: skip
        tensors = [t.transpose(1, 2) if layout == "bshd" else t for t in (q, k, v)]
        rest = (causal, window, chunk_size, mask), softcap, alibi_slopes, dropout_p, dropout_seed
        out = Training.apply(*tensors, sinks, attend, scale, *rest)
        return out.transpose(1, 2) if layout == "bshd" else out

    def unseeded(
        q, k, v, scale, causal=False, window=None, chunk_size=None, mask=None, softcap=None,
        alibi_slopes=None, sinks=None, dropout_p=0.0,
    ):  # fmt: skip
        return seeded(
            q, k, v, scale, causal, window, chunk_size, mask, softcap, alibi_slopes, sinks, dropout_p
        )

    def packed(q, k, v, scale, cu_seqlens_q, cu_seqlens_kv, causal=False, sinks=None, dropout_p=0.0):
        starts = (cu_seqlens_q, cu_seqlens_kv, cu_seqlens_kv)
        split = [
            t.transpose(0, 1)[None].split(at.diff().tolist(), 2)
            for t, at in zip((q, k, v), starts, strict=True)
        ]
        outs = [
            seeded(*one, scale, causal, sinks=sinks, dropout_p=dropout_p) for one in zip(*split, strict=True)
        ]
        return torch.cat(outs, 2)[0].transpose(0, 1)

    return declare(packed if layout == "thd" else seeded if attend.on("takes_a_seed") else unseeded)
