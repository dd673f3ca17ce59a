"""Triton kernels with faults of access, races and configurations. Each is a kernel by its name.

A comment `# <- name` marks the line at which a fault of memory must be reported. Most leave the result right.
"""

import torch
import triton
import triton.language as tl

from fmha_harness import kernel

DECLARED = {"precisions": "fp16_fp32", "head_dims": [24, 32], "differentiable": False, "contiguous": True}
DECLARED |= {"batches": range(1, 4), "heads": range(1, 5), "key_lens": range(400)}


@triton.jit
def attend(q, k, v, rows, queries, first, stop, keys, scale, D: tl.constexpr, CAUSAL: tl.constexpr, KEYS: tl.constexpr, FAULT: tl.constexpr):  # fmt: skip
    """Over the keys from `first` to `stop`: the normalised output and the LSE."""
    d = tl.arange(0, 32)[None, :]
    in_rows = (rows[:, None] < queries) | (FAULT == "rows_of_q_unmasked")
    tile = tl.load(q + rows[:, None] * D + d, in_rows & (d < D), 0.0)  # <- rows_of_q_unmasked
    peak = tl.full(rows.shape, float("-inf"), tl.float32)
    total, result = tl.zeros(rows.shape, tl.float32), tl.zeros(tile.shape, tl.float32)
    for start in range(first - KEYS * (FAULT == "starts_a_tile_early"), stop, KEYS):
        j = start + tl.arange(0, KEYS)
        live = j < keys
        if FAULT == "tail_unmasked_if_a_multiple_of_32":
            live |= keys % 32 == 0
        at, in_k = j[:, None] * D + d, live[:, None] | (FAULT == "tail_of_k_unmasked")
        keys_tile = tl.load(k + at, in_k & (d < D), 0.0)  # <- tail_of_k_unmasked starts_a_tile_early tail_unmasked_if_a_multiple_of_32  # fmt: skip
        in_v = (d < D) | (FAULT == "channels_of_v_unmasked")
        values = tl.load(v + at, live[:, None] & in_v, 0.0)  # <- channels_of_v_unmasked
        visible = (j >= 0)[None, :] & (j < keys)[None, :]
        if CAUSAL:
            visible &= j[None, :] <= rows[:, None] + keys - queries
        scores = tl.where(visible, tl.dot(tile, tl.trans(keys_tile)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None])
    total = tl.where(total == 0, 1.0, total)
    return result / total[:, None], peak + tl.log(total)


@triton.jit
def prefill(q, k, v, out, lse, group, queries, keys, scale, D: tl.constexpr, CAUSAL: tl.constexpr, FAULT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr):  # fmt: skip
    head, rows, stop = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS), keys
    if CAUSAL:
        step = KEYS if FAULT == "causal_end_assumes_square_tiles" else ROWS
        stop = tl.minimum(tl.program_id(1) * ROWS + step + keys - queries, keys)
    q, k, v = q + head * queries * D, k + head // group * keys * D, v + head // group * keys * D
    result, sums = attend(q, k, v, rows, queries, 0, stop, keys, scale, D, CAUSAL, KEYS, FAULT)
    d = tl.arange(0, 32)[None, :]
    at = out + (head * queries + rows[:, None]) * D + d
    written = ((rows[:, None] < queries) | (FAULT == "rows_of_out_unmasked")) & (d < D)
    if FAULT == "lacks_reset_to_zero" or FAULT == "has_reset_to_zero":
        tl.atomic_add(at, result, written)
    else:
        tl.store(at, result, written)  # <- rows_of_out_unmasked
    lse += 0 if FAULT == "heads_share_the_lse" else head * queries
    tl.store(lse + rows, sums, rows < queries)  # <- heads_share_the_lse lse_too_short


def dense(fault="", tiles=((32, 32),)):
    configs = [triton.Config({"ROWS": rows, "KEYS": keys}, num_stages=2) for rows, keys in tiles]
    tuned = triton.autotune(
        configs, ["keys"], reset_to_zero=["out"] if fault == "has_reset_to_zero" else None
    )(prefill)

    @kernel(query_lens=range(400), refuses=_has_other_dv, **DECLARED)
    def attention(q, k, v, scale, causal=False):
        batch, heads, queries, d = q.shape
        out = torch.zeros_like(q, dtype=torch.float32) if "reset" in fault else torch.empty_like(q)
        lse = torch.empty(batch * (k.shape[1] if fault == "lse_too_short" else heads), queries, device="cuda")

        def grid(meta):
            return batch * heads, triton.cdiv(
                queries, 64 if fault == "grid_ignores_the_configuration" else meta["ROWS"]
            )

        tuned[grid](q, k, v, out, lse, heads // k.shape[1], queries, k.shape[2], scale, d, causal, fault)
        return out.to(q.dtype)

    return attention


@triton.jit
def merged(parts, sums, first, splits, FAULT: tl.constexpr):
    s = tl.arange(0, 4)
    lse = tl.load(sums + first + s, (s < splits) | (FAULT == "merge_reads_four_splits"), float("-inf"))  # <- merge_reads_four_splits relaxed_counter merges_without_waiting  # fmt: skip
    lse = tl.where(s < splits, lse, float("-inf"))
    weights = tl.where(lse == float("-inf"), 0.0, tl.exp(lse - tl.max(lse)))
    values = tl.load(parts + (first + s[:, None]) * 32 + tl.arange(0, 32)[None, :], s[:, None] < splits, 0.0)  # <- counts_before_it_writes  # fmt: skip
    return tl.sum(values * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)


@triton.jit
def decode(q, k, v, out, parts, sums, counters, group, keys, scale, D: tl.constexpr, HOW: tl.constexpr, FAULT: tl.constexpr):  # fmt: skip
    head, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    share, d, rows = tl.cdiv(tl.cdiv(keys, splits), 64) * 64, tl.arange(0, 32), tl.arange(0, 16)
    k, v, stop = (
        k + head // group * keys * D,
        v + head // group * keys * D,
        tl.minimum((split + 1) * share, keys),
    )
    tile, tile_sums = attend(
        q + head * D, k, v, rows, 1, split * share, stop, keys, scale, D, False, 64, FAULT
    )
    result, lse = (
        tl.sum(tl.where(rows[:, None] == 0, tile, 0.0), 0),
        tl.max(tl.where(rows == 0, tile_sums, float("-inf"))),
    )
    slot = head * splits + split
    if HOW == "lock":
        if FAULT != "takes_no_lock":
            while tl.atomic_cas(counters + head, 0, 1) == 1:
                pass
        before = tl.load(sums + head)  # <- unlocks_too_early
        shift = tl.where(tl.maximum(before, lse) == float("-inf"), 0.0, tl.maximum(before, lse))
        old, new = tl.exp(before - shift), tl.exp(lse - shift)
        result = (tl.load(parts + head * 32 + d) * old + result * new) / tl.maximum(old + new, 1.0)
        tl.store(parts + head * 32 + d, result)  # <- takes_no_lock
        if FAULT == "unlocks_too_early":
            tl.atomic_xchg(counters + head, 0)
        tl.store(sums + head, shift + tl.log(old + new))
        if FAULT != "unlocks_too_early":
            tl.atomic_xchg(counters + head, 0)
    elif HOW == "add":  # an earlier launch has left every split's LSE
        every = tl.load(sums + head * splits + tl.arange(0, 4), tl.arange(0, 4) < splits, float("-inf"))
        weight = tl.exp(lse - tl.max(every)) / tl.sum(tl.exp(every - tl.max(every)))
        if FAULT == "zeroes_in_the_same_launch":
            tl.store(out + head * D + d, 0.0, (d < D) & (split == 0))
        tl.atomic_add(  # <- zeroes_in_the_same_launch
            out + head * D + d, result * weight, (d < D) & (lse > float("-inf"))
        )
    elif FAULT != "empty_split_writes_nothing" or split * share < keys:
        tl.store(sums + slot, lse)
        is_last = False
        if FAULT == "counts_before_it_writes":
            is_last = tl.atomic_add(counters + head, 1) == splits - 1
        tl.store(parts + slot * 32 + d, result)  # <- workspace_parts_overlap
        if FAULT == "merges_without_waiting":
            is_last = split == splits - 1
        elif HOW == "last" and FAULT != "counts_before_it_writes":
            sem: tl.constexpr = "relaxed" if FAULT == "relaxed_counter" else "acq_rel"
            is_last = tl.atomic_add(counters + head, 1, sem=sem) == splits - 1
        if is_last:
            tl.store(out + head * D + d, merged(parts, sums, head * splits, splits, FAULT), d < D)
            tl.store(counters + head, 0)


@triton.jit
def combine(parts, sums, out, splits, D: tl.constexpr, FAULT: tl.constexpr):
    head, d = tl.program_id(0), tl.arange(0, 32)
    tl.store(out + head * D + d, merged(parts, sums, head * splits, splits, FAULT), d < D)


def split_kv(how, fault=""):
    @kernel(query_lens=1, refuses=_has_other_dv, deterministic=how in ("launch", "last"), **DECLARED)
    def attention(q, k, v, scale):
        heads, keys, d, splits = q.shape[0] * q.shape[1], k.shape[2], q.shape[3], 3
        workspace = torch.empty(heads * splits * 33, device=q.device)
        size = heads * splits * (d if fault == "workspace_parts_overlap" else 32)
        parts, sums = workspace[:size], workspace[size:]
        if how == "lock":
            parts.zero_(), sums.fill_(-torch.inf)
        out, counters = torch.zeros(heads, d, device=q.device), q.new_zeros(heads, dtype=torch.int32)
        arguments = (q, k, v, out, parts, sums, counters, q.shape[1] // k.shape[1], keys, scale, d)
        for step in ("launch", "add") if how == "add" else (how,):
            decode[(heads, splits)](*arguments, step, fault)
        if how == "launch":
            combine[(heads,)](parts, sums, out, splits, d, fault)
        return (parts.view(-1, 32)[:heads, :d] if how == "lock" else out).reshape(q.shape).to(q.dtype)

    return attention


def _has_other_dv(case):
    return "it takes one head size" if case.head_dim_v not in (None, case.head_dim) else None


_TILES = ((64, 64), (32, 32), (64, 32))
CORRECT = {
    "autotuned": dense("has_reset_to_zero", _TILES),
    **{f"merges_by_{how}": split_kv(how) for how in ("launch", "last", "lock", "add")},
}
OF_MEMORY = {
    **{name: dense(name) for name in ("rows_of_q_unmasked", "tail_of_k_unmasked", "channels_of_v_unmasked")},
    **{name: dense(name) for name in ("starts_a_tile_early", "rows_of_out_unmasked", "lse_too_short")},
    "heads_share_the_lse": dense("heads_share_the_lse"),
    "tail_unmasked_if_a_multiple_of_32": dense("tail_unmasked_if_a_multiple_of_32", ((32, 32), (32, 64))),
    **{name: split_kv("launch", name) for name in ("merge_reads_four_splits", "workspace_parts_overlap")},
    **{
        name: split_kv("last", name)
        for name in ("relaxed_counter", "merges_without_waiting", "counts_before_it_writes")
    },
    **{name: split_kv("lock", name) for name in ("takes_no_lock", "unlocks_too_early")},
    "zeroes_in_the_same_launch": split_kv("add", "zeroes_in_the_same_launch"),
}
OF_VALUES = {
    "empty_split_writes_nothing": split_kv("launch", "empty_split_writes_nothing"),
    "lacks_reset_to_zero": dense("lacks_reset_to_zero", _TILES),
    "causal_end_assumes_square_tiles": dense("causal_end_assumes_square_tiles", _TILES),
    "grid_ignores_the_configuration": dense("grid_ignores_the_configuration", _TILES),
}
globals().update(CORRECT | OF_MEMORY | OF_VALUES)
