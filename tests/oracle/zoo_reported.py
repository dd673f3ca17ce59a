"""Wrong kernels, each modelled on one public bug report and written without sight of the case search.

A kernel keeps its report's trigger. Where a report gives no tile size or no damage, those are made up.
Each is the correct kernel of its kind but for that one fault, and hands its arguments on as a dict, `call`.
"""

import math
from itertools import pairwise

import torch
from torch.nn.functional import pad

from fmha_harness import kernel

# The correct implementation. Its tensors are fp32 [batch, heads, seq, dim].


def _group(q, k):
    return q.shape[1] // k.shape[1]


def _spread(tensor, heads):
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def _counts(indices, keys):
    """How many times each row lists each key."""
    counts = torch.zeros(*indices.shape[:-1], keys + 1)
    return counts.scatter_add_(-1, indices.long() + 1, torch.ones(indices.shape))[..., 1:]


def _scores(q, k, call):
    """The logits, with -inf where a key is hidden."""
    batch, heads, rows, _ = q.shape
    keys = k.shape[2]
    i, j = torch.arange(rows)[:, None], torch.arange(keys)
    p = i if call.get("top_left") else i + keys - rows
    scores = q @ _spread(k, heads).mT * call["scale"]
    if cap := call.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if (slopes := call.get("alibi_slopes")) is not None:
        scores = scores - slopes[:, None, None] * (p - j).abs()
    seen = j <= p if call.get("causal") else torch.ones(rows, keys, dtype=torch.bool)
    left, right = call.get("window") or (None, None)
    if left is not None:
        seen = seen & (j >= p - left)
    if right is not None:
        seen = seen & (j <= p + right)
    if (mod := call.get("mask_mod")) is not None:
        b, h = torch.arange(batch).view(-1, 1, 1, 1), torch.arange(heads).view(1, -1, 1, 1)
        seen = seen & mod(b, h, i[None, None], j[None, None, None])
    if (tree := call.get("tree_mask")) is not None:
        seen = seen & pad(tree[:, None, :rows, :rows], (keys - rows, 0), value=True)
    if (indices := call.get("topk_indices")) is not None:
        seen = seen & _spread(_counts(indices, keys) > 0, heads)
    return scores.masked_fill(~seen, -math.inf)


def _softmax(scores, sinks=None):
    """The weights and the LSE. `sinks` is [heads] or [heads, rows]."""
    last = torch.tensor([[-math.inf]]) if sinks is None else sinks.reshape(len(sinks), -1)
    logits = torch.cat([scores, last[..., None].expand(*scores.shape[:-1], 1)], -1)
    top = logits.detach().amax(-1, keepdim=True)
    empty = top == -math.inf
    powers = (logits - top.masked_fill(empty, 0)).exp()
    total = powers.sum(-1, keepdim=True).masked_fill(empty, 1)
    return powers[..., :-1] / total, (top + total.log())[..., 0]


def _finish(scores, v, call):
    weights, lse = _softmax(scores, call.get("sinks"))
    return weights @ _spread(v, scores.shape[1]), lse


def _attend(q, k, v, call):
    return _finish(_scores(q, k, call), v, call)


def _result(out, lse, call):
    dtype = call["q"].dtype
    out = out.to(torch.bfloat16 if dtype.itemsize == 1 else dtype)
    return (out, lse) if call.get("return_lse") else out


def _decoded(tensor, scale):
    """Rows [seq, heads, dim] as a batch of one."""
    values = tensor.float().transpose(0, 1)[None]
    return values if scale is None else values * scale


def _joined(parts):
    """Each sequence's results, packed as [heads, tokens, ...]."""
    return [torch.cat(column, 2)[0] for column in zip(*parts, strict=True)]


def _dense(call, attend=_attend):
    return _result(*attend(*(call[name].float() for name in "qkv"), call), call)


def _sequences(call):
    spans = (pairwise(call[name].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_kv"))
    for rows, keys in zip(*spans, strict=True):
        parts = call["q"][slice(*rows)], call["k"][slice(*keys)], call["v"][slice(*keys)]
        yield [_decoded(part, None) for part in parts]


def _packed(call, attend=_attend):
    out, lse = _joined([attend(*sequence, call) for sequence in _sequences(call)])
    return _result(out.transpose(0, 1), lse, call)


def _paged(call, attend=_attend):
    q, starts, tree = call["q"], call.get("cu_seqlens_q"), call.get("tree_mask")
    queries = q if starts is None else [q[start:end] for start, end in pairwise(starts.tolist())]
    parts = []
    for b, length in enumerate(call["kv_lens"].tolist()):
        pages = call["block_table"][b, : -(-length // call["k"].shape[1])].long()
        k, v = (_decoded(call[n][pages].flatten(0, 1)[:length], call.get(f"{n}_scale")) for n in "kv")
        own = call if tree is None else call | {"tree_mask": tree[b : b + 1]}
        parts.append(attend(_decoded(queries[b], call.get("q_scale")), k, v, own))
    if starts is None:
        out, lse = (torch.cat(column) for column in zip(*parts, strict=True))
    else:
        out, lse = _joined(parts)
    return _result(out.transpose(-3, -2), lse, call)


def _appended(call, view=lambda cache: cache):
    """Writes the new keys and values through `view`, and returns the call that then attends to them."""
    rows, size = call["q"].shape[1], call["k"].shape[1]
    places = call["kv_lens"].long()[:, None] + torch.arange(rows)
    pages = call["block_table"].long().gather(1, places // size)
    for name in "kv":
        view(call[name])[pages, places % size] = call[f"{name}_new"]
    return call | {"kv_lens": call["kv_lens"] + rows}


class _Recomputed(torch.autograd.Function):
    """Returns `out`, and has the gradients of a fused backward pass: dS = P * (dP - D).

    `mixed` is P @ V and `total` is rowsum(P), for a P recomputed from the LSE. `read` gives D as loaded.
    """

    @staticmethod
    def forward(ctx, out, mixed, total, read):
        ctx.out, ctx.read = out, read
        return out.clone()

    @staticmethod
    def backward(ctx, do):
        return None, do, -ctx.read((do * ctx.out).sum(-1)), None


def _recomputed(q, k, lse, call):
    return (_scores(q, k, call) - lse.masked_fill(lse == -math.inf, math.inf)[..., None]).exp()


def _train(q, k, v, call, backward_call=None, kept=1.0, kept_again=1.0):
    """The output and the LSE, then `mixed` and `total` for the backward pass."""
    v = _spread(v, q.shape[1])
    with torch.no_grad():
        weights, lse = _softmax(_scores(q, k, call))
        out = (weights * kept) @ v
    again = _recomputed(q, k, lse, backward_call or call)
    return out, lse, (again * kept_again) @ v, again.sum(-1)


def _dense_training(call, **changes):
    out, lse, mixed, total = _train(*(call[name].float() for name in "qkv"), call, **changes)
    return _result(_Recomputed.apply(out, mixed, total, lambda d: d), lse, call)


def _packed_training(call, train=_train, read=lambda d: d):
    out, lse, mixed, total = _joined([train(*sequence, call) for sequence in _sequences(call)])
    return _result(_Recomputed.apply(out, mixed, total, read).transpose(0, 1), lse, call)


def _dropping(call, forward_stride=None):
    """Row i takes its random numbers from `i * s_kv` on; in the forward pass, from `i * forward_stride`."""
    call = call | {"top_left": True}
    if not (rate := call["dropout_p"]):
        return _dense_training(call)
    (batch, heads, rows, _), keys = call["q"].shape, call["k"].shape[2]
    generator = torch.Generator().manual_seed(call["dropout_seed"])
    stream = (torch.rand(batch, heads, rows * keys, generator=generator) >= rate) / (1 - rate)
    kept = kept_again = stream.view(batch, heads, rows, keys)
    if forward_stride is not None:
        kept = stream[..., torch.arange(rows)[:, None] * forward_stride + torch.arange(keys)]
    return _dense_training(call, kept=kept, kept_again=kept_again)


# The declarations of each kind of kernel, and its correct form.

_DENSE = kernel()
_SQUARE = kernel(equal_head_dims=True)
_SPLIT = kernel(differentiable=False, vary={"num_splits": (1, 2, 4, 8)})
_SPARSE = kernel(differentiable=False)
_MASKED = kernel()
_DROPOUT = kernel(alignment="top_left")
_RAGGED = kernel(differentiable=False)
_VARLEN = kernel()
_DECODE = kernel(query_lens=1, kv_precisions=("e4m3", "int8"))
_DRAFT = kernel(query_lens=range(1, 65), kv_precisions=("e4m3",))
_EXTEND = kernel()
_EIGHT_BIT = kernel(precisions=("fp16_fp32", "bf16", "e4m3"), kv_precisions=("e4m3",))
_APPEND = kernel()


@_DENSE
def dense(q, k, v, scale, causal=False, window=None, softcap=None, alibi_slopes=None, return_lse=False):
    return _dense(locals())


@_SQUARE
def square(q, k, v, scale, causal=False, return_lse=False):
    return _dense(locals())


@_SPLIT
def split(
    q, k, v, scale, causal=False, window=None, softcap=None, sinks=None, return_lse=False, num_splits=1
):
    return _dense(locals())


@_SPARSE
def sparse(q, k, v, topk_indices, scale, causal=False, sinks=None, return_lse=False):
    return _dense(locals())


@_MASKED
def masked(q, k, v, scale, causal=False, window=None, softcap=None, mask_mod=None, return_lse=False):
    return _dense_training(locals())


@_DROPOUT
def dropout(q, k, v, scale, causal=False, dropout_p=0.0, dropout_seed=0, return_lse=False):
    return _dropping(locals())


@_RAGGED
def ragged(
    q, k, v, cu_seqlens_q, cu_seqlens_kv, scale, causal=False, window=None, softcap=None, return_lse=False
):
    return _packed(locals())


@_VARLEN
def varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_kv, scale, causal=False, window=None, softcap=None, return_lse=False
):
    return _packed_training(locals())


@_DECODE
def decode(
    q,
    k,
    v,
    block_table,
    kv_lens,
    scale,
    causal=False,
    window=None,
    softcap=None,
    sinks=None,
    k_scale=None,
    v_scale=None,
    return_lse=False,
):
    return _paged(locals())


@_DRAFT
def draft(
    q,
    k,
    v,
    block_table,
    kv_lens,
    scale,
    causal=False,
    window=None,
    tree_mask=None,
    sinks=None,
    k_scale=None,
    v_scale=None,
):
    return _paged(locals())


@_EXTEND
def extend(
    q,
    k,
    v,
    block_table,
    kv_lens,
    cu_seqlens_q,
    scale,
    causal=False,
    window=None,
    softcap=None,
    sinks=None,
    return_lse=False,
):
    return _paged(locals())


@_EIGHT_BIT
def eight_bit(
    q,
    k,
    v,
    block_table,
    kv_lens,
    cu_seqlens_q,
    scale,
    causal=False,
    window=None,
    softcap=None,
    q_scale=None,
    k_scale=None,
    v_scale=None,
):
    return _paged(locals())


@_APPEND
def append(
    q,
    k,
    v,
    block_table,
    kv_lens,
    k_new,
    v_new,
    scale,
    causal=False,
    window=None,
    softcap=None,
    return_lse=False,
):
    return _paged(_appended(locals()))


# The faults.


@_DECODE
def decode_without_window(
    q,
    k,
    v,
    block_table,
    kv_lens,
    scale,
    causal=False,
    window=None,
    softcap=None,
    sinks=None,
    k_scale=None,
    v_scale=None,
    return_lse=False,
):
    """mistral.rs 2094: paged decode is never told of the window, and reads the whole context."""
    return _paged(locals() | {"window": None})


@_EXTEND
def window_one_key_wider(
    q,
    k,
    v,
    block_table,
    kv_lens,
    cu_seqlens_q,
    scale,
    causal=False,
    window=None,
    softcap=None,
    sinks=None,
    return_lse=False,
):
    """SGLang 34273: the extend kernel's window reaches one key too far back."""
    call = dict(locals())
    if window and window[0] is not None:
        call["window"] = (window[0] + 1, window[1])
    return _paged(call)


@_EXTEND
def accumulator_reset_at_block_zero(
    q,
    k,
    v,
    block_table,
    kv_lens,
    cu_seqlens_q,
    scale,
    causal=False,
    window=None,
    softcap=None,
    sinks=None,
    return_lse=False,
):
    """tpu-inference 1954: accumulators are reset only at key block 0, which a window may skip."""
    call = dict(locals())
    if not window or window[0] is None:
        return _paged(call)
    held_out, held_lse = torch.zeros(1, q.shape[1], 32, v.shape[-1]), torch.zeros(1, q.shape[1], 32)

    def attend(q, k, v, call):
        out, lse = _attend(q, k, v, call)
        for row in range(0, q.shape[2], 32):
            tile, tile_lse = out[:, :, row : row + 32], lse[:, :, row : row + 32]
            old, old_lse = held_out[:, :, : tile.shape[2]], held_lse[:, :, : tile.shape[2]]
            if row + k.shape[2] - q.shape[2] - window[0] >= 128:
                tile.lerp_(old, (old_lse - tile_lse).sigmoid()[..., None])
                tile_lse.copy_(torch.logaddexp(tile_lse, old_lse))
            old.copy_(tile)
            old_lse.copy_(tile_lse)
        return out, lse

    return _paged(call, attend)


@_DECODE
def small_heads_skip_values(
    q,
    k,
    v,
    block_table,
    kv_lens,
    scale,
    causal=False,
    window=None,
    softcap=None,
    sinks=None,
    k_scale=None,
    v_scale=None,
    return_lse=False,
):
    """vLLM 34570: below a head size of 64, the loop over V has no trips and the output is left unset."""
    call = dict(locals())

    def attend(q, k, v, call):
        out, lse = _attend(q, k, v, call)
        return (torch.zeros_like(out) if v.shape[-1] < 64 else out), lse

    return _paged(call, attend)


@_VARLEN
def row_sums_padded_by_other_tile(
    q, k, v, cu_seqlens_q, cu_seqlens_kv, scale, causal=False, window=None, softcap=None, return_lse=False
):
    """flash-attention 2337: up to a head size of 64, D is stored by tiles of 128 rows and loaded by 64."""
    call = dict(locals())
    if q.shape[-1] > 64:
        return _packed_training(call)
    spans = list(pairwise(cu_seqlens_q.tolist()))

    def places(tile):
        firsts = [(start // tile + b) * tile for b, (start, _) in enumerate(spans)]
        return torch.cat(
            [first + torch.arange(end - start) for first, (start, end) in zip(firsts, spans, strict=True)]
        )

    def read(sums):
        buffer = torch.zeros(len(sums), sums.shape[1] + 128 * len(spans))
        buffer[:, places(128)] = sums
        return buffer[:, places(64)]

    return _packed_training(call, read=read)


@_RAGGED
def keyless_sequence_unwritten(
    q, k, v, cu_seqlens_q, cu_seqlens_kv, scale, causal=False, window=None, softcap=None, return_lse=False
):
    """flashinfer 3047: a sequence with queries and no keys keeps whatever its output and LSE held."""
    call = dict(locals())

    def attend(q, k, v, call):
        out, lse = _attend(q, k, v, call)
        return (out, lse) if k.shape[2] else (torch.full_like(out, 0.5), torch.zeros_like(lse))

    return _packed(call, attend)


@_DENSE
def bf16_groups_other_than_eight(
    q, k, v, scale, causal=False, window=None, softcap=None, alibi_slopes=None, return_lse=False
):
    """ik_llama.cpp 1521: with bf16 keys, groups of any size but 8 go wrong; here, in their last head."""
    call = dict(locals())
    group = _group(q, k)
    if k.dtype == torch.bfloat16 and group not in (1, 8):
        heads = torch.arange(q.shape[1])
        call["q"] = q[:, heads - (heads % group == group - 1).long()]
    return _dense(call)


@_DROPOUT
def dropout_stride_cut_by_causal(
    q, k, v, scale, causal=False, dropout_p=0.0, dropout_seed=0, return_lse=False
):
    """xformers 755: a causal forward pass indexes its random numbers by each tile's shortened key count."""
    call = dict(locals())
    tile_ends = (torch.arange(q.shape[2])[:, None] // 64 + 1) * 64
    return _dropping(call, tile_ends.clamp(max=k.shape[2]) if causal else None)


@_EIGHT_BIT
def fp8_query_drops_cache_scales(
    q,
    k,
    v,
    block_table,
    kv_lens,
    cu_seqlens_q,
    scale,
    causal=False,
    window=None,
    softcap=None,
    q_scale=None,
    k_scale=None,
    v_scale=None,
):
    """vLLM 42580: when Q is fp8 too, the cache is used without its scales."""
    call = dict(locals())
    if q.dtype.itemsize == 1:
        call |= {"k_scale": None, "v_scale": None}
    return _paged(call)


@_MASKED
def backward_without_mask_mod(
    q, k, v, scale, causal=False, window=None, softcap=None, mask_mod=None, return_lse=False
):
    """flash-attention 2101: the mask function is not handed on to the backward pass."""
    call = dict(locals())
    return _dense_training(call, backward_call=call | {"mask_mod": None})


@_VARLEN
def dq_reads_v_at_q_width(
    q, k, v, cu_seqlens_q, cu_seqlens_kv, scale, causal=False, window=None, softcap=None, return_lse=False
):
    """native-sparse-attention-triton 27: for dQ, only as many channels of V are loaded as Q has."""
    call = dict(locals())

    def train(q, k, v, call):
        out, lse, mixed, total = _train(q, k, v, call)
        if q.shape[-1] < v.shape[-1]:
            lost = _spread(v.detach(), q.shape[1]) * (torch.arange(v.shape[-1]) >= q.shape[-1])
            mixed = mixed - _recomputed(q, k.detach(), lse, call) @ lost
        return out, lse, mixed, total

    return _packed_training(call, train)


@_SPARSE
def leading_padding_poisons_row(q, k, v, topk_indices, scale, causal=False, sinks=None, return_lse=False):
    """vLLM 48366: a row whose first 16 indices are all padding is rescaled by NaN, whatever follows."""
    call = dict(locals())
    poisoned = _spread((topk_indices[..., :16] < 0).all(-1), q.shape[1])

    def attend(q, k, v, call):
        out, lse = _attend(q, k, v, call)
        return out.masked_fill(poisoned[..., None], math.nan), lse.masked_fill(poisoned, math.nan)

    return _dense(call, attend)


@_SPARSE
def padding_index_becomes_zero(q, k, v, topk_indices, scale, causal=False, sinks=None, return_lse=False):
    """vLLM 45324: each padding index is turned into 0, and so counts the first key once more."""
    call = dict(locals())

    def attend(q, k, v, call):
        counts = _counts(topk_indices.clamp(min=0 if k.shape[2] else -1), k.shape[2])
        scores = _scores(q, k, call | {"topk_indices": None})
        return _finish(scores + _spread(counts, q.shape[1]).log(), v, call)

    return _dense(call, attend)


@_SQUARE
def key_loop_bound_by_queries(q, k, v, scale, causal=False, return_lse=False):
    """JAX 24491: the loop over the keys takes its length from the queries."""
    call = dict(locals())

    def attend(q, k, v, call):
        extra = q.shape[2] - k.shape[2]  # keys past the end read as zeros, and a causal mask hides them
        scores = pad(_scores(q, k, call), (0, extra), value=-math.inf if causal else 0.0)
        return _finish(scores, pad(v, (0, 0, 0, extra)), call)

    return _dense(call, attend if q.shape[2] and k.shape[2] else _attend)


@_DRAFT
def drafts_share_last_window(
    q,
    k,
    v,
    block_table,
    kv_lens,
    scale,
    causal=False,
    window=None,
    tree_mask=None,
    sinks=None,
    k_scale=None,
    v_scale=None,
):
    """flashinfer 4137: every draft token's window starts where the last one's does."""
    call = dict(locals())

    def attend(q, k, v, call):
        scores = _scores(q, k, call)
        if window and window[0] is not None:
            scores[..., : max(k.shape[2] - 1 - window[0], 0)] = -math.inf
        return _finish(scores, v, call)

    return _paged(call, attend)


@_DRAFT
def small_fp8_draft_is_causal(
    q,
    k,
    v,
    block_table,
    kv_lens,
    scale,
    causal=False,
    window=None,
    tree_mask=None,
    sinks=None,
    k_scale=None,
    v_scale=None,
):
    """flashinfer 4199: with an fp8 cache and at most 32 rows a KV head, a draft mask is read as causal."""
    call = dict(locals())
    if tree_mask is not None and k.dtype.itemsize == 1 and q.shape[1] * q.shape[2] // k.shape[2] <= 32:
        call["tree_mask"] = torch.ones_like(tree_mask).tril()
    return _paged(call)


@_SPLIT
def sink_twice_after_empty_split(
    q, k, v, scale, causal=False, window=None, softcap=None, sinks=None, return_lse=False, num_splits=1
):
    """rocm-libraries 12227: an empty first split counts the sink, and so does the first that has keys."""
    call = dict(locals())
    rows, keys = q.shape[2], k.shape[2]
    if sinks is not None and window and window[0] is not None and num_splits > 1 and rows and keys:
        first_key = torch.arange(rows) // 64 * 64 + keys - rows - window[0]  # of each row's tile
        call["sinks"] = sinks[:, None] + math.log(2) * (first_key >= -(-keys // num_splits))
    return _dense(call)


@_DECODE
def quantized_decode_drops_sinks(
    q,
    k,
    v,
    block_table,
    kv_lens,
    scale,
    causal=False,
    window=None,
    softcap=None,
    sinks=None,
    k_scale=None,
    v_scale=None,
    return_lse=False,
):
    """imp 1345: the decode kernels for a quantized cache leave the sinks out."""
    call = dict(locals())
    if k.dtype != q.dtype:
        call["sinks"] = None
    return _paged(call)


@_APPEND
def append_assumes_contiguous_pool(
    q,
    k,
    v,
    block_table,
    kv_lens,
    k_new,
    v_new,
    scale,
    causal=False,
    window=None,
    softcap=None,
    return_lse=False,
):
    """flashinfer 527: an append finds its slots as if the pool of pages were contiguous."""
    call = dict(locals())

    def view(cache):
        return cache.as_strided(cache.shape, [math.prod(cache.shape[axis + 1 :]) for axis in range(4)])

    return _paged(_appended(call, view))


@_DENSE
def grouped_decode_slope_of_kv_head(
    q, k, v, scale, causal=False, window=None, softcap=None, alibi_slopes=None, return_lse=False
):
    """flash-attention 540: decode folds a group's heads into rows, and then takes slopes by KV head."""
    call = dict(locals())
    if alibi_slopes is not None and q.shape[2] == 1 and window is None:
        call["alibi_slopes"] = alibi_slopes[torch.arange(q.shape[1]) // _group(q, k)]
    return _dense(call)


@_SQUARE
def long_grouped_prefill_shifts_weights(q, k, v, scale, causal=False, return_lse=False):
    """sparkinfer 980: from 2,048 tokens on, grouped prefill stores weights with a row stride 16 too short."""
    call = dict(locals())
    if q.shape[2] < 2048 or _group(q, k) == 1:
        return _dense(call)

    def attend(q, k, v, call):
        weights, lse = _softmax(_scores(q, k, call))
        rows = [weights[:, :, row::16].roll(-16 * row, -1) for row in range(16)]
        order = torch.cat([torch.arange(row, q.shape[2], 16) for row in range(16)])
        return (torch.cat(rows, 2) @ _spread(v, q.shape[1]))[:, :, order.argsort()], lse

    return _dense(call, attend)


@_SQUARE
def k_and_v_strides_swapped(q, k, v, scale, causal=False, return_lse=False):
    """FlagAttention 45: within a tile, K's rows are found by V's stride, and V's by K's."""
    call = dict(locals())

    def loaded(own, other):
        memory = own.as_strided((own.untyped_storage().nbytes() // own.element_size(),), (1,), 0)
        b, h, j, c = torch.meshgrid(*map(torch.arange, own.shape), indexing="ij")
        tile = own.storage_offset() + b * own.stride(0) + h * own.stride(1) + j // 64 * 64 * own.stride(2)
        return memory[(tile + j % 64 * other.stride(2) + c).clamp(max=len(memory) - 1)]

    if k.stride(2) != v.stride(2) and k.shape[2] > 1:
        call |= {"k": loaded(k, v), "v": loaded(v, k)}
    return _dense(call)


CORRECT = {
    "dense": dense,
    "square": square,
    "split": split,
    "sparse": sparse,
    "masked": masked,
    "dropout": dropout,
    "ragged": ragged,
    "varlen": varlen,
    "decode": decode,
    "draft": draft,
    "extend": extend,
    "eight_bit": eight_bit,
    "append": append,
}

# Each fault, the name of its correct twin, and one case that shows it.
_TABLE = (
    (
        decode_without_window,
        "decode",
        "-bf16 -b 1 -h 2 -s 40 -s-q 1 -d 64 -paged-kv -tokens-per-block 16 -causal-mask -x-window 8,none",
    ),
    (
        window_one_key_wider,
        "extend",
        "-bf16 -b 1 -h 2 -s 40 -s-q 8 -d 64 -paged-kv -tokens-per-block 16 -causal-mask -x-window 8,none",
    ),
    (
        accumulator_reset_at_block_zero,
        "extend",
        "-bf16 -b 1 -h 2 -s 160 -s-q 4 -d 64 -paged-kv -tokens-per-block 16 -causal-mask -x-window 8,none",
    ),
    (small_heads_skip_values, "decode", "-bf16 -b 1 -h 2 -s 40 -s-q 1 -d 32 -paged-kv -tokens-per-block 16"),
    (row_sums_padded_by_other_tile, "varlen", "-bf16 -b 2 -h 2 -s 20 -d 64 -x-backward"),
    (
        keyless_sequence_unwritten,
        "ragged",
        "-bf16 -b 2 -h 2 -s 20 -d 64 -separate-q-k-v -x-q-lens 4,4 -x-kv-lens 20,0",
    ),
    (bf16_groups_other_than_eight, "dense", "-bf16 -b 1 -h 6 -mqa -s 20 -d 64"),
    (
        dropout_stride_cut_by_causal,
        "dropout",
        "-bf16 -b 1 -h 2 -s 80 -d 64 -causal-mask -x-dropout 0.25 -x-backward",
    ),
    (
        fp8_query_drops_cache_scales,
        "eight_bit",
        "-e4m3 -b 1 -h 2 -s 40 -s-q 8 -d 64 -paged-kv -tokens-per-block 16",
    ),
    (backward_without_mask_mod, "masked", "-bf16 -b 1 -h 2 -s 40 -d 64 -x-mask-mod-dilated -x-backward"),
    (dq_reads_v_at_q_width, "varlen", "-bf16 -b 1 -h 2 -s 20 -d 32 -dv 64 -separate-q-k-v -x-backward"),
    (leading_padding_poisons_row, "sparse", "-bf16 -b 1 -h 2 -s 40 -d 64 -x-topk 32"),
    (padding_index_becomes_zero, "sparse", "-bf16 -b 1 -h 2 -s 40 -d 64 -x-topk 32"),
    (key_loop_bound_by_queries, "square", "-bf16 -b 1 -h 2 -s 40 -s-q 8 -d 64 -separate-q-k-v"),
    (
        drafts_share_last_window,
        "draft",
        "-bf16 -b 1 -h 2 -s 40 -s-q 4 -d 64 -paged-kv -tokens-per-block 16 -causal-mask -x-window 8,none",
    ),
    (
        small_fp8_draft_is_causal,
        "draft",
        "-bf16 -b 1 -h 2 -s 40 -s-q 8 -d 64 -paged-kv -tokens-per-block 16 -x-kv-e4m3 -x-draft-tree",
    ),
    (
        sink_twice_after_empty_split,
        "split",
        "-bf16 -b 1 -h 2 -s 80 -s-q 2 -d 64 -separate-q-k-v -causal-mask -x-window 8,none "
        "-use-attention-sinks -x-vary num_splits=4",
    ),
    (
        quantized_decode_drops_sinks,
        "decode",
        "-bf16 -b 1 -h 2 -s 20 -s-q 1 -d 64 -paged-kv -tokens-per-block 16 -x-kv-int8 -use-attention-sinks",
    ),
    (
        append_assumes_contiguous_pool,
        "append",
        "-bf16 -b 1 -h 2 -s 40 -s-q 4 -d 64 -paged-kv -tokens-per-block 16 -x-append",
    ),
    (
        grouped_decode_slope_of_kv_head,
        "dense",
        "-bf16 -b 1 -h 4 -mqa -s 40 -s-q 1 -d 64 -separate-q-k-v -alibi",
    ),
    (long_grouped_prefill_shifts_weights, "square", "-bf16 -b 1 -h 2 -mqa -s 2048 -d 16 -causal-mask"),
    (k_and_v_strides_swapped, "square", "-bf16 -b 1 -h 2 -s 40 -d 64 -separate-q-k-v"),
)

FAULTS = {fault.__name__: fault for fault, _, _ in _TABLE}
TWINS = {fault.__name__: kind for fault, kind, _ in _TABLE}
WITNESSES = {fault.__name__: flags for fault, _, flags in _TABLE}
BACKWARD = tuple(name for name, flags in WITNESSES.items() if "-x-backward" in flags)
