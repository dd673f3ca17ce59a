"""One-path faults, each a kernel by its name: `fmha-harness check tests/oracle/zoo_paths.py:big_pages`.

`dense`, `varlen`, `paged`, `decode`, `mla` and `training` are their correct twins. The last and its faults
need `--backward`. Where a report is named, the path is the report's or close to it, and the damage is ours.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from zoo_bases import BASES, Shape, attend, scale_gradient
from zoo_generated import case_of


class PathFault(NamedTuple):
    base: str
    dispatch: Callable
    witness: list
    """Cases to run in order in one process. Only the last fails; if it has forerunners, it passes alone."""

    def kernel(self):
        remembers = len(self.witness) > 1
        return BASES[self.base].kernel(partial(self.dispatch, memory={}) if remembers else self.dispatch)


FAULTS = {}
CORRECT = {name: base.kernel for name, base in BASES.items()}


def fault(base, then=None, **shown_by):
    """`shown_by` has the witness's sizes and fields. `then` has what a second call changes."""

    def witness(changes):
        sizes = {"batch": 1, "kv_heads": 1, "group": 1, "queries": 1, "keys": 40, "head_size": 32}
        sizes["page_size"] = 16 if "block_table" in BASES[base].layout_parameters else 0
        sizes |= {"group": 16, "head_size": 576} if base == "mla" else {}
        fields = sizes | changes
        return case_of(base, Shape(*map(fields.pop, Shape._fields)), **fields)

    def register(dispatch):
        calls = [shown_by, shown_by | then] if then else [shown_by]
        FAULTS[dispatch.__name__] = PathFault(base, dispatch, list(map(witness, calls)))
        return dispatch

    return register


def _on_keys(call, chosen):
    """Each sequence attends only to the keys that `chosen` marks among their indices."""

    def each(index, q, k, v, **features):
        return attend(q, k, v, **features | {"mask": chosen(torch.arange(k.shape[2]))})

    return call.run(each)


def _from_top_left(call):
    def each(index, q, k, v, **features):
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
        return attend(q, k, v, **features | {"causal": False, "mask": visible})

    return call.run(each)


def _with_gradients_of(call, other):
    """One call's result, with another's gradients."""
    (out, lse), (other_out, _) = call.run(), other.run()
    return out.detach() + (other_out - other_out.detach()), lse


# A decode-only paged kernel


@fault("decode", batch=2, kv_lens=(9, 40))
def first_length_bounds_all(call):
    """The loop over pages ends at the first sequence's length."""
    return call.changed(kv_lens=call.kv_lens.clamp(max=call.kv_lens[0])).run()


@fault("decode", page_size=256, keys=200)
def big_pages(call):
    """flashinfer 4347: the offset within a page has seven bits."""
    if call.shape.page_size > 128:
        slots = torch.arange(call.shape.page_size) % 128
        call = call.changed(k=call.k[:, slots], v=call.v[:, slots])
    return call.run()


@fault("decode", page_size=96, keys=90)
def page_tails_skipped(call):
    """TileOPs 1787: the tiles in a page are counted by rounding down."""
    size = call.shape.page_size
    if size > 64 and size % 64:
        return _on_keys(call, lambda key: key % size < size // 64 * 64)
    return call.run()


@fault("decode", group=12, keys=600)
def split_stores_eight_heads(call):
    """b12x 24: the split-KV epilogue stores only the first eight rows of a group's tile."""
    out, lse = call.run()
    if call.shape.group > 8 and call.shape.keys > 512:
        out[:, :, torch.arange(call.shape.heads) % call.shape.group >= 8] = 0
    return out, lse


@fault("decode", kv_heads=2, group=6)
def uncommon_group(call):
    """tvm 17074: a group that does not divide the tile reads its neighbour's KV head."""
    out, lse = call.run()
    if 16 % call.shape.group and call.shape.group < 16:
        shifted, _ = call.changed(v=call.v.roll(1, 2)).run()
        last_of_group = slice(call.shape.group - 1, None, call.shape.group)
        out[:, :, last_of_group] = shifted[:, :, last_of_group]
    return out, lse


@fault("decode", batch=2, kv_heads=2, group=2, keys=300, save_softmax=True)
def split_lse_transposed(call):
    """vllm-project/flash-attention 87: with groups as rows, the combining kernel mislays the LSE."""
    out, lse = call.run()
    if call.shape.group > 1 and call.shape.keys > 256:
        lse = lse.transpose(0, 1).reshape(lse.shape)
    return out, lse


@fault("decode", batch=2, keys=1100, kv_lens=(1100, 30))
def empty_splits_of_short_sequences(call):
    """flashinfer 4051: the longest sequence sets the splits, and two empty ones merge to NaN."""
    out, lse = call.run()
    if call.shape.keys > 1024:
        splits = (call.kv_lens + 511) // 512
        out[(splits > 0) & (splits <= splits.max() - 2)] = math.nan
    return out, lse


@fault("decode", keys=2100, sinks=True)
def sink_in_each_partition(call):
    """Above 2,048 keys each partition of 512 adds the sink to its own denominator."""
    if call.sinks is not None and call.shape.keys > 2048:
        call = call.changed(sinks=call.sinks + math.log(math.ceil(call.shape.keys / 512)))
    return call.run()


@fault("decode", batch=40, kv_lens=(9,) * 32 + (40,) * 8)
def scheduler_scans_one_warp(call):
    """The lengths are loaded by one warp, so the 33rd sequence gets the first one's if that is shorter."""
    lengths = call.kv_lens
    return call.changed(kv_lens=lengths.minimum(lengths[torch.arange(len(lengths)) % 32])).run()


@fault("decode", head_size=256, group=8, keys=1100)
def long_wide_heads(call):
    """sparkinfer 330: the tensor-core path, for long caches and large groups, has 128 channels built in."""
    if call.shape.head_size > 128 and call.shape.group >= 8 and call.shape.keys > 1024:
        call = call.changed(q=call.q * (torch.arange(call.shape.head_size) < 128))
    return call.run()


# An MLA kernel: head sizes 576 and 512, and 16n heads on one KV head


@fault("mla", queries=3)
def odd_draft_repeats_first_query(call):
    """aiter 2720: with a number of queries that is no power of two, all get the first one's result."""
    out, lse = call.run()
    if call.shape.queries.bit_count() > 1:
        out = out[:, :1].expand_as(out).contiguous()
    return out, lse


@fault("mla", queries=8, causal=True)
def folded_draft_shares_a_diagonal(call):
    """aiter 5679: at 16 heads, drafts of five to eight queries take a kernel with no causal tail."""
    if call.shape.heads == 16 and 4 < call.shape.queries <= 8:
        call = call.changed(causal=False)
    return call.run()


@fault("mla", group=80)
def last_head_tile_dropped(call):
    """Above 64 heads, the tiles of 64 are counted by rounding down."""
    out, lse = call.run()
    if call.shape.heads > 64:
        out[:, :, call.shape.heads // 64 * 64 :] = 0
    return out, lse


@fault("mla", keys=1100, save_softmax=True)
def combined_lse_in_base_2(call):
    """tokenspeed 571, but only where splits are combined."""
    out, lse = call.run()
    if call.shape.keys > 1024 and call.shape.batch <= 4:
        lse = lse / math.log(2)
    return out, lse


@fault("mla", page_size=32, keys=100)
def rope_channels_of_first_page(call):
    """flash-attention 2368: where a tile spans pages, the last 64 channels of K come from its first page."""
    if call.shape.page_size >= 64:
        return call.run()

    def each(index, q, k, v, **features):
        key = torch.arange(k.shape[2])
        source = key // 64 * 64 + key % 64 % call.shape.page_size
        return attend(q, torch.cat([k[..., :512], k[:, :, source, 512:]], -1), v, **features)

    return call.run(each)


# Prefill, chunked prefill and speculative decode


@fault("dense", group=2, keys=1024)
def two_pass_grouped_decode(call):
    """mlx 4022: one query, grouped heads, and 1,024 keys or more."""
    if call.shape.queries == 1 and call.shape.group > 1 and call.shape.keys >= 1024:
        call = call.changed(v=call.v.roll(32, 2))
    return call.run()


@fault("dense", batch=20, group=8, alibi_non_causal=True)
def slope_kept_across_waves(call):
    """A persistent kernel loads its slope once, and so is wrong from the 133rd tile."""
    if call.alibi_slopes is not None and call.shape.batch * call.shape.heads > 132:
        tile = torch.arange(call.shape.batch * call.shape.heads).view(call.shape.batch, -1)
        call = call.changed(alibi_slopes=call.alibi_slopes[tile % 132 % call.shape.heads])
    return call.run()


@fault("dense", queries=4, group=4, mask_pattern="random")
def packed_draft_ignores_mask(call):
    """flashinfer 4198: up to 32 rows of a packed group, a custom mask is taken to be causal."""
    if (
        call.mask is not None
        and call.shape.group > 1
        and call.shape.queries > 1
        and call.shape.packed_rows <= 32
    ):
        call = call.changed(mask=None, causal=True)
    return call.run()


@fault("paged", queries=8, keys=200, window=(100, 0))
def draft_window_starts_at_last_query(call):
    """flashinfer 3864: with five to 16 queries, the last one's window decides which keys are loaded."""
    left = (call.window or (None, None))[0]
    if left is not None and 4 < call.shape.queries <= 16:
        return _on_keys(call, lambda key: key >= len(key) - 1 - left)
    return call.run()


@fault("paged", queries=20, head_size=192, head_dim_v=128)
def unequal_heads_in_small_pages(call):
    """flash-attention 2368: d above dv, one query block, and pages that are not one tile."""
    if call.shape.head_size > call.v.shape[-1] and call.shape.page_size != 128 and call.shape.queries <= 128:
        call = call.changed(q=call.q * (torch.arange(call.shape.head_size) < call.v.shape[-1]))
    return call.run()


@fault("paged", batch=2, queries=130, keys=200, q_lens=(130, 1), softcap=2.0)
def decodes_beside_a_prefill_lose_the_cap(call):
    """A mixed batch sends its one-query sequences to a second kernel, which is not given the cap."""
    if call.shape.queries <= 64:
        return call.run()

    def each(index, q, k, v, **features):
        return attend(q, k, v, **features | ({"softcap": None} if q.shape[2] == 1 else {}))

    return call.run(each)


@fault("paged", queries=70, keys=1200, causal=True)
def long_prefix_is_top_left(call):
    """cutlass 2336, but only in the path for a chunk of a prefill on a long cache."""
    if call.causal and call.shape.queries > 64 and call.shape.prefix > 1024:
        return _from_top_left(call)
    return call.run()


@fault("varlen", batch=3, group=34, queries=130, keys=130, q_lens=(1, 130, 9))
def ragged_waves_skip_tiles(call):
    """flashinfer 2957: past one wave, the scheduler gives each sequence the mean number of tiles."""
    blocks = [math.ceil(length / 128) for length in call.query_lengths]
    if sum(blocks) * call.shape.heads <= 132:
        return call.run()

    def each(index, *qkv, **features):
        out, lse = attend(*qkv, **features)
        out[:, :, max(sum(blocks) // len(blocks), 1) * 128 :] = 0
        return out, lse

    return call.run(each)


@fault("varlen", batch=2, group=2, queries=9, kv_lens=(40, 0), q_lens=(9, 9), save_softmax=True)
def early_exit_lse_is_padded(call):
    """flash-attention 2573: a sequence without keys writes its LSE as if the batch were padded."""
    out, lse = call.run()
    for index, keys in enumerate(call.key_lengths):
        if index and not keys and call.query_lengths[index]:
            lse[-1, 0] = -math.inf
    return out, lse


# Gradients


@fault("training", queries=192, keys=192, causal=True)
def half_tile_spoils_dq(call):
    """pytorch 196678: with a mask, a last tile of exactly 64 keys makes dQ NaN."""
    if call.causal and call.shape.keys % 128 == 64:
        call = call.changed(q=scale_gradient(call.q, math.nan))
    return call.run()


@fault("training", group=12, queries=9)
def large_group_sums_eight_heads(call):
    """The reduction of dK and dV over a group is unrolled for eight heads."""
    if call.shape.group <= 8:
        return call.run()
    (out, lse), (cut_off, _) = call.run(), call.changed(k=call.k.detach(), v=call.v.detach()).run()
    summed = torch.arange(call.shape.heads) % call.shape.group < 8
    return torch.where(summed[:, None, None], out, cut_off), lse


@fault("training", queries=9, head_size=192, window=(3, 0))
def wide_backward_has_no_window(call):
    """aiter 3742 adds the window to a backward pass. Here the one for heads above 128 still lacks it."""
    if call.window and call.shape.head_size > 128:
        return _with_gradients_of(call, call.changed(window=None))
    return call.run()


@fault("training", batch=2, queries=130, sinks=True)
def dsinks_of_first_block(call):
    """In a batch, the sinks' gradient is stored and not added, so only one query block counts."""
    if call.sinks is not None and call.shape.batch > 1 and call.shape.queries > 128:
        share = call.shape.heads / call.shape.tiles
        call = call.changed(sinks=scale_gradient(call.sinks, share))
    return call.run()


# Wrong only after an earlier call


@fault("decode", batch=2, kv_lens=(40, 9), then={"kv_lens": (40, 30)})
def stale_plan(call, memory):
    """The plan is cached by the tensors' shapes, and holds the lengths that it was made for."""
    planned = memory.setdefault(
        (call.q.shape, call.block_table.shape, call.shape.page_size), call.kv_lens.clone()
    )
    return call.changed(kv_lens=call.kv_lens.minimum(planned)).run()


@fault("decode", keys=1100, then={"keys": 300})
def workspace_keeps_old_splits(call, memory):
    """The combining kernel reads as many splits as the last call of these heads left, if that was more."""
    out, lse = call.run()
    splits = math.ceil(call.shape.keys / 256)
    before, memory[call.q.shape] = memory.get(call.q.shape, 0), splits
    if 1 < splits < before:
        out = out * (splits / before)
    return out, lse


@fault("dense", queries=9, then={"causal": True})
def compile_key_lacks_causal(call, memory):
    """The compiled kernel is looked up by shapes and type, and has its causality built in."""
    causal = memory.setdefault((call.q.shape, call.k.shape, call.v.shape, call.q.dtype), call.causal)
    return call.changed(causal=causal).run()


@fault("dense", keys=256, then={"keys": 200})
def tuned_for_whole_tiles(call, memory):
    """The autotuner buckets lengths by powers of two, and its choice may have no code for a partial tile."""
    keys = call.shape.keys
    bucket = (call.q.shape, call.q.dtype, (keys - 1).bit_length())
    if keys > 64 and memory.setdefault(bucket, keys % 64 == 0):
        whole = torch.arange(keys) < keys // 64 * 64
        call = call.changed(mask=whole if call.mask is None else call.mask & whole)
    return call.run()


@fault("mla", then={"scale_bmm1": 0.1})
def captured_scale(call, memory):
    """A graph is captured for each decode batch, with the scale of that moment."""
    if call.shape.queries == 1:
        call = call.changed(scale=memory.setdefault((call.q.shape, call.block_table.shape), call.scale))
    return call.run()


def __getattr__(name):
    if name in CORRECT:
        return CORRECT[name]()
    if name in FAULTS:
        return FAULTS[name].kernel()
    raise AttributeError(name)
