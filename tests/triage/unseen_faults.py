"""Forty quiet faults of one tiled attention kernel, for scoring the diagnosis.

The faults are model-written, without sight of the diagnosis, from public bug reports and general knowledge.
Each is one `bug == "name"` branch of otherwise correct code. `correct` and `correct_paged` have no fault,
and each faulty kernel is an attribute of this module under its name in `FAULTS`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from fmha_harness import kernel

INF = math.inf
ROWS = 64  # in a query block


def cdiv(a, b):
    return -(-a // b)


def tile_size(keys):
    """64 keys, or the multiple of 64 that keeps a long sequence to 16 tiles."""
    return 64 * max(1, cdiv(keys, 1024))


def split_tiles(bug, keys):
    """Each split's tiles, as slices. There is one split up to 3 tiles, and 2 to 4 beyond."""
    size = tile_size(keys)
    tiles = [slice(lo, min(lo + size, keys)) for lo in range(0, keys, size)]
    splits = min(4, max(1, len(tiles) // 2))
    each = len(tiles) // splits if bug == "split_remainder_lost" else cdiv(len(tiles), splits)
    return [tiles[n * each : (n + 1) * each] for n in range(splits)]


def visibility(bug, tile, size, s_q, lens, heads, group, causal, window, chunk_size, mask):
    """Which keys of a tile each row sees. `lens` is [batch, 1, 1, 1]."""
    i = torch.arange(s_q, device=lens.device)[:, None]
    j = torch.arange(tile.start, tile.stop, device=lens.device)
    if bug == "packed_gqa_rows":
        i = (i * group + heads[:, None, None] % group) % s_q
    shift = (lens.max() if bug == "offset_from_longest" else lens) - s_q
    p, block = i + shift, i // ROWS * ROWS
    seen = j < lens
    if causal:
        past = j <= (i if bug == "causal_top_left" else p)
        if bug == "one_masking_step":
            last_key = (block + ROWS).clamp(max=s_q) - 1 + shift
            past = past | (j // size < last_key // size)
        seen = seen & past
    left, right = window or (None, None)
    if left is not None:
        seen = seen & (j > p - left if bug == "window_left_exclusive" else j >= p - left)
        if bug == "window_first_tile":
            seen = seen & (j // size >= cdiv(block + shift - left, size))
    if right is not None and not (bug == "window_right_zero" and right == 0):
        seen = seen & (j <= p + right)
    if chunk_size:
        start = p - (i if bug == "chunks_from_first_query" else p) % chunk_size
        seen = seen & (j >= start) & (j < start + chunk_size)
    if mask is not None and not (bug == "causal_overrides_mask" and causal):
        seen = seen & (mask[:, :1] if bug == "mask_head_zero" else mask)[..., tile]
    return seen


def merge(bug, parts, sinks):
    """Combine the splits' (output, LSE) pairs and the sinks."""
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    logits = lses
    if sinks is not None:
        copies = len(parts) if bug == "sink_per_split" else 1
        logits = torch.cat((lses, sinks[:, None, None].expand(copies, *lses.shape[1:])))
    lse = (lses if bug == "lse_without_sink" else logits).logsumexp(0)
    if bug == "merge_exp2" and len(parts) > 1:
        logits = logits * math.log(2)
    weights = logits.softmax(0).masked_fill(lse == -INF, 0)[: len(parts)]
    return (weights * outs).sum(0), lse[..., 0]


def attend(bug, q, k, v, lens, scale, causal, window, chunk_size, mask, bias, softcap, slopes, sinks, dtype):
    """Online softmax over bhsd tensors, where sequence b has lens[b] keys."""
    (batch, count, s_q, d), keys = q.shape, k.shape[2]
    group, size, lens = count // k.shape[1], tile_size(keys), lens.view(-1, 1, 1, 1)
    heads = torch.arange(count, device=q.device)
    kv_head = heads % k.shape[1] if bug == "gqa_modulo" else heads // group
    p = torch.arange(s_q, device=q.device)[:, None] + lens - s_q
    q = q.float()
    if bug == "head_dim_tail" and d > 32:
        q, k = q[..., : d // 32 * 32], k[..., : d // 32 * 32]
    if bug == "scale_ignored":
        scale = d**-0.5
    if slopes is not None:
        slopes = (slopes[kv_head] if bug == "alibi_kv_head" else slopes)[:, None, None]
        slopes = slopes * math.log(2) if bug == "alibi_without_log2e" else slopes
    if bug == "bias_batch_zero" and bias is not None:
        bias = bias[:1]

    parts = []
    for tiles in split_tiles(bug, keys):
        top = q.new_full((batch, count, s_q, 1), 0.0 if bug == "max_starts_at_zero" else -INF)
        total, acc = torch.zeros_like(top), q.new_zeros(batch, count, s_q, v.shape[3])
        for tile in tiles:
            s = q @ k[:, kv_head, tile].float().mT
            s = (s.to(dtype).float() if bug == "narrow_qk" else s) * scale
            if softcap and bug != "softcap_last":
                s = softcap * torch.tanh(s / softcap)
            if slopes is not None:
                s = s - slopes * (p - torch.arange(tile.start, tile.stop, device=q.device)).abs()
            if bias is not None:
                s = s + bias[..., tile].float() * (scale if bug == "bias_scaled" else 1)
            seen = visibility(bug, tile, size, s_q, lens, heads, group, causal, window, chunk_size, mask)
            s = s.masked_fill(~seen, -1e30 if bug == "finite_mask_value" else -INF)
            if softcap and bug == "softcap_last":
                s = softcap * torch.tanh(s / softcap)
            values = v[:, kv_head, tile].float()
            if bug == "tail_scores_zero":
                pad = size - s.shape[3]
                s, values = (torch.nn.functional.pad(*x) for x in ((s, (0, pad)), (values, (0, 0, 0, pad))))

            new_top = torch.maximum(top, s.amax(3, keepdim=True))
            base = new_top if bug == "masked_tile_nan" else new_top.masked_fill(new_top == -INF, 0)
            weights, fade = (s - base).exp(), (top - base).exp()
            total = total * fade + weights.sum(3, keepdim=True)
            if bug == "lazy_rescale":
                fade = fade.masked_fill(fade > 0.5, 1)
            acc, top = acc * fade + weights @ values, new_top
            if bug == "narrow_accumulator":
                acc = acc.to(dtype).float()
        parts.append((acc / total.masked_fill(total == 0, 1), top + total.log()))

    out, lse = merge(bug, parts, sinks)
    if bug == "query_tail_unwritten" and s_q > ROWS:
        out[:, :, s_q // ROWS * ROWS :] = 0
    if bug == "lse_base_two":
        lse = lse / math.log(2)
    if bug == "lse_transposed":
        lse = lse.mT.reshape(lse.shape)
    return out.to(dtype), lse


def dense(bug=None):
    @kernel(tiles=[64], differentiable=False)
    def attention(
        q, k, v, scale, causal=False, window=None, chunk_size=None, mask=None, bias=None, softcap=None,
        alibi_slopes=None, sinks=None, return_lse=False,
    ):  # fmt: skip
        if bug == "q_assumed_contiguous" and q.numel():
            memory = q.as_strided((q.untyped_storage().nbytes() // q.element_size(),), (1,), 0)
            at = torch.arange(q.numel(), device=q.device) + q.storage_offset()
            q = memory[at % len(memory)].view(q.shape)
        lens = torch.full((len(q),), k.shape[2], device=q.device)
        features = causal, window, chunk_size, mask, bias, softcap, alibi_slopes, sinks
        out, lse = attend(bug, q, k, v, lens, scale, *features, q.dtype)
        return (out, lse) if return_lse else out

    return attention


def rotate(x, positions, cos, sin, interleaved):
    """Rotate a bshd tensor by [batch, seq] positions."""
    cos, sin = (t[positions.clamp(0, len(t) - 1)][:, :, None] for t in (cos, sin))
    half, x = cos.shape[3], x.to(torch.float32, copy=True)
    first = slice(0, 2 * half, 2) if interleaved else slice(half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    a, b = x[..., first], x[..., second]
    x[..., first], x[..., second] = a * cos - b * sin, a * sin + b * cos
    return x


def gather(bug, k, v, table, lens):
    """Each sequence's keys and values as bshd, with zeros past its length."""
    page, keys = k.shape[1], int(lens.max())
    j = torch.arange(keys, device=k.device)
    live = j < lens[:, None]
    if bug == "table_row_stride":
        width = cdiv(keys, page)
        table = table.flatten()[: len(table) * width].view(len(table), width)
    pages = table[:, j // page]
    if bug == "one_lookup_per_tile":
        first = j // tile_size(keys) * tile_size(keys) // page
        pages = table[:, first] + j // page - first
    pages = pages.clamp(0, max(len(k) - 1, 0))
    loaded = j < cdiv(lens[:, None], page) * page if bug == "v_past_length" else live
    return tuple(
        t[pages, j % page].masked_fill(~on[..., None, None], 0) for t, on in ((k, live), (v, loaded))
    )


def paged(bug=None):
    @kernel(tiles=[64], differentiable=False)
    def attention(
        q, k, v, scale, block_table, kv_lens, k_new=None, v_new=None, rotary_cos=None, rotary_sin=None,
        rotary_interleaved=False, causal=False, window=None, chunk_size=None, softcap=None,
        alibi_slopes=None, sinks=None, return_lse=False,
    ):  # fmt: skip
        dtype, s_q, page, table = q.dtype, q.shape[1], k.shape[1], block_table.long()
        lens = kv_lens.long() + (0 if k_new is None else s_q)
        p = lens[:, None] - s_q + torch.arange(s_q, device=q.device)
        rotary = rotary_cos is not None and len(rotary_cos) > 0
        turn = partial(rotate, cos=rotary_cos, sin=rotary_sin, interleaved=rotary_interleaved)
        if bug == "interleaved_ignored":
            turn = partial(turn, interleaved=False)
        if rotary:
            q = turn(q, p[:, :1].expand_as(p) if bug == "rotary_one_position" else p)
        if k_new is not None:
            pages = table.gather(1, (p[:, :1].expand_as(p) if bug == "append_wraps_page" else p) // page)
            k[pages, p % page] = (turn(k_new, p) if rotary else k_new).to(k.dtype)
            v[pages, p % page] = v_new
        if bug == "append_length_stale":
            lens = kv_lens.long()
        k, v = gather(bug, k, v, table, lens)
        if rotary and k_new is None:
            k = turn(k, torch.arange(k.shape[1], device=k.device)[None])
        features = causal, window, chunk_size, None, None, softcap, alibi_slopes, sinks
        out, lse = attend(bug, *(t.transpose(1, 2) for t in (q, k, v)), lens, scale, *features, dtype)
        out = out.transpose(1, 2).contiguous()
        return (out, lse) if return_lse else out

    return attention


class Fault(NamedTuple):
    kernel: Callable[[], Callable]
    truth: str


DENSE = {
    # Masks
    "causal_top_left": "The causal mask is j <= i, aligned top-left instead of bottom-right.",
    "one_masking_step": "The causal mask is applied only on the last key tile that a 64-row query block "
    "visits, so rows see future keys where the diagonal crosses the tile before it.",
    "window_left_exclusive": "The window's left bound is exclusive, so its oldest key is hidden.",
    "window_right_zero": "A right window bound of 0 is taken for no bound, so rows see the whole future.",
    "window_first_tile": "The first key tile of a query block's window is found by rounding up, so the "
    "window's keys in a partly covered first tile are skipped.",
    "chunks_from_first_query": "Chunks are counted from the first query's position instead of from key 0.",
    "causal_overrides_mask": "The boolean mask is ignored when causal is on.",
    "mask_head_zero": "Every head uses head 0's boolean mask.",
    "finite_mask_value": "Hidden scores are -1e30 instead of -inf, so an empty row gives the mean of V.",
    # Tiles and tails
    "tail_scores_zero": "The padding of a partial last key tile is not masked, so its zero keys score 0 and "
    "add to the softmax denominator.",
    "query_tail_unwritten": "The number of 64-row query blocks is rounded down (to at least 1), so the "
    "output rows of a partial last block stay zero.",
    "head_dim_tail": "For head sizes above 32, q.k leaves out the channels past the last multiple of 32.",
    # Heads, batches and strides
    "gqa_modulo": "Query head h reads KV head h % kv_heads instead of h // group.",
    "alibi_kv_head": "The ALiBi slope is indexed by the KV head instead of the query head.",
    "bias_batch_zero": "Every sequence uses the bias of batch entry 0.",
    "q_assumed_contiguous": "q's strides are ignored, and its memory is read as if it were contiguous.",
    # Scale and score modifiers
    "scale_ignored": "The scale argument is ignored, and d ** -0.5 is always used.",
    "softcap_last": "The softcap is applied after ALiBi, bias and masking, so hidden keys score -softcap and "
    "get weight.",
    "bias_scaled": "The bias is multiplied by the softmax scale, as if added before scaling.",
    "alibi_without_log2e": "The ALiBi term misses the log2(e) of a base-2 softmax, so the slopes are in "
    "effect multiplied by ln 2.",
    # Online softmax and splits
    "max_starts_at_zero": "The running maximum starts at 0 instead of -inf, so rows whose scores are all "
    "very negative underflow to zero.",
    "masked_tile_nan": "A running maximum of -inf is not guarded, so a row is NaN if it sees no key in the "
    "first tile of a split.",
    "lazy_rescale": "When the running maximum rises by less than ln 2, the denominator is rescaled but the "
    "output accumulator is not.",
    "split_remainder_lost": "Tiles per KV split are rounded down, so the last key tiles are dropped when the "
    "splits do not divide the tile count.",
    "merge_exp2": "KV splits are merged with weights from exp2 of their natural-log LSEs, instead of exp.",
    "sink_per_split": "The sink is added to the denominator once for each KV split instead of once in all.",
    # LSE
    "lse_base_two": "The LSE is returned in base 2 instead of as a natural log.",
    "lse_without_sink": "The LSE leaves out the sink, though the output includes it.",
    "lse_transposed": "The LSE is written in [batch, seq, heads] order into its [batch, heads, seq] buffer.",
    # Precision
    "narrow_qk": "The unscaled q.k product is rounded to the 16-bit input type.",
    "narrow_accumulator": "The unnormalised output accumulator is rounded to the 16-bit input type after "
    "each key tile.",
}
PAGED = {
    "offset_from_longest": "The causal, window and chunk masks place the queries by the batch's longest KV "
    "length instead of each sequence's own.",
    "packed_gqa_rows": "A group's heads are packed into rows token by token, but the masks recover the token "
    "as row % s_q instead of row // group, so they use another query's position.",
    "one_lookup_per_tile": "The block table is read once for each key tile, and the tile's other pages are "
    "assumed to follow that page in the pool.",
    "table_row_stride": "The block table's row stride is taken as the longest sequence's page count instead "
    "of the table's width, so later sequences read the wrong pages.",
    "v_past_length": "V is loaded past the sequence's length to the end of its last page, so NaN or inf in "
    "unused slots spreads through weights of zero.",
    "append_wraps_page": "All appended tokens go to the first new token's page, so those that cross a page "
    "boundary wrap round and overwrite its start.",
    "append_length_stale": "The new keys and values are written to the cache, but attention uses the length "
    "from before the append.",
    "rotary_one_position": "Every query row is rotated by the first query's position instead of its own.",
    "interleaved_ignored": "rotary_interleaved is ignored, and channels are always paired as (c, c + r / 2).",
}
FAULTS: dict[str, Fault] = {
    name: Fault(partial(factory, name), truth)
    for factory, truths in ((dense, DENSE), (paged, PAGED))
    for name, truth in truths.items()
}
correct, correct_paged = dense(), paged()


def __getattr__(name):
    if name not in FAULTS:
        raise AttributeError(name)
    return FAULTS[name].kernel()
