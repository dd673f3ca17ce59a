"""Forty quiet faults of attention kernels, on which to score the diagnosis.

The faults are model-written without sight of the diagnosis, from public bug reports and general knowledge.
Each is one `bug == "name"` branch of an otherwise correct kernel, and gives a wrong result without raising.

`correct` is a dense kernel and `correct_paged` a serving one. Both walk the keys in tiles with an online
softmax in fp32, and split more than 256 keys into parts that they merge. The module's attribute with a
fault's name is the kernel with that fault.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from fmha_harness import kernel

INF = math.inf
ROW_TILE = 64
KEY_TILE = 64
MAX_TILES = 16
SPLIT_ABOVE = 256
SPLITS = 4


def _key_tile(s_kv):
    """The tile size: 64, or the least multiple of it that covers the keys in 16 tiles."""
    return KEY_TILE * max(1, math.ceil(s_kv / (KEY_TILE * MAX_TILES)))


def _splits(bug, s_kv):
    """For each split, the first and one past the last key of each of its tiles."""
    size = _key_tile(s_kv)
    tiles = [(start, min(start + size, s_kv)) for start in range(0, s_kv, size)]
    if s_kv <= SPLIT_ABOVE:
        return [tiles]
    each = math.ceil(len(tiles) / SPLITS)
    if bug == "split_remainder_dropped":
        each = len(tiles) // SPLITS
    return [tiles[n * each : (n + 1) * each] for n in range(SPLITS)]


def _shift(top):
    """What to subtract from scores: their maximum, or 0 where there is none yet."""
    return top.masked_fill(top == -INF, 0.0)


def _online(bug, tiles, load, q, dv):
    """One split's running maximum, denominator and unnormalised output."""
    top = q.new_full((*q.shape[:3], 1), -INF)
    if bug == "max_starts_at_zero":
        top = torch.zeros_like(top)
    total = torch.zeros_like(top)
    acc = q.new_zeros((*q.shape[:3], dv))
    for start, stop in tiles:
        scores, values = load(start, stop)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        shift = _shift(new_top)
        if bug == "hidden_first_tile_nan":
            shift = new_top
        weights = (scores - shift).exp()
        decay = (top - shift).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        if bug == "lazy_rescale_skips_output":
            decay = decay.masked_fill(decay > 0.5, 1.0)
        acc = acc * decay + weights @ values
        if bug == "half_accumulator":
            acc = acc.half().float()
        top = new_top
    return top, total, acc


def _attend(bug, q, s_kv, dv, load, sinks):
    """The fp32 output and LSE. `load(start, stop)` gives a tile's masked scores and its values."""
    parts = [_online(bug, tiles, load, q, dv) for tiles in _splits(bug, s_kv)]
    tops, totals, accs = (torch.stack(column) for column in zip(*parts, strict=True))
    top = tops.amax(0)
    if sinks is not None:
        sinks = sinks.float()[:, None, None]
        top = torch.maximum(top, sinks)
    shift = _shift(top)
    shares = (tops - shift).exp()
    if bug == "empty_split_nan" and len(parts) > 1:
        accs = accs / totals * totals
    total = of_keys = (totals * shares).sum(0)
    if sinks is not None:
        sink = (sinks - shift).exp()
        if bug == "sink_in_every_split":
            sink = sink * len(parts)
        total = total + sink
    out = (accs * shares).sum(0) / total.masked_fill(total == 0, 1.0)
    lse = shift + total.log()
    if bug == "lse_without_sink":
        lse = shift + of_keys.log()
    if bug == "lse_in_base_two":
        lse = lse * math.log2(math.e)
    if bug == "empty_lse_positive":
        lse = lse.masked_fill(total == 0, INF)
    return out, lse.squeeze(-1)


def _band(bug, p, j, causal, window):
    """Which keys `j` the causal mask and the window leave to the positions `p`."""
    left, right = (None, None) if window is None else window
    if bug == "window_one_too_narrow" and left is not None:
        left -= 1
    if bug == "window_right_dropped":
        right = None
    if bug == "window_zero_is_open":
        left, right = left or None, right or None
    ahead = j - p
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if causal:
        visible &= ahead <= 0
    if left is not None:
        visible &= ahead >= -left
    if right is not None:
        visible &= ahead <= right
    return visible


def _dense(bug=None):
    """The declared dense kernel, with that fault."""

    @kernel(layout="bhsd", devices=("cpu",), differentiable=False)
    def attention(
        q,
        k,
        v,
        scale=None,
        causal=False,
        window=None,
        chunk_size=None,
        mask=None,
        bias=None,
        softcap=None,
        alibi_slopes=None,
        sinks=None,
        return_lse=False,
    ):
        _, heads, s_q, d = q.shape
        _, kv_heads, s_kv, dv = v.shape
        dtype, group = q.dtype, heads // kv_heads
        if scale is None:
            scale = d**-0.5
        if bug == "decode_default_scale" and s_q == 1:
            scale = d**-0.5
        if bug == "short_q_heads_and_rows_swapped" and s_q <= 8:
            q = q.transpose(1, 2).reshape(q.shape)
        q = q.float()
        if bug == "channel_tail_dropped" and d > 64:
            q = q * (torch.arange(d) < d // 64 * 64)

        kv_head = torch.arange(heads) // group
        if bug == "kv_heads_cycled":
            kv_head = torch.arange(heads) % kv_heads
        if bug == "alibi_by_kv_head" and alibi_slopes is not None:
            alibi_slopes = alibi_slopes[kv_head]
        if bug == "bias_of_first_batch" and bias is not None:
            bias = bias[:1]
        if bug == "mask_of_first_head" and mask is not None:
            mask = mask[:, :1]
        if bug == "small_path_ignores_mask" and s_q * group <= 32:
            mask = None

        i = torch.arange(s_q)[:, None]
        p = i + s_kv - s_q
        first_p = p - i % ROW_TILE
        size = _key_tile(s_kv)

        def visibility(start, stop, j):
            visible = _band(bug, p, j, causal, window)
            if bug == "causal_top_left" and causal:
                visible = _band(bug, p, j, False, window) & (j <= i)
            if bug == "causal_loop_ends_early" and causal:
                visible &= start <= first_p
            if bug == "window_loop_starts_late" and window is not None and window[0] is not None:
                visible &= start >= first_p - window[0]
            if chunk_size:
                chunk = p // chunk_size
                if bug == "chunk_by_row":
                    chunk = i // chunk_size
                visible &= j // chunk_size == chunk
            return visible if mask is None else visible & mask[..., start:stop]

        def load(start, stop):
            j = torch.arange(start, stop)
            keys, values = (x[:, :, start:stop].float()[:, kv_head] for x in (k, v))
            scores = q @ keys.mT
            if bug == "half_scores":
                scores = scores.half().float()
            scores = scores * scale
            if softcap:
                capped = softcap * torch.tanh(scores / softcap)
                if bug == "softcap_before_scale" and scale:
                    capped = scale * softcap * torch.tanh(scores / scale / softcap)
                scores = capped
            if alibi_slopes is not None:
                distance = (p - j).abs()
                if bug == "alibi_signed":
                    distance = p - j
                scores = scores - alibi_slopes[:, None, None] * distance
            if bias is not None:
                added = bias[..., start:stop].float()
                if bug == "bias_scaled":
                    added = added * scale
                scores = scores + added
            hidden = -INF
            if bug == "finite_mask_value":
                hidden = torch.finfo(torch.float32).min
            if bug == "softcap_after_mask" and softcap:
                hidden = -softcap
            scores = scores.masked_fill(~visibility(start, stop, j), hidden)
            if bug == "key_tail_unmasked" and not causal:
                missing = size - (stop - start)
                scores = torch.nn.functional.pad(scores, (0, missing))
                values = torch.nn.functional.pad(values, (0, 0, 0, missing))
            return scores, values

        out, lse = _attend(bug, q, s_kv, dv, load, sinks)
        out = out.to(dtype)
        return (out, lse) if return_lse else out

    return attention


def _rotate(bug, x, positions, cos, sin, interleaved):
    """An fp32 `[batch, seq, heads, dim]`, rotated by `[batch, seq]` positions."""
    if cos is None or x.numel() == 0 or cos.numel() == 0:
        return x
    positions = positions.clamp(0, len(cos) - 1)
    cos, sin = cos[positions][:, :, None], sin[positions][:, :, None]
    half = cos.shape[-1]
    first, second = slice(0, half), slice(half, 2 * half)
    if bug == "partial_rotary_pairs_by_head_size":
        middle = x.shape[-1] // 2
        second = slice(middle, middle + half)
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    a, b = x[..., first], x[..., second]
    rotated = x.clone()
    rotated[..., first] = a * cos - b * sin
    rotated[..., second] = a * sin + b * cos
    return rotated


def _paged(bug=None):
    """The declared paged kernel, with that fault."""

    @kernel(devices=("cpu",), differentiable=False)
    def attention(
        q,
        k,
        v,
        block_table,
        kv_lens,
        k_new=None,
        v_new=None,
        rotary_cos=None,
        rotary_sin=None,
        rotary_interleaved=False,
        scale=None,
        causal=False,
        window=None,
        softcap=None,
        sinks=None,
        return_lse=False,
    ):
        batch, s_q, heads, d = q.shape
        pool, page_size, kv_heads, dv = v.shape
        dtype, table, lens = q.dtype, block_table.long(), kv_lens.long()[:, None]
        kv_head = torch.arange(heads) // (heads // kv_heads)
        i = torch.arange(s_q)
        rotate = partial(_rotate, bug, cos=rotary_cos, sin=rotary_sin, interleaved=rotary_interleaved)
        if scale is None:
            scale = d**-0.5
        if bug == "decode_ignores_window" and s_q == 1:
            window = None

        if k_new is not None:
            at = lens + i
            column = at // page_size
            if bug == "append_wraps_in_page":
                column = (lens // page_size).expand_as(at)
            pages = table.gather(1, column)
            k[pages, at % page_size] = rotate(k_new.float(), at).to(k.dtype)
            v[pages, at % page_size] = v_new
            lens = lens + s_q

        s_kv = int(lens.max()) if batch else 0
        p = turn = i + lens - s_q
        if bug == "rotary_q_from_zero":
            turn = i.expand_as(p)
        q = rotate(q.float(), turn).transpose(1, 2)
        if bug == "diagonal_of_longest":
            p = (i + s_kv - s_q).expand_as(p)
        if bug == "full_last_page_dropped":
            lens = (lens - 1).clamp(min=0) // page_size * page_size + lens % page_size

        def load(start, stop):
            j = torch.arange(start, stop).expand(batch, -1)
            live = j < lens
            pages = table.gather(1, j // page_size)
            if bug == "one_lookup_per_tile":
                pages = pages[:, :1] + j // page_size - start // page_size
            pages, slots = pages.clamp(0, pool - 1), j % page_size
            keys, values = k[pages, slots].float(), v[pages, slots].float()
            if k_new is None:
                keys = rotate(keys, j)
            visible = _band(bug, p[:, :, None], j[:, None], causal, window) & live[:, None]
            loaded = visible.any(1)
            if bug == "values_loaded_past_length":
                loaded |= ~live & (j // page_size * page_size < lens)
            values = values.masked_fill(~loaded[:, :, None, None], 0.0)
            keys, values = (x.transpose(1, 2)[:, kv_head] for x in (keys, values))
            scores = q @ keys.mT * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            return scores.masked_fill(~visible[:, None], -INF), values

        out, lse = _attend(bug, q, s_kv, dv, load, sinks)
        out = out.transpose(1, 2).contiguous().to(dtype)
        return (out, lse) if return_lse else out

    return attention


correct = _dense()
correct_paged = _paged()


class Fault(NamedTuple):
    """What makes the declared kernel, and what is wrong with it."""

    kernel: Callable[[], Callable]
    truth: str


_DENSE = {
    # Masks and windows
    "causal_top_left": "The causal mask is j <= i, aligned top-left, instead of j <= i + s_kv - s_q.",
    "window_one_too_narrow": "The window's left bound is exclusive, so the key at p - left is hidden.",
    "window_right_dropped": "The window's right bound is ignored.",
    "window_zero_is_open": "A window side of 0 is taken for no bound on that side.",
    "chunk_by_row": "A query's chunk is taken from its row i instead of its position p.",
    "small_path_ignores_mask": "The boolean mask is ignored when s_q times the group size is at most 32.",
    "finite_mask_value": (
        "Hidden scores are the lowest finite fp32 instead of -inf, so a row with no visible key gives the "
        "mean of V and a finite LSE."
    ),
    # Tiles and tails
    "causal_loop_ends_early": (
        "With causal, a block of 64 rows stops at the key tile that holds its first row's diagonal, so later "
        "rows lose their newest keys when s_kv - s_q is no multiple of 64."
    ),
    "window_loop_starts_late": (
        "The first key tile of a block of 64 rows is its window's left edge rounded up instead of down, so "
        "the visible keys of the tile that holds the edge are lost."
    ),
    "key_tail_unmasked": (
        "Without causal, the padding of a partial last key tile is not masked, and enters the softmax as "
        "keys of score 0 and value 0."
    ),
    "channel_tail_dropped": "For head sizes above 64, q.k omits the channels past the last multiple of 64.",
    # Heads and batches
    "kv_heads_cycled": "Query head h reads KV head h % kv_heads instead of h // group.",
    "mask_of_first_head": "Every head uses the boolean mask of head 0.",
    "bias_of_first_batch": "Every sequence of the batch uses the bias of sequence 0.",
    "short_q_heads_and_rows_swapped": (
        "For at most 8 queries, q is read with the head and row strides of the other dense layout, so "
        "queries land in the wrong heads and rows."
    ),
    # Scale and score modifiers
    "decode_default_scale": "For a single query, the given scale is ignored and d ** -0.5 is used.",
    "softcap_before_scale": "The softcap is applied to the raw q.k, and the scale after it.",
    "softcap_after_mask": "The softcap turns a hidden key's -inf into -softcap, so hidden keys get weight.",
    "bias_scaled": "The bias is multiplied by the softmax scale.",
    "alibi_by_kv_head": "The ALiBi slope is indexed by the KV head instead of the query head.",
    "alibi_signed": "ALiBi uses p - j without the absolute value, so future keys gain instead of losing.",
    # Online softmax and split merging
    "max_starts_at_zero": (
        "The running maximum starts at 0 instead of -inf, so a row whose scores are all very negative "
        "underflows to zeros."
    ),
    "hidden_first_tile_nan": (
        "A running maximum of -inf is subtracted unguarded, so a row is NaN when it sees no key in the first "
        "tile of the keys or of a split."
    ),
    "lazy_rescale_skips_output": (
        "When a tile raises the running maximum by less than ln 2, the denominator is rescaled but the "
        "output accumulator is not."
    ),
    "split_remainder_dropped": (
        "Above 256 keys, the tiles per split are rounded down, so the last key tiles are dropped when four "
        "does not divide their count."
    ),
    "sink_in_every_split": "Above 256 keys, the sink enters the denominator once for each of four splits.",
    # LSE
    "lse_in_base_two": "The LSE is returned in base 2 instead of as a natural log.",
    "empty_lse_positive": "The LSE of a row with no visible key is +inf instead of -inf.",
    # Precision
    "half_accumulator": "The unnormalised output accumulator is rounded to fp16 after each key tile.",
    "half_scores": "The unscaled q.k is rounded to fp16, so large scores lose accuracy or overflow.",
}

_PAGED = {
    "values_loaded_past_length": (
        "V is loaded from the last page's slots past the sequence's length, so their NaN reaches the output "
        "through a weight of 0."
    ),
    "one_lookup_per_tile": (
        "The block table is read once for each key tile, and the tile's other pages are assumed to follow "
        "that page in the pool."
    ),
    "full_last_page_dropped": (
        "The last page's length is taken as s_kv % page_size, so a full last page's keys are all dropped."
    ),
    "diagonal_of_longest": (
        "The causal mask and the window are placed by the batch's longest key length instead of each "
        "sequence's own."
    ),
    "decode_ignores_window": "For a single query, the window is ignored.",
    "empty_split_nan": (
        "Above 256 keys, a split in which a row sees no key divides 0 by 0, and the merge spreads the NaN "
        "to the row's output."
    ),
    "lse_without_sink": "The LSE leaves out the sink, though the output includes it.",
    "append_wraps_in_page": (
        "New keys and values that cross a page boundary wrap to the start of the first page written, "
        "instead of going to the next page."
    ),
    "rotary_q_from_zero": "Queries are rotated by their row i instead of their position p.",
    "partial_rotary_pairs_by_head_size": (
        "Non-interleaved rotary pairs channel c with c + d / 2 instead of c + r / 2, which is wrong when "
        "only part of the head is rotated."
    ),
}

FAULTS: dict[str, Fault] = {
    name: Fault(partial(make, name), truth)
    for make, truths in ((_dense, _DENSE), (_paged, _PAGED))
    for name, truth in truths.items()
}


def __getattr__(name):
    if name in FAULTS:
        return FAULTS[name].kernel()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
