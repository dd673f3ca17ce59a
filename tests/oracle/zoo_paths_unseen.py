"""More one-path faults, written without sight of the search, so that its score on them is a fair one.

Each is a kernel by its name: `fmha-harness check tests/oracle/zoo_paths_unseen.py:sixteen_pages_with_a_tail`.
Their correct twins are in `zoo_paths.py`, and the faults of gradients need `--backward`. The path is the
named report's or close to it. The damage is ours, and so is any tile size that the report does not give.
"""

import math

import torch
import zoo_paths
from zoo_bases import QUERY_BLOCK, attend, scale_gradient
from zoo_paths import _on_keys, _with_gradients_of

FAULTS = {}


def fault(base, **shown_by):
    """As `zoo_paths.fault`, but the fault moves to this table, so that the two sets are scored apart."""

    def register(dispatch):
        zoo_paths.fault(base, **shown_by)(dispatch)
        FAULTS[dispatch.__name__] = zoo_paths.FAULTS.pop(dispatch.__name__)
        return dispatch

    return register


def _with_diagonal(call, last_visible):
    """Each row sees up to the key `last_visible(row, queries, keys)`, in place of the causal mask."""

    def each(index, q, k, v, **features):
        queries, keys = q.shape[2], k.shape[2]
        visible = torch.arange(keys) <= last_visible(torch.arange(queries)[:, None], queries, keys)
        return attend(q, k, v, **features | {"causal": False, "mask": visible})

    return call.run(each)


def _window_keys(call):
    """How many keys the window of a decode holds, or None if it has no left edge."""
    left = (call.window or (None, None))[0]
    return None if left is None else left + 1


# A decode-only paged kernel


@fault("decode", group=16, keys=250)
def sixteen_pages_with_a_tail(call):
    """ATOM 2211: at a group of 16, exactly 16 pages with the last one partly filled give 0 / 0."""
    out, lse = call.run()
    if call.shape.group == 16:
        size = call.shape.page_size
        out[(call.kv_lens > 15 * size) & (call.kv_lens < 16 * size)] = math.nan
    return out, lse


@fault("decode", batch=2, keys=512, kv_lens=(512, 300), window=(255, 0))
def window_partitions_of_the_longest(call):
    """openvino 38034: the longest sequence sets the partitions, but a shorter one's window can span more."""
    window, size = _window_keys(call), call.shape.page_size
    if window is None:
        return call.run()

    def first_loaded(keys):
        return max(keys - window, 0) // size * size

    covered = math.ceil((call.shape.keys - first_loaded(call.shape.keys)) / 256) * 256
    return _on_keys(call, lambda key: key < first_loaded(len(key)) + covered)


@fault("decode", keys=70, window=(31, 0))
def table_trimmed_to_the_window(call):
    """vllm 2231: a window of whole pages keeps that many table entries, one too few if it straddles them."""
    window, size = _window_keys(call), call.shape.page_size
    if window is None or window % size:
        return call.run()
    return _on_keys(call, lambda key: key >= math.ceil(len(key) / size) * size - window)


@fault("decode", page_size=16, keys=40)
def small_pages_dilute_the_softmax(call):
    """tt-metal 38004: pages are padded to tiles of 32 rows, and the padding between pages scores zero."""
    out, lse = call.run()
    size = call.shape.page_size
    if size < 32 and call.shape.keys > size:
        gaps = (call.kv_lens - 1).clamp(min=0) // size
        diluted = torch.logaddexp(lse, (gaps * (32 - size)).log()[:, None, None])
        share = (lse - diluted).exp().nan_to_num(1)
        out, lse = (out * share.mT[..., None]).to(out.dtype), diluted
    return out, lse


@fault("decode", head_size=256)
def output_halves_swapped(call):
    """flashinfer 1993: at a head size of 256 the output is stored in two halves, here in the wrong order."""
    out, lse = call.run()
    return out.roll(128, -1) if call.shape.head_size == 256 else out, lse


@fault("decode", kv_heads=3, group=2, alibi_non_causal=True)
def slopes_as_one_series(call):
    """mlx 3071: where the heads are no power of two, the slopes are still one geometric series."""
    heads = call.shape.heads
    if call.alibi_slopes is not None and heads.bit_count() > 1:
        call = call.changed(alibi_slopes=2 ** (-8 * torch.arange(1, heads + 1) / heads))
    return call.run()


# An MLA kernel


@fault("mla", queries=8, keys=260, causal=True)
def last_split_hidden_from_early_drafts(call):
    """aiter 4711: a last split that is shorter than the draft is all masked for the first queries."""
    out, lse = call.run()
    for index, keys in enumerate(call.key_lengths):
        if call.causal and keys > 256:
            in_last_split = (keys - 1) % 64 + 1
            out[index, : max(call.shape.queries - in_last_split, 0)] = math.nan
    return out, lse


@fault("mla", batch=2, group=64)
def batch_stride_of_128_heads(call):
    """flashinfer 2750: 64 heads take the kernel built for 128, which steps over every other sequence's Q."""
    if call.shape.heads == 64:
        call = call.changed(q=call.q[torch.arange(call.shape.batch) * 2 % call.shape.batch])
    return call.run()


@fault("mla", batch=2, queries=2, causal=True)
def table_row_for_each_token(call):
    """vllm 51848: a short causal draft indexes the block table by token, though it has a row a sequence."""
    batch, queries = call.shape.batch, call.shape.queries
    out, lse = call.run()
    if call.causal and 1 < queries <= 4:
        for token in range(queries):
            rows = (torch.arange(batch) * queries + token) % batch
            misread, _ = call.changed(block_table=call.block_table[rows], kv_lens=call.kv_lens[rows]).run()
            out[:, token] = misread[:, token]
    return out, lse


@fault("mla", group=128, queries=2, causal=True)
def second_head_tile_sees_ahead(call):
    """flashinfer 4830: at 128 heads, the second tile's base is added to the row of the causal mask."""
    out, lse = call.run()
    if call.causal and call.shape.heads == 128 and call.shape.queries > 1:
        ahead, _ = _with_diagonal(call, lambda row, queries, keys: row + keys - queries + 1)
        out[:, :, 64:] = ahead[:, :, 64:]
    return out, lse


@fault("mla", keys=256, scale_bmm1=4.0)
def splits_combined_without_a_maximum(call):
    """cutlass 2274: from 256 keys there are splits, and their weights overflow when the scores are large."""
    out, lse = call.run()
    if call.shape.keys >= 256:
        overflows = lse.exp().isinf()
        out, lse = out.masked_fill(overflows.mT[..., None], 0), lse.masked_fill(overflows, math.inf)
    return out, lse


# Prefill, chunked prefill and dense decode


@fault("dense", batch=2, group=8, keys=8192)
def long_grouped_decode_has_no_batch_offset(call):
    """mlx 4431: the unmasked kernel for grouped heads on a long cache reads the first sequence's K and V."""
    shape = call.shape
    if shape.queries == 1 and shape.group > 1 and shape.keys >= 8192 and call.mask is None:
        call = call.changed(k=call.k[:1].expand_as(call.k), v=call.v[:1].expand_as(call.v))
    return call.run()


@fault("dense", group=64, keys=300, mask_pattern="random")
def mask_advances_by_head_tiles(call):
    """tt-metal 38004: in a decode, each chunk of keys advances the mask once for each tile of 32 heads."""
    if call.mask is not None and not call.causal and call.shape.queries == 1 and call.shape.heads > 32:
        key = torch.arange(call.shape.keys)
        column = key // 128 * 128 * math.ceil(call.shape.heads / 32) + key % 128
        call = call.changed(mask=call.mask[..., column % len(key)])
    return call.run()


@fault("dense", queries=64, keys=128, mask_pattern="random")
def prefix_tiles_skip_the_mask(call):
    """TensorRT-LLM 10102: Q is taken for the tail of KV, so a custom mask starts at the diagonal's tile."""
    if call.mask is not None and call.shape.prefix >= 64:
        call = call.changed(mask=call.mask | (torch.arange(call.shape.keys) < call.shape.prefix // 64 * 64))
    return call.run()


@fault("varlen", queries=200, keys=256, causal=True)
def one_masked_tile_for_whole_keys(call):
    """cutlass 2480: with keys in whole tiles, only one tile is masked, though ragged queries cross two."""
    if not call.causal:
        return call.run()

    def last_visible(row, queries, keys):
        diagonal = row + keys - queries
        if keys % 128 or queries > keys:
            return diagonal
        block_end = ((row // QUERY_BLOCK + 1) * QUERY_BLOCK).clamp(max=queries) + keys - queries
        return diagonal.maximum((block_end - 1) // 128 * 128 - 1)

    return _with_diagonal(call, last_visible)


@fault("varlen", queries=200, keys=64, causal=True)
def blocks_past_the_keys_are_unmasked(call):
    """tokenspeed 664: a query block that starts past the last key takes every tile to be fully visible."""
    if not call.causal:
        return call.run()

    def last_visible(row, queries, keys):
        return torch.where(row // QUERY_BLOCK * QUERY_BLOCK > keys, keys, row + keys - queries)

    return _with_diagonal(call, last_visible)


@fault("paged", batch=2, queries=100, keys=120, q_lens=(100, 90))
def spare_tile_stores_a_row(call):
    """local-inference-lab/vllm 650: the grid is an upper bound on the tiles, and a spare one still stores."""
    out, lse = call.run()
    lengths = call.query_lengths
    launched = (sum(lengths) + len(lengths) * (QUERY_BLOCK - 1)) // QUERY_BLOCK
    if launched > sum(math.ceil(length / QUERY_BLOCK) for length in lengths):
        out[-1] = 0
    return out, lse


# Gradients


@fault("training", queries=9, causal=True)
def backward_diagonal_is_top_left(call):
    """ffpa-attn 300: with fewer queries than keys, only the forward pass offsets the diagonal."""
    if call.causal and call.shape.prefix > 0:
        top_left = torch.ones(call.shape.queries, call.shape.keys, dtype=torch.bool).tril()
        return _with_gradients_of(call, call.changed(causal=False, mask=top_left))
    return call.run()


@fault("training", queries=97, keys=97, head_size=160)
def wide_partial_tile_doubles_dv(call):
    """flash-attention 498: from a head size of 160, a partial tile of keys adds its dV twice."""
    if call.shape.head_size >= 160:
        in_partial_tile = torch.arange(call.shape.keys) >= call.shape.keys // 64 * 64
        call = call.changed(v=scale_gradient(call.v, 1 + in_partial_tile[:, None]))
    return call.run()


@fault("training", queries=150, keys=64)
def dq_loop_bounded_by_the_keys(call):
    """FlagGems 3607: one grid serves dQ and dK, so query blocks past the last block of keys get no dQ."""
    launched = math.ceil(call.shape.keys / QUERY_BLOCK) * QUERY_BLOCK
    if call.shape.queries > launched:
        call = call.changed(q=scale_gradient(call.q, torch.arange(call.shape.queries)[:, None] < launched))
    return call.run()


def __getattr__(name):
    if name in FAULTS:
        return FAULTS[name].kernel()
    raise AttributeError(name)
