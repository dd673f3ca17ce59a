"""What serving engines' kernels do, in plain torch, with a switch for each quiet fault.

Each is a kernel by its name: `fmha-harness check tests/oracle/zoo_serving.py:rotary_by_row`.
"""

import inspect
import math
from functools import partial

import torch

from fmha_harness import kernel

OFF = {"causal": False, "rotary_interleaved": False, "return_lse": False, "num_splits": 1}


def capped_and_sloped(score, b, h, i, j):
    return 20 * torch.tanh(score / 20) - (i - j).abs() * 0.01 * (h + 1)


def striped(b, h, i, j):
    return (j // 5 + h) % 3 != i % 3


def rotate(x, first, cos, sin, interleaved, on):
    """x is [heads, length, dim], and its first row is at position `first`."""
    cos, sin = (table[first : first + x.shape[1]] for table in (cos, sin))
    if on("rotary_tables_in_16_bits"):
        cos, sin = cos.bfloat16().float(), sin.bfloat16().float()
    half, y = cos.shape[1], x.float().clone()
    pairs = (slice(0, half), slice(half, 2 * half))
    if interleaved:
        pairs = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    elif on("rotary_pairs_span_the_head"):
        pairs = (slice(0, half), slice(x.shape[2] // 2, x.shape[2] // 2 + half))
    a, b = (x.float()[..., channels] for channels in pairs)
    y[..., pairs[0]], y[..., pairs[1]] = a * cos - b * sin, a * sin + b * cos
    return y.to(x.dtype)


def visible_keys(b, heads, queries, keys, given, on):
    """[heads, queries, keys]"""
    h, i, j = torch.arange(heads)[:, None, None], torch.arange(queries)[:, None], torch.arange(keys)
    offset = keys - queries
    visible = torch.ones(heads, queries, keys, dtype=torch.bool)
    if given.get("causal"):
        visible &= j <= i + offset
    if given.get("window"):
        left, right = (keys + queries if side is None else side for side in given["window"])
        visible &= (j >= i + offset - left) & (j <= i + offset + right)
    if mask_mod := given.get("mask_mod"):
        row = i + offset * on("mod_gets_the_position")
        mask = mask_mod(torch.tensor(b), h * (not on("mod_gets_head_0")), row, j)
        if on("mask_mod_skipped_for_one_query") and queries == 1:
            mask = mask | True
        visible &= mask
    if given.get("tree_mask") is not None and not (on("tree_skipped_for_two_tokens") and queries == 2):
        tree = given["tree_mask"][0 if on("tree_of_first_sequence") else b, :queries, :queries]
        visible[..., offset:] &= tree.tril() if on("tree_lower_triangle") else tree
    if given.get("block_mask") is not None:
        size, blocks = given["block_size"], given["block_mask"][b]
        row = (i + max(offset, 0)).clamp(max=max(queries - 1, 0)) if on("blocks_by_position") else i
        seen = blocks[:1] if on("blocks_of_first_head") else blocks
        visible &= seen[:, row // size, j // size] | (j >= keys // size * size) & bool(
            on("last_block_always_seen")
        )
    if given.get("topk") is not None:
        chosen = given["topk"].long()
        if on("topk_stops_at_padding"):
            chosen = chosen.where((chosen < 0).cumsum(-1) == 0, -1)
        if on("topk_reads_128"):
            chosen = chosen[..., :128]
        chosen = chosen.where(chosen >= 0, max(keys - 1, 0) if on("topk_padding_is_last_key") else keys)
        marks = torch.zeros(len(chosen), queries, keys + 1, dtype=torch.bool).scatter_(2, chosen, True)
        visible &= marks[..., :keys].repeat_interleave(heads // len(chosen), 0)
    return visible


def attend(b, q, k, v, given, splits, on):
    """One sequence, as [heads, length, dim]."""
    (heads, queries, _), keys = q.shape, k.shape[1]
    v = v.float()
    scores = grouped(q.float(), k.float().mT) * given["scale"]
    if given.get("bias") is not None:
        scores = scores + given["bias"][b, :, :queries, :keys].float()
    if score_mod := given.get("score_mod"):
        h, i = torch.arange(heads)[:, None, None], torch.arange(queries)[:, None]
        i = i + (keys - queries) * on("mod_gets_the_position")
        factor = given["scale"] if on("score_mod_before_scale") else 1
        scores = factor * score_mod(
            scores / factor, torch.tensor(b), h * (not on("mod_gets_head_0")), i, torch.arange(keys)
        )
    scores = scores.masked_fill(~visible_keys(b, heads, queries, keys, given, on), -math.inf)
    if on("splits_drop_the_remainder") and splits > 1:
        scores, v = scores[..., : keys // splits * splits], v[:, : keys // splits * splits]
    parts = list(zip(scores.tensor_split(splits, 2), v.tensor_split(splits, 1), strict=True))
    sums = torch.stack([log_sum_exp(part) for part, _ in parts], -1)
    outs = torch.stack([grouped(softmax(part), values) for part, values in parts], -1)
    shares = softmax(sums)
    if on("splits_are_averaged") and splits > 4:
        shares = (sums > -math.inf) / (sums > -math.inf).sum(-1, keepdim=True).clamp(min=1)
    if on("empty_splits_count") and splits > 1:
        shares = softmax(sums.nan_to_num(neginf=0.0))
    out = (outs * shares[:, :, None]).sum(-1)
    lse = log_sum_exp(sums)
    return out.masked_fill((lse == -math.inf)[..., None], math.nan if on("nan_in_empty_rows") else 0), lse


def grouped(x, y):
    """x @ y, where each head of y serves a group of x's."""
    product = x.reshape(len(y), len(x) // len(y) * x.shape[1], x.shape[2]) @ y
    return product.view(*x.shape[:2], y.shape[2])


def log_sum_exp(x):
    empty = (x == -math.inf).all(-1)
    return x.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -math.inf)


def softmax(x):
    empty = (x == -math.inf).all(-1, keepdim=True)
    return x.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def validate(q_heads, k, given, on):
    table, lengths = given.get("block_table"), given["kv_lens"]
    if q_heads % k.shape[2] and not on("takes_any_heads"):
        raise ValueError("the KV heads must divide the heads")
    if lengths.max() > table.shape[1] * k.shape[1] and not on("clamps_lengths"):
        raise ValueError("a length is past the table")
    if table.max() >= len(k) and not on("wraps_pages"):
        raise ValueError("a page is past the pool")


def serving(names, *switches, **declared):
    """A kernel that has the parameters in `names`. Its q is bhsd, unless it has a table or is packed."""
    on, names, memory = switches.count, ["scale", "causal", *names.split()], {}

    def remembered(name, tensor):
        """As a plan that is made on the host, and kept for as long as the tensor is the same."""
        if on(f"plans_{name}_once") and memory.get(name, [None])[0] is tensor:
            return memory[name][1]
        memory[name] = (tensor, tensor.clone())
        return tensor

    def attention(q, k, v, **given):
        given |= {name: declared[name] for name in ("score_mod", "mask_mod") if name in declared}
        packed, paged = "cu_seqlens_q" in given, "block_table" in given
        if declared.get("validates"):
            validate(q.shape[-2], k, given, on)
            given["kv_lens"] = given["kv_lens"].clamp(max=given["block_table"].shape[1] * k.shape[1])
            given["block_table"] = given["block_table"] % len(k)
            if q.shape[-2] % k.shape[2]:
                return torch.zeros_like(q)
        starts = remembered("starts", given["cu_seqlens_q"]).tolist() if packed else None

        def rows_of(tensor, b):
            if packed:
                return tensor[starts[b] : starts[b + 1]].transpose(0, 1)
            return tensor[b].transpose(0, 1) if paged else tensor[b]

        batch, outs, sums = len(starts) - 1 if packed else len(q), [], []
        lengths = None if given.get("kv_lens") is None else remembered("lengths", given["kv_lens"]).tolist()
        table = remembered("table", given["block_table"]).long() if paged else None
        if on("shared_values_are_the_last_channels"):
            v = k[..., -v.shape[-1] :]
        if on("shared_values_keep_the_keys_scale"):
            v = v * (1 - 2**-6)
        for b in range(batch):
            query = rows_of(q, b)
            queries = query.shape[1]
            old = k.shape[2] if lengths is None else lengths[0 if on("one_length_for_all") else b]
            if on("lengths_rounded_down_to_8") and old > 64:
                old = old // 8 * 8
            appends = given.get("k_new") is not None
            keys = old + queries * appends
            if on("position_from_capacity") and given.get("causal"):
                given["window"] = (None, k.shape[2] - keys)
            if "max_seqlen_kv" in given:
                most = given["max_seqlen_q" if on("keys_end_at_max_q") else "max_seqlen_kv"]
                keys = min(keys, most // 64 * 64 if on("max_kv_rounded_down") and most > 256 else most)
            j = torch.arange(keys)
            place = (table[b, j // k.shape[1]], j % k.shape[1]) if paged else (b, slice(None), j)
            turn = lambda x, first: x  # noqa: E731
            if given.get("rotary_cos") is not None:
                tables = given["rotary_cos"], given["rotary_sin"], given.get("rotary_interleaved")
                turn = lambda x, first, tables=tables: rotate(x, first, *tables, on)  # noqa: E731
            query = turn(query, 0 if on("rotary_by_row") else keys - queries)
            key, value = (t[place].transpose(0, 1) if paged else t[place] for t in (k, v))
            if appends:
                new_k, new_v = turn(rows_of(given["k_new"], b), old), rows_of(given["v_new"], b)
                key, value = torch.cat([key[:, :old], new_k], 1), torch.cat([value[:, :old], new_v], 1)
                stored_k = rows_of(given["k_new"], b) if on("caches_unrotated_keys") else new_k
                write(k, v, place, old, stored_k, new_v, paged, on)
            else:
                key = turn(key, 0)
            splits = given.get("num_splits", 1)
            if on("splits_by_batch_size"):
                splits = 1 if batch > 1 else 3
            if on("splits_by_longest_sequence"):
                splits = 1 + max(lengths) // 200 % 5
            if on("first_sequence_splits_otherwise"):
                splits = 1 + (b > 0)
            topk = None if given.get("topk_indices") is None else rows_of(given["topk_indices"], b)
            if on("scores_leave_out_the_tail"):
                query = query * (torch.arange(query.shape[2]) < v.shape[-1])
            causal = given.get("causal") and not on("position_from_capacity")
            out, lse = attend(b, query, key, value, given | {"topk": topk, "causal": causal}, splits, on)
            if on("grid_from_max_q_rounded_down") and given["max_seqlen_q"] > 16:
                out[:, given["max_seqlen_q"] // 16 * 16 :] = 0
            outs.append(out.to(q.dtype).transpose(0, 1) if packed or paged else out.to(q.dtype))
            sums.append(lse)
        if on("advances_the_lengths") and given.get("k_new") is not None:
            given["kv_lens"] += 1
        out = torch.cat(outs) if packed else torch.stack(outs)
        return (out, torch.cat(sums, 1) if packed else torch.stack(sums)) if given.get("return_lse") else out

    positional = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in "qkv"]
    named = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, **{} if name in ALWAYS else {"default": OFF.get(name)}
        )
        for name in names
    ]
    attention.__signature__ = inspect.Signature(positional + named)
    return kernel(devices="cpu", **{"precisions": ("fp16_fp32", "bf16", "fp32")} | declared)(attention)


def write(k, v, place, old, new_k, new_v, paged, on):
    new = tuple(index[old:] if isinstance(index, torch.Tensor) else index for index in place)
    if on("append_stays_in_its_page") and paged and len(new[0]):
        new = (new[0][:1].expand(len(new[0])), new[1])
    for cache, values in ((k, new_k), (v, new_v))[: 1 if on("append_forgets_v") else 2]:
        cache[new] = values.transpose(0, 1) if paged else values
    if on("append_clears_the_next_slot") and not paged and old + new_k.shape[1] < k.shape[2]:
        k[place[0], :, old + new_k.shape[1]] = 0


ALWAYS = ("scale", "block_table", "cu_seqlens_q", "max_seqlen_q", "max_seqlen_kv")
PAGED = "block_table kv_lens"
ROTARY = "rotary_cos rotary_sin rotary_interleaved"
MLA = {"head_dims": ((576, 512), (96, 64), (64, 64)), "shared_kv": True}

CORRECT = {
    "bias": partial(serving, "bias window"),
    "score_mod": partial(serving, "score_mod"),
    "mask_mod": partial(serving, "mask_mod"),
    "declared_score_mod": partial(serving, "", score_mod=capped_and_sloped),
    "declared_mask_mod": partial(serving, "", mask_mod=striped),
    "tree": partial(serving, "tree_mask"),
    "topk": partial(serving, "topk_indices"),
    "blocks": partial(serving, "block_mask block_size"),
    "padded": partial(serving, "kv_lens"),
    "append": partial(serving, "kv_lens k_new v_new"),
    "paged_append": partial(serving, f"{PAGED} k_new v_new {ROTARY}", cache="hnd", fused_cache=1),
    "rotary": partial(serving, ROTARY),
    "longest": partial(serving, f"{PAGED} cu_seqlens_q max_seqlen_q max_seqlen_kv"),
    "mla": partial(serving, PAGED, validates=True, **MLA),
    "splits": partial(serving, "num_splits window", vary={"num_splits": (1, 2, 8)}),
    "invariant": partial(serving, PAGED, batch_invariant=True),
    "replay": partial(serving, f"{PAGED} cu_seqlens_q", replayable=True),
    "validating": partial(serving, PAGED, validates=True),
    "undefined": partial(serving, "window return_lse", "nan_in_empty_rows", empty_rows="undefined"),
    "everything": partial(
        serving,
        f"{PAGED} cu_seqlens_q k_new v_new {ROTARY} bias score_mod "
        "mask_mod tree_mask topk_indices block_mask "
        "block_size window return_lse max_seqlen_q max_seqlen_kv",
        replayable=True,
        fused_cache=0,
    ),
    "every_declaration": partial(
        serving,
        "kv_lens k_new v_new num_splits",
        "nan_in_empty_rows",
        score_mod=capped_and_sloped,
        mask_mod=striped,
        vary={"num_splits": (1, 2, 8)},
        batch_invariant=True,
        empty_rows="undefined",
    ),
}
BETWEEN_THEM_ALL = ("everything", "every_declaration", "mla")
"""These three have every parameter and declaration."""
SWITCHES = {
    "score_mod": "mod_gets_the_position mod_gets_head_0 score_mod_before_scale",
    "mask_mod": "mod_gets_the_position mod_gets_head_0 mask_mod_skipped_for_one_query",
    "declared_score_mod": "mod_gets_the_position mod_gets_head_0 score_mod_before_scale",
    "declared_mask_mod": "mod_gets_the_position mod_gets_head_0 mask_mod_skipped_for_one_query",
    "tree": "tree_of_first_sequence tree_lower_triangle tree_skipped_for_two_tokens",
    "topk": "topk_stops_at_padding topk_padding_is_last_key topk_reads_128",
    "blocks": "blocks_by_position blocks_of_first_head last_block_always_seen",
    "padded": "one_length_for_all lengths_rounded_down_to_8 position_from_capacity",
    "append": "append_forgets_v append_clears_the_next_slot advances_the_lengths",
    "paged_append": "append_stays_in_its_page caches_unrotated_keys",
    "rotary": "rotary_by_row rotary_tables_in_16_bits rotary_pairs_span_the_head",
    "longest": "keys_end_at_max_q max_kv_rounded_down grid_from_max_q_rounded_down",
    "mla": "shared_values_are_the_last_channels scores_leave_out_the_tail shared_values_keep_the_keys_scale",
    "splits": "splits_drop_the_remainder splits_are_averaged empty_splits_count",
    "invariant": "splits_by_batch_size splits_by_longest_sequence first_sequence_splits_otherwise",
    "replay": "plans_lengths_once plans_table_once plans_starts_once",
    "validating": "takes_any_heads clamps_lengths wraps_pages",
}
FAULTS = {
    f"{base}_{switch}" if "mod" in base else switch: partial(CORRECT[base], switch)
    for base, switches in SWITCHES.items()
    for switch in switches.split()
}


def __getattr__(name):
    if name not in CORRECT | FAULTS:
        raise AttributeError(name)
    return (CORRECT | FAULTS)[name]()
