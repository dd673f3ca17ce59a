"""One tiled attention kernel, with a switch for each planted fault and each freedom of a correct kernel."""

import math

import torch

from fmha_harness import kernel

LOG2E = math.log2(math.e)
DECLARED = {"precisions": ("fp16_fp32", "bf16", "fp32"), "devices": "cpu", "propagates_nan": True}


def truncate(x, dtype):
    rounded = x.to(dtype)
    return torch.where(rounded.abs() > x.abs(), rounded.nextafter(torch.zeros_like(rounded)), rounded)


def as_tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def as_if_contiguous(x):
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


def one_more_row(x):
    return x.as_strided((*x.shape[:-2], x.shape[-2] + 1, x.shape[-1]), x.stride())


def wrap_int32(offset):
    return (offset + 2**31) % 2**32 - 2**31


class Attention:
    """Dense tensors, as [batch, heads, length, dim]. `on("name")` says whether a switch is set."""

    def __init__(self, switches, tile):
        self.on, self.tile = switches.count, tile
        self.calls, self.cache = 0, {}

    def __call__(self, q, k, v, scale, causal, window, chunk_size, mask, softcap, alibi_slopes, sinks):
        on, dtype = self.on, q.dtype
        q, k, v = self.load(q, k, v)
        if on("default_scale"):
            scale = q.shape[-1] ** -0.5
        if on("scale_in_16_bits"):
            scale = float(torch.tensor(scale).to(dtype))
        visible = self.visible(q.shape[2], k.shape[2], causal, window, chunk_size, mask)
        if on("clears_unseen_keys") and not on("reads_hidden_values"):
            v = v.masked_fill(~visible.any(-2)[..., None], 0)
        scores = self.scores(q, k, dtype, scale, softcap, alibi_slopes, visible)
        if on("padded_keys_count"):
            padding = -k.shape[2] % self.tile
            scores, v = (
                torch.nn.functional.pad(scores, (0, padding)),
                torch.nn.functional.pad(v, (0, 0, 0, padding)),
            )
        if sinks is not None:
            sinks = sinks[:, None, None] * (scale if on("sink_is_scaled") else 1)
        if on("normalises_first"):
            out, lse = self.two_passes(scores, v, dtype, sinks)
        elif on("splits_keys"):
            out, lse = self.split(scores, v, dtype, sinks)
        else:
            out, lse = self.online(scores, v, dtype, sinks)
        if on("empty_row_is_the_mean") and v.shape[2]:
            out = torch.where(visible.any(-1, keepdim=True), out, v.mean(2, keepdim=True))
        return self.store(out, dtype), self.store_lse(lse[..., 0], dtype)

    def load(self, q, k, v):
        on, heads, kv_heads = self.on, q.shape[1], k.shape[1]
        self.calls += 1
        if on("divides_by_key_count"):
            _ = 1 // k.shape[2]
        if on("ignores_q_strides") and q.shape[2] <= 8:
            q = as_if_contiguous(q)
        if on("converts_layout_only_once"):
            key = (k.shape, k.stride())
            k, self.cache[key] = as_if_contiguous(k) if key in self.cache else k, True
        if on("caches_k_by_address"):
            if self.cache.get("tensor") is not k:
                self.cache = {"tensor": k, "values": k.clone()}
            k = self.cache["values"]
        if on("batch_offset_in_32_bits"):
            k = k[[b if wrap_int32(b * k.stride(0)) == b * k.stride(0) else 0 for b in range(len(k))]]
        if on("reads_past_v") and v.shape[2] % self.tile:
            v = v + 0 * one_more_row(v)[:, :, -1:]
        if on("bf16_through_fp16") and q.dtype == torch.bfloat16:
            q, k, v = q.half(), k.half(), v.half()
        head = torch.arange(heads)
        head = head % kv_heads if on("kv_heads_cycled") else head // (heads // kv_heads)
        if on("group_is_a_shift"):
            head = (torch.arange(heads) >> (heads // kv_heads).bit_length() - 1).clamp(max=kv_heads - 1)
        q, k, v = q.float(), k.float(), v.float()
        if heads != kv_heads:
            k, v = k.index_select(1, head), v.index_select(1, head)
        if on("batch_shares_v"):
            v = v[:1]
        if on("only_128_channels") or on("channels_in_sixteens"):
            used = 128 if on("only_128_channels") else q.shape[-1] // 16 * 16
            q = q * (torch.arange(q.shape[-1]) < used)
        return (as_tf32(q), as_tf32(k), v) if on("tf32") else (q, k, v)

    def visible(self, queries, keys, causal, window, chunk_size, mask):
        on = self.on
        i, j = torch.arange(queries)[:, None], torch.arange(keys)
        p = i + keys - queries
        visible = torch.ones(queries, keys, dtype=torch.bool)
        if causal and not (on("causal_off_for_few_queries") and queries <= 4):
            ahead = on("causal_sees_next_key") or (on("causal_slips_on_long_keys") and keys > 2048)
            visible &= j <= (i if on("causal_top_left") else p) + ahead - on("causal_hides_own_key")
        left, right = window or (None, None)
        if left is not None:
            if on("large_window_exhausts_memory") and min(left, keys) > 32768:
                raise RuntimeError("too much shared memory requested")
            first = (
                (i if on("window_top_left") else p) - left - on("window_too_wide") + on("window_too_narrow")
            )
            if on("large_window_skips_edge_tile") and left > 256:
                first = -(-first // self.tile) * self.tile
            visible &= j >= first
        if right is not None and not (on("window_right_ignored") and not causal):
            visible &= j <= p + right
        if chunk_size:
            visible &= j // chunk_size == (i if on("chunks_top_left") else p) // chunk_size
        if on("last_partial_tile_dropped") and keys > self.tile:
            visible &= j < keys // self.tile * self.tile
        if on("key_index_in_16_bits"):
            visible &= j < 65536
        if mask is None:
            return visible
        if on("small_mask_taken_as_causal") and queries <= 8:
            return visible & (j <= p)
        if on("mask_rows_offset") and queries:
            mask = mask.roll(keys - queries, 2)
        return visible & (mask[:, :1] if on("mask_of_first_head") else mask)

    def scores(self, q, k, dtype, scale, softcap, slopes, visible):
        on = self.on
        if on("rounds_scaled_q") or on("rounds_scaled_q_in_base_2"):
            base = LOG2E if on("rounds_scaled_q_in_base_2") else 1
            s = (q * (scale * base)).to(dtype).float() @ k.mT / base
        elif on("scales_q_in_fp32"):
            s = q * scale @ k.mT
        else:
            s = q @ k.mT
            s = (s.to(dtype).float() if on("scores_in_16_bits") else s) * scale
        bias = 0
        if slopes is not None:
            (heads, queries), keys = q.shape[1:3], k.shape[2]
            if on("alibi_slopes_recomputed"):
                slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
            distance = torch.arange(queries)[:, None] - torch.arange(keys)
            distance += 0 if on("alibi_top_left") else keys - queries
            bias = -slopes[:, None, None] * (distance if on("alibi_signed") else distance.abs())
        if on("softcap_after_alibi"):
            s, bias = s + bias, 0
        if softcap and on("softcap_after_mask"):
            return softcap * torch.tanh(s.masked_fill(~visible, -math.inf) / softcap) + bias
        if softcap and on("tanh_overflows"):
            s = softcap * torch.expm1(2 * s / softcap) / (torch.exp(2 * s / softcap) + 1)
        elif softcap and on("tanh_from_exp"):
            s = softcap * (1 - 2 / (torch.exp(2 * s / softcap) + 1))
        elif softcap:
            cap = softcap * (scale if on("softcap_before_scale") else 1)
            s = cap * torch.tanh(s / cap)
        s = s + bias
        self.unmasked = s
        if on("mask_adds_minus_10000"):
            return torch.where(visible.any(-1, keepdim=True), s - 1e4 * ~visible, -math.inf)
        return s.masked_fill(~visible, -math.inf)

    def exp(self, x, dtype):
        x = x.to(dtype).float() if self.on("exponent_in_16_bits") else x
        if self.on("log2e_to_three_digits"):
            return torch.exp2(x * 1.44)
        return torch.exp2(x * LOG2E) if self.on("rounds_scaled_q_in_base_2") else torch.exp(x)

    def rounded(self, weights, dtype):
        if self.on("truncates_weights"):
            return truncate(weights, dtype).float()
        return weights if self.on("keeps_weights") else weights.to(dtype).float()

    def online(self, scores, v, dtype, sinks):
        on = self.on
        start = 0.0 if on("max_starts_at_zero") else -5e4 if on("max_starts_at_minus_50000") else -math.inf
        top = torch.full((*scores.shape[:-1], 1), start)
        total, out = torch.zeros_like(top), torch.zeros(*scores.shape[:-1], v.shape[-1])
        if sinks is not None and on("starts_from_sink"):
            top, total, sinks = sinks.expand_as(top), total + 1, None
        tiles = [slice(at, at + self.tile) for at in range(0, scores.shape[-1], self.tile)]
        for keys in reversed(tiles) if on("runs_backwards") else tiles:
            s = scores[..., keys]
            new = top.maximum(
                (self.unmasked[..., keys] if on("max_before_mask") else s).amax(-1, keepdim=True)
            )
            if on("no_max"):
                new = torch.zeros_like(new)
            if on("rescales_lazily") or on("rescales_too_lazily"):
                new = torch.where(new - top <= (5.5 if on("rescales_lazily") else 20), top, new)
            safe = new if on("hidden_first_tile_is_nan") else new.masked_fill(new == -math.inf, 0)
            factor, weights = self.exp(top - safe, dtype), self.exp(s - safe, dtype)
            rounded = self.rounded(weights, dtype)
            summed = (rounded if on("sums_rounded_weights") else weights).sum(-1, keepdim=True)
            total = total * (1 if on("sum_not_rescaled") else factor) + summed
            out, top = out * factor + rounded @ v[:, :, keys], new
            if on("accumulates_in_16_bits"):
                out = out.to(dtype).float()
            if on("sums_in_16_bits"):
                total = total.to(dtype).float()
        without_sink = top + total.log()
        if sinks is not None:
            new = top.maximum(sinks)
            out, total, top = out * (top - new).exp(), total * (top - new).exp() + (sinks - new).exp(), new
        out = out / (total if on("empty_row_is_nan") else total.masked_fill(total == 0, 1))
        return out, without_sink if on("lse_without_sink") else top + total.log()

    def two_passes(self, scores, v, dtype, sinks):
        logits = scores if sinks is None else torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
        lse = logits.logsumexp(-1, keepdim=True)
        weights = logits.softmax(-1).masked_fill(lse == -math.inf, 0)[..., : scores.shape[-1]]
        return self.rounded(weights, dtype) @ v, lse

    def split(self, scores, v, dtype, sinks):
        each = self.on("sink_in_every_split")
        parts = zip(scores.tensor_split(3, -1), v.tensor_split(3, 2), strict=True)
        results = [
            self.online(s, values, dtype, sinks if each or not i else None)
            for i, (s, values) in enumerate(parts)
        ]
        lse = torch.stack([lse for _, lse in results]).logsumexp(0)
        safe = lse if self.on("empty_splits_merge_to_nan") else lse.masked_fill(lse == -math.inf, 0)
        if self.on("splits_merge_without_max"):
            safe = sum(part.exp() for _, part in results).log().masked_fill(lse == -math.inf, 0)
        return sum(out * (part - safe).exp() for out, part in results), lse

    def store(self, out, dtype):
        on = self.on
        if on("nan_becomes_zero"):
            out = out.nan_to_num(0)
        if on("flushes_small_outputs"):
            out = out * (out.abs() >= 2**-14)
        if on("last_channel_zero"):
            out = out * (torch.arange(out.shape[-1]) < out.shape[-1] - 1)
        if on("varies_between_calls"):
            out = out * (1 + 2**-22 * (self.calls % 2))
        return truncate(out, dtype) if on("truncates_output") else out.to(dtype)

    def store_lse(self, lse, dtype):
        if self.on("empty_lse_is_plus_inf"):
            return lse.masked_fill(lse == -math.inf, math.inf)
        if self.on("lse_in_16_bits"):
            return lse.to(dtype).float()
        return lse * LOG2E if self.on("lse_in_base_2") else lse


def dense(*switches, tile=64, layout="bhsd"):
    attend = Attention(switches, tile)
    on = attend.on

    @kernel(**DECLARED, layout=layout, ignores_masked_nan=on("clears_unseen_keys"))
    def attention(
        q, k, v, scale, causal=False, window=None, chunk_size=None, mask=None, softcap=None,
        alibi_slopes=None, sinks=None, out=None, return_lse=False,
    ):  # fmt: skip
        if on("scales_q_in_place"):
            q, scale = q.mul_(0.5), scale * 2
        tensors = [t.transpose(1, 2) if layout == "bshd" else t for t in (q, k, v)]
        result, lse = attend(*tensors, scale, causal, window, chunk_size, mask, softcap, alibi_slopes, sinks)
        result = result.transpose(1, 2) if layout == "bshd" else result
        if out is None:
            out = torch.empty_like(result)
        if on("adds_to_out"):
            out.add_(result)
        elif on("leaves_empty_rows_unwritten"):
            out.copy_(torch.where(lse[..., None] == -math.inf, out, result))
        elif on("v_staged_with_d"):
            out.copy_(result.roll(q.shape[-1] - v.shape[-1], -1))
        else:
            out.copy_(result)
        if on("writes_past_out") and out.storage_offset() and out.shape[2] % tile:
            one_more_row(out)[-1, -1, -1] = 0
        return (out, lse) if return_lse else out

    return attention


def packed(*switches, tile=64, layout="thd"):
    """Queries as [tokens, heads, dim]; keys and values likewise, or in pages."""
    attend = Attention(switches, tile)
    on = attend.on

    def from_pages(pool, pages, length):
        size = pool.shape[1]
        if on("reads_past_the_table") and length:
            pages = pages.as_strided((-(-length // tile) * tile // size + 1,), (1,))
            if (pages < 0).any():
                raise RuntimeError("page index out of range")
        pages = pages[: -(-length // size)].long()
        if on("assumes_pages_in_order") and length:
            pages = (pages[0] + torch.arange(len(pages))) % len(pool)
        if on("page_offset_in_32_bits"):
            pages = wrap_int32(pages * pool.stride(0)).abs() // pool.stride(0) % (2**31 // pool.stride(0))
        tokens = pool[pages].flatten(0, 1)
        return tokens[:length] + ((0 * tokens[length:]).sum() if on("reads_unused_slots") else 0)

    @kernel(**DECLARED, layout=layout, ignores_masked_nan=on("clears_unseen_keys"))
    def attention(
        q, k, v, scale, cu_seqlens_q, cu_seqlens_kv=None, block_table=None, kv_lens=None, causal=False,
        window=None, mask=None, sinks=None, return_lse=False,
    ):  # fmt: skip
        out, lse = q.new_zeros(*q.shape[:2], v.shape[-1]), torch.zeros(q.shape[1], len(q))
        for b in range(len(cu_seqlens_q) - 1):
            rows = slice(*cu_seqlens_q[b : b + 2].tolist())
            if block_table is None:
                keys, values = (t[slice(*cu_seqlens_kv[b : b + 2].tolist())] for t in (k, v))
            else:
                keys, values = (from_pages(t, block_table[b], int(kv_lens[b])) for t in (k, v))
            if on("stops_at_an_empty_sequence") and rows.start == rows.stop:
                break
            if on("assumes_equal_tile_counts"):
                most = -(-len(q) // (len(cu_seqlens_q) - 1) // tile) * tile
                rows = slice(rows.start, min(rows.stop, rows.start + most))
            own_mask = None if mask is None else mask[b : b + 1, :, : rows.stop - rows.start, : len(keys)]
            reach = window
            if on("window_uses_capacity") and window and window[0] is not None:
                reach = (window[0] - block_table.shape[1] * k.shape[1] + len(keys), window[1])
            tensors = (t.transpose(0, 1)[None] for t in (q[rows], keys, values))
            result, sums = attend(*tensors, scale, causal, reach, None, own_mask, None, None, sinks)
            out[rows], lse[:, rows] = result[0].transpose(0, 1), sums[0]
        return (out, lse) if return_lse else out

    return attention
