"""Shrinks a saved call, by cutting its tensors and dropping its features while the kernel still fails."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.claims import declared_claims
from fmha_harness.errors import HarnessError
from fmha_harness.oracle.memory import bits
from fmha_harness.oracle.subject import Subject
from fmha_harness.tensors.call import UserCall
from fmha_harness.tensors.replay import Replayed, replay
from fmha_harness.tensors.unpack import Unpacked

_APPENDED = ("k_new", "v_new")
Cuts = dict[str, slice]
"""By the letters of `Parameter.axes`."""


def shrink(
    subject: Subject, call: UserCall, failure: Replayed, *, budget: int, seconds: float
) -> tuple[UserCall, Replayed, int]:
    """The smallest call found that fails in the same way, its result, and the launches spent."""
    launches, deadline, turn = 1, time.monotonic() + seconds, 0
    while True:
        steps = list(_steps(failure.unpacked))
        # Going on from the last step that worked spares trying again those that did not.
        for at in (number % len(steps) for number in range(turn, turn + len(steps))):
            if launches >= budget or time.monotonic() > deadline:
                return call, failure, launches
            smaller = _part(failure.unpacked, *steps[at])
            try:
                result = replay(subject, smaller)
            except HarnessError:  # it has no meaning, or the kernel does not take it
                continue
            launches += 1
            if result.kind == failure.kind:
                call, failure, turn = smaller, result, at
                break
        else:
            return call, failure, launches


def with_result(call: UserCall, failure: Replayed) -> UserCall:
    """A shrunk call, with what the kernel made of it."""
    if len(failure.unpacked.outputs) != 1 or call.out.shape != _as_called(failure.unpacked).shape:
        return call
    return replace(call, out=_as_called(failure.unpacked), lse=failure.unpacked.outputs[0].lse)


def _as_called(unpacked: Unpacked) -> Tensor:
    out = unpacked.outputs[0].out
    return out.transpose(1, 2) if unpacked.problem.layout == "paged" else out


def _steps(unpacked: Unpacked) -> Iterator[tuple[int, Cuts, str]]:
    """Which batch to keep, how to cut it, and an argument to drop."""
    if len(unpacked.batches) > 1:
        yield from ((run, {}, "") for run in range(len(unpacked.batches)))
        return
    batch, problem = unpacked.batches[0], unpacked.problem
    (sequences, queries, keys), group = batch.group, problem.heads // problem.kv_heads
    cuts: list[Cuts] = [{"b": half} for half in _halves(sequences)]
    cuts += [{"g": g, "h": slice(g.start * group, g.stop * group)} for g in _halves(problem.kv_heads)]
    cuts += [{"h": half} for half in _halves(group if problem.kv_heads == 1 else 1)]
    for count in _counts(min(queries, keys)):  # so that the other rows keep their positions
        cuts.append({"q": slice(queries - count), "k": slice(keys - count)})
    for axis, size in (("q", queries), ("k", keys)):
        for count in _counts(size):
            cuts += [{axis: slice(count, None)}, {axis: slice(size - count)}]
    yield from ((0, cut, "") for cut in cuts)
    for name in batch.arguments:
        if name != "scale" and not problem.claims.declares(name):
            yield 0, {}, name


def _halves(size: int) -> list[slice]:
    return [slice(0, size // 2), slice(size // 2, size)] if size > 1 else []


def _counts(size: int) -> list[int]:
    return [size >> halvings for halvings in range(1, size.bit_length())]


def _part(unpacked: Unpacked, run: int, cuts: Cuts, dropped: str) -> UserCall:
    batch, problem = unpacked.batches[run], unpacked.problem

    def cut(tensor: Tensor, axes: str) -> Tensor:
        return tensor[tuple(cuts.get(axis, slice(None)) for axis in axes)].cpu()

    q, k, v = (cut(tensor, axes) for tensor, axes in zip(batch.fed, ("bhq", "bgk", "bgk"), strict=True))
    features: dict[str, Any] = {
        name: cut(value, PARAMETERS[name].axes) if isinstance(value, Tensor) else value
        for name, value in batch.arguments.items()
        if dropped not in (name, *PARAMETERS[name].beside) and not problem.claims.declares(name)
    }
    features |= dict(zip(("q_scale", "k_scale", "v_scale"), batch.scales, strict=False))
    queries, keys, is_paged = q.shape[2], k.shape[2], problem.layout == "paged"
    out = torch.zeros((*q.shape[:3], problem.dv), dtype=problem.arithmetic.output.dtype)
    lse = torch.zeros(q.shape[:3]) if features.pop("return_lse", False) else None
    if appends := _APPENDED[0] in features:
        features |= {name: t[:, :, keys - queries :] for name, t in zip(_APPENDED, (k, v), strict=True)}
    if appends or is_paged or problem.case.cache_slack is not None:
        features["kv_lens"] = torch.full((len(q),), keys - queries * appends, dtype=torch.int32)
    if is_paged:
        k, v = (_in_pages(tensor, problem.page_size) for tensor in (k, v))
        q, out = q.transpose(1, 2), out.transpose(1, 2)
        for name in [name for name in features if name in _APPENDED or PARAMETERS[name].follows_q]:
            features[name] = features[name].transpose(1, 2)
        features["block_table"] = torch.arange(len(k), dtype=torch.int32).view(len(q), len(k) // len(q))
    return UserCall(
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        layout="paged" if is_paged else "bhsd",
        features=features,
        allows=tuple(dict.fromkeys(problem.claims.allows)),
        empty_rows=unpacked.empty_rows,
        claims=declared_claims(**_formats(problem.case)),
    )


def _formats(case: FmhaArgs) -> dict[str, Any]:
    """As keywords of `@kernel`, since `uint8` names none."""
    of_q = {"precisions": "hif8"} if case.precision == "hif8" else {}
    return of_q | {"kv_precisions": case.kv_precision or ()}


def _in_pages(tensor: Tensor, size: int) -> Tensor:
    tokens = torch.nn.functional.pad(bits(tensor).transpose(1, 2), (0, 0, 0, 0, 0, -tensor.shape[2] % size))
    return tokens.reshape(-1, size, *tokens.shape[2:]).view(tensor.dtype)
