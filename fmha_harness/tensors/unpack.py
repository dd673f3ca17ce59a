"""From a user's call to the oracle's terms. Whatever does not fit together is refused here."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.cache_format import CacheFormat, Stored
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import FEATURES, PARAMETERS
from fmha_harness.attention.parts import Arguments, Parameter
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.oracle.arithmetic import arithmetic_of
from fmha_harness.oracle.comparison import Output
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.inputs import Batch
from fmha_harness.oracle.layouts import pack
from fmha_harness.oracle.problem import Problem, resolve_case
from fmha_harness.oracle.reference import row_tiles
from fmha_harness.oracle.writes import Write
from fmha_harness.tensors.call import (
    ArgumentError,
    UserCall,
    read_feature,
    read_number,
    read_tensor,
    require,
)
from fmha_harness.tensors.encodings import SCALING, Decoded, Decoder, formats_of
from fmha_harness.tensors.sequences import AXES, PLACING, SequenceRun, Sequences

_APPENDED = ("k_new", "v_new")
_NOT_ARITHMETIC = {"scale", "return_lse", "out", "dropout_seed", *_APPENDED, *PLACING, *SCALING}
_AXIS_NAMES = {"b": "batch", "h": "heads", "g": "kv_heads", "q": "s_q", "k": "s_kv", ".": "n"}


@dataclass(frozen=True)
class Unpacked:
    problem: Problem
    batches: list[Batch]
    outputs: list[Output]
    empty_rows: str
    wrong_write: str | None = None

    def allowing(self, allows: tuple[str, ...]) -> Unpacked:
        claims = replace(self.problem.claims, allows=allows)
        arithmetic = arithmetic_of(self.problem.case, claims, self.problem.scale)
        return replace(self, problem=replace(self.problem, claims=claims, arithmetic=arithmetic))


def unpack(call: UserCall) -> Unpacked:
    given, q = dict(call.features), read_tensor("q", call.q, None)
    device = call.q.device
    k, v, out = (read_tensor(name, getattr(call, name), device) for name in ("k", "v", "out"))
    _require_companions(given)
    sequences = Sequences(call.layout, q, k, given, has_dummies=bool(call.claims.declares("padded_batches")))
    q_format, kv_format, precision = formats_of(q, k, v, out, given, call.claims)
    d, dv = _head_sizes(q, k, v, out, sequences, is_quantized=kv_format is not None)
    quantizes = "kv_precision" in precision and getattr(given.get("k_new"), "dtype", None) == q.dtype
    new = [
        _appended(
            name, given, (q.dtype, dim) if quantizes else (cache.dtype, cache.shape[-1]), q, sequences, device
        )
        for name, cache, dim in zip(_APPENDED, (k, v), (d, dv), strict=True)
    ]
    lse = _as_rows(call.lse, out, sequences, device)

    arguments = {n: read_feature(n, value, device) for n, value in given.items() if n not in _NOT_ARITHMETIC}
    arguments["scale"] = read_number("scale", given.get("scale", d**-0.5))
    arguments |= {name: True for name in _APPENDED if name in given}
    arguments |= {"return_lse": True} if lse is not None else {}
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            arguments[name] = _broadcast(PARAMETERS[name], value, arguments, sequences, q)
    _require_meaning(arguments, sequences, d)

    kind = call.claims.declares("kv_scales")
    is_shared = kv_format and (kv_format.mla_dims or call.claims.declares("shared_kv"))
    decoders = [Decoder("q", q, d, q_format, given, sequences, None)]
    decoders += [
        Decoder(name, tensor, dim, kv_format, given, sequences, kind)
        for name, tensor, dim in (("k", k, d), ("v", v, dv))[: 1 if is_shared else 2]
    ]
    batches, outputs, caches = [], [], []
    for run in sequences.runs():
        rows = [None, *(more if more is None else sequences.rows(more, run) for more in new)]
        parts = [
            decoder.decode(run, with_new=quantizes, new_codes=None if quantizes else codes)
            for decoder, codes in zip(decoders, rows, strict=False)
        ]
        caches.append(parts[1:])
        if is_shared:
            start = Stored(parts[1].stored.data[..., : v.shape[-1]])
            parts = [*parts, Decoded(start, parts[1].scale, parts[1].values[..., :dv])]
        fed_q, fed_k, fed_v = (part.stored.data for part in parts)
        batches.append(
            Batch(
                q=parts[0].values,
                k=parts[1].values,
                v=parts[2].values,
                fed=(fed_q, fed_k, fed_v),
                arguments={name: _of_run(name, arguments, sequences, run) for name in arguments},
                first=run.sequences.start,
                scales=tuple(part.scale for part in parts if kv_format),
                block_scales=tuple(part.stored.block_scales for part in parts),
                new=tuple(more for more in rows if quantizes and more is not None),
            )
        )
        sums = None if lse is None else sequences.rows(lse, run)[..., 0]
        outputs.append(Output(sequences.rows(out, run), sums))

    if q.dtype == torch.float16 and "fp16" in call.claims.precisions:  # which the case then runs as declared
        precision["precision"] = "fp16"
    case = FmhaArgs(
        head_dim=d, head_dim_v=dv, num_head=sequences.heads, num_kv_heads=sequences.kv_heads, **precision
    )
    if sequences.layout == "paged":
        case = case._replace(layout="paged_kv", tokens_per_block=k.shape[1])
    elif "kv_lens" in given:
        case = case._replace(cache_slack=0)
    layout = "bhsd" if sequences.layout == "paged" else sequences.layout
    claims = replace(
        call.claims, layouts=(layout, "bshd"), allows=(*call.claims.allows, *call.allows), required=()
    )
    problem, batches = problem_of(case, claims, q.device, batches)
    wrong_write = None
    if quantizes and kv_format:
        for batch, run, parts in zip(batches, sequences.runs(), caches, strict=True):
            wrong_write = wrong_write or _wrong_write(
                problem, kv_format, batch, parts, sequences.new_slots(k, run)
            )
        batches = [replace(batch, k=batch.untransformed_k(problem, batch.k)) for batch in batches]
    batches = batches if wrong_write else [_finite(problem, batch) for batch in batches]
    return Unpacked(problem, batches, outputs, call.empty_rows, wrong_write)


def _wrong_write(
    problem: Problem, format: CacheFormat, batch: Batch, caches: list[Decoded], slots: tuple[Tensor, Tensor]
) -> str | None:
    """What is wrong with the keys and values that the call quantized, in the cache as it is afterwards."""
    old, by_token = batch.group.keys - batch.group.queries, problem.kv_scales == "token"

    def appended(tensor: Tensor | float) -> Tensor:
        whole = torch.as_tensor(tensor, device=batch.k.device)
        return pack([whole.expand(*batch.k.shape[:3], *whole.shape[3:] or [1])[:, :, old:]], "thd")

    for name, wanted, cache in zip("kv", (batch.new_keys(problem), batch.new[1]), caches, strict=False):
        data, block_scales = cache.stored
        scale = appended(cache.scale)
        write = Write(
            name, pack([wanted], "thd"), *slots, problem.format, format, None if by_token else scale
        )
        stored = Stored(appended(data), None if block_scales is None else appended(block_scales))
        try:
            write.check(stored, scale if by_token else None)
        except Fault as fault:
            return f"{fault}. The cache must be given as it is after the call"
    return None


def problem_of(
    case: FmhaArgs, claims: Claims, device: torch.device, batches: list[Batch]
) -> tuple[Problem, list[Batch]]:
    """The case gives the types, the heads and the kind of cache, and the batches all else. They gain the
    variants that the kernel declares."""
    queries = tuple(batch.group.queries for batch in batches for _ in range(len(batch.q)))
    keys = tuple(batch.group.keys for batch in batches for _ in range(len(batch.q)))
    case = case._replace(
        batch=len(keys), q_lens=queries, kv_lens=keys, seq_len=max(keys), seq_len_q=max(queries)
    )
    plain = resolve_case(case, claims, device)
    own = {name: value for name, value in plain.arguments.items() if claims.declares(name)}
    batches = [replace(batch, arguments={**own, **batch.arguments}) for batch in batches]
    arguments = batches[0].arguments
    problem = replace(
        plain,
        features=tuple(f for f in FEATURES if f in plain.features or f.key in arguments),
        arguments={name: value for name, value in arguments.items() if not isinstance(value, Tensor)},
        groups=tuple(batch.group for batch in batches),
        scale=arguments["scale"],
        arithmetic=arithmetic_of(case, plain.claims, arguments["scale"]),
    )
    return problem, batches


def _require_companions(given: dict[str, Any]) -> None:
    if "dropout_p" in given:
        raise ArgumentError("under dropout the answer depends on the kernel's own mask; use dropout_p=0")
    for name in list(given):
        if missing := [other for other in PARAMETERS[name].beside if other not in given]:
            if isinstance(given[name], Tensor):
                raise ArgumentError(f"{name} needs {' and '.join(missing)} beside it")
            del given[name]  # it only says how a tensor is read


def _head_sizes(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, sequences: Sequences, *, is_quantized: bool
) -> tuple[int, int]:
    heads, kv_heads, form = sequences.heads, sequences.kv_heads, AXES[sequences.layout]
    require(q.numel(), "q", q, "a tensor with elements, or there is nothing to check")
    if not kv_heads or heads % kv_heads:
        raise ArgumentError(
            f"q of shape {list(q.shape)} has {heads} heads, which the {kv_heads} of k, of shape "
            f"{list(k.shape)}, don't divide; layout={sequences.layout!r} reads k as {form}"
        )
    require(is_quantized or k.shape[-1] == q.shape[-1], "k", k, f"{form} with the dim of q, {q.shape[-1]}")
    require(v.shape[:-1] == k.shape[:-1] and v.shape[-1], "v", v, f"as k, {list(k.shape)}, but for its dim")
    is_packed = is_quantized and k.shape[-1] != q.shape[-1]  # then the format checks the width of v
    shape = [*q.shape[:-1], *(out if is_packed else v).shape[-1:]]
    require(list(out.shape) == shape, "out", out, f"of shape {shape}, which is {AXES[sequences.q_layout]}")
    return q.shape[-1], shape[-1]


def _appended(
    name: str,
    given: Arguments,
    form: tuple[torch.dtype, int],
    q: Tensor,
    sequences: Sequences,
    device: torch.device,
) -> Tensor | None:
    """`form` is its type and its last size."""
    if name not in given:
        return None
    new, shape = read_tensor(name, given[name], device), [*q.shape[:-1], form[1]]
    shape[1 if sequences.q_layout == "bhsd" else -2] = sequences.kv_heads
    is_right = list(new.shape) == shape and new.dtype == form[0]
    require(is_right, name, new, f"of shape {shape} and of type {form[0]}")
    return new


def _as_rows(lse: Tensor | None, out: Tensor, sequences: Sequences, device: torch.device) -> Tensor | None:
    """The LSE, laid out as q is."""
    if lse is None:
        return None
    lse, layout, heads = read_tensor("lse", lse, device), sequences.q_layout, sequences.heads
    is_packed = layout == "thd"
    shape = [heads, len(out)] if is_packed else [len(out), heads, sequences.queries[0]]
    axes = "[heads, tokens]" if is_packed else "[batch, heads, s_q]"
    is_right = list(lse.shape) == shape and lse.dtype in (torch.float32, torch.float64)
    require(is_right, "lse", lse, f"a float32 tensor of shape {shape}, which is {axes}")
    return (lse if layout == "bhsd" else lse.mT)[..., None]


def _sizes(
    parameter: Parameter, arguments: Arguments, batch: int, sequences: Sequences, queries: int, keys: int
) -> list[int | None]:
    """None for an axis of any length."""
    unit = arguments.get(parameter.key_unit or "", 1)
    sizes = {"b": batch, "h": sequences.heads, "g": sequences.kv_heads, "q": queries, "k": -(-keys // unit)}
    # What belongs to a sequence, and is not laid out as q is, runs along its rows or its keys.
    if "b" in parameter.axes and not parameter.follows_q:
        sizes["."] = -(-queries // unit)
    return [sizes.get(axis) for axis in parameter.axes]


def _broadcast(
    parameter: Parameter, tensor: Tensor, arguments: Arguments, sequences: Sequences, q: Tensor
) -> Tensor:
    name, axes = parameter.name, parameter.axes
    if parameter.follows_q:
        sizes: list[int | None] = [*q.shape[:-1], None]
        if "g" in axes:
            sizes[1 if sequences.q_layout == "bhsd" else -2] = sequences.kv_heads
        words = "laid out as q is"
    else:
        longest = max(sequences.queries), max(sequences.keys)
        sizes = _sizes(parameter, arguments, len(sequences.queries), sequences, *longest)
        words = f"[{', '.join(_AXIS_NAMES[axis] for axis in axes)}]" if "." not in axes else parameter.meaning
    wanted = f"one that broadcasts to [{', '.join('any' if n is None else str(n) for n in sizes)}]: {words}"
    require(sum(size is None for size in sizes) <= tensor.dim() <= len(sizes), name, tensor, wanted)
    whole, shape = tensor[(None,) * (len(sizes) - tensor.dim())], []
    for axis, found, size in zip(axes, whole.shape, sizes, strict=False):
        may_be_longer = sequences.is_padded and axis not in "bhg" and not parameter.follows_q
        shape.append(found if size is None or (may_be_longer and found > size) else size)
        require(found in (1, shape[-1]), name, tensor, wanted)
    return whole.expand(shape)


def _of_run(name: str, arguments: Arguments, sequences: Sequences, run: SequenceRun) -> Any:
    value, parameter = arguments[name], PARAMETERS[name]
    if parameter.follows_q:
        return sequences.rows(value, run)
    if "b" not in parameter.axes:
        return value
    sizes = _sizes(parameter, arguments, 0, sequences, run.queries, run.keys)
    return value[(run.sequences, *map(slice, sizes[1:]))]


def _require_meaning(arguments: Arguments, sequences: Sequences, d: int) -> None:
    """The limits that a parameter's axes don't tell."""
    lacks_keys = any(run.queries > run.keys for run in sequences.runs())
    for name in ("rotary_cos", "tree_mask"):
        if name in arguments and lacks_keys:
            raise ArgumentError(f"{name} needs a key for each query, but a sequence has fewer keys")
    if (cos := arguments.get("rotary_cos")) is not None:
        wanted = f"[positions, r / 2], with at least {max(sequences.keys)} positions and r at most {d}"
        require(len(cos) >= max(sequences.keys) and 2 * cos.shape[1] <= d, "rotary_cos", cos, wanted)
        sin = arguments["rotary_sin"]
        require(sin.shape == cos.shape, "rotary_sin", sin, f"of the shape of rotary_cos, {list(cos.shape)}")


def _finite(problem: Problem, batch: Batch) -> Batch:
    """With zeros for what is not finite at keys that no row sees."""
    if not _is_finite(batch.q):
        raise ArgumentError("q holds NaN or infinity, so the call has no right answer")
    if _is_finite(batch.k) and _is_finite(batch.v):
        return batch
    seen = torch.zeros_like(batch.k[..., 0], dtype=torch.bool)
    for tile in row_tiles(problem, batch):
        visible = tile.visible()
        seen |= visible[(None,) * (5 - visible.dim())].any(3).any(2)
    k, v = (tensor.where(seen[..., None], 0) for tensor in (batch.k, batch.v))
    for name, tensor in (("k", k), ("v", v)):
        if not _is_finite(tensor):
            raise ArgumentError(
                f"{name} holds NaN or infinity at a visible key, so the call has no right answer"
            )
    return replace(batch, k=k, v=v)


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(math.isfinite(end) for end in (tensor.amin(), tensor.amax()))
