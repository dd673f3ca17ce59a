"""Wrong ways to find a sequence's, a row's, a key's or a channel's data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fmha_harness.diagnosis.formula import Formula, Given
from fmha_harness.diagnosis.formulas.masks import tile_sizes
from fmha_harness.oracle.problem import Problem

_OF_KEYS = {"kv": "K and V are", "v": "V is", "k": "K is"}


def formulas(problem: Problem) -> Iterator[Formula]:
    yield from _sequences(problem)
    yield from _channels(problem.d, problem.dv)
    for formula in (*_rows(problem), *_keys(problem), *_operands(problem)):
        yield replace(formula, rare=True)


def _sequences(problem: Problem) -> Iterator[Formula]:
    if sum(group.sequences for group in problem.groups) == 1:
        return
    for names in ("v", "k", "q", "kv"):
        what = " and ".join(names.upper())
        text = f"every sequence reads the {what} of sequence 0"
        text += ", as through its row of the page table" if problem.layout == "paged" and names != "q" else ""
        yield Formula("batch_shared", text, partial(_of_first_sequence, names), varied=("batch",), form=names)
        for step, word in ((1, "before"), (-1, "after")):
            text = f"every sequence reads the {what} of the one {word} it"
            shifted = _changed("batch_shifted", text, names, partial(torch.roll, shifts=step, dims=0))
            yield replace(shifted, form=(names, step), rare=True)


def _of_first_sequence(names: str, given: Given) -> Given:
    """Past its end lies the next sequence, if they are packed, and otherwise nothing."""

    def read(name: str, own: Tensor) -> Tensor:
        every = [getattr(batch, name) for batch in given.inputs.batches]
        rows = [row for tensor in every for row in tensor] if given.problem.layout == "thd" else [every[0][0]]
        return torch.cat([*rows, torch.zeros_like(own[0])], 1)[:, : own.shape[2]].expand(own.shape)

    return _with_tensors(given, names, read)


def _rows(problem: Problem) -> Iterator[Formula]:
    yield _gathered("query_row_shared", "every row uses the Q of row 0", "q", lambda row: row * 0)
    for size in tile_sizes(problem):
        text = "every tile of rows uses the Q of the first tile"
        yield _gathered("query_tile_stuck", text, "q", partial(torch.remainder, other=size), size)
    for step in (1, -1):
        yield _gathered("query_shifted", "Q is read one row off", "q", partial(torch.add, other=step), step)


def _keys(problem: Problem) -> Iterator[Formula]:
    page = problem.page_size
    for names, what in _OF_KEYS.items():
        if problem.layout == "paged":
            text = f"{what} always read from a sequence's first page"
            yield _gathered("first_page_only", text, names, lambda key: key % page)
            text = f"{what} read from the first slot of each page"
            yield _gathered("page_offset_lost", text, names, lambda key: key // page * page)
            for size in tile_sizes(problem):
                text = f"{what} read at an offset within the page that wraps round at {size}"
                yield _gathered("page_offset_wraps", text, names, partial(_wrapped, page, size), size)
                text = f"the page is looked up once for each tile of keys, so {what} read from its first page"
                yield _gathered("one_page_per_tile", text, names, partial(_wrapped, size, page), size)
        for size in tile_sizes(problem):
            text = f"{what} always read from the first tile of keys: the pointer does not advance"
            yield _gathered("key_tile_stuck", text, names, partial(torch.remainder, other=size), size)
            text = f"{what} read from the tile before the right one, as from a stale buffer"
            yield _gathered("key_tile_stale", text, names, partial(_tile_before, size), size)
        for step in (1, -1):
            yield _gathered(
                "keys_shifted", f"{what} read one key off", names, partial(torch.add, other=step), step
            )


def _wrapped(outer: int, inner: int, index: Tensor) -> Tensor:
    return index // outer * outer + index % outer % inner


def _tile_before(size: int, key: Tensor) -> Tensor:
    return key.where(key < size, key - size)


def _operands(problem: Problem) -> Iterator[Formula]:
    def swapped(given: Given) -> Given:
        return given._replace(batch=replace(given.batch, k=given.batch.v, v=given.batch.k))

    def from_k(channels: slice, given: Given) -> Given:
        return given._replace(batch=replace(given.batch, v=given.batch.k[..., channels]))

    if problem.d == problem.dv:
        yield Formula("k_and_v_swapped", "K and V are swapped", swapped)
    if problem.d >= problem.dv:
        yield Formula("v_from_k", "V is read from K", partial(from_k, slice(problem.dv)))
    if problem.d > problem.dv:
        text = f"V is read from the last {problem.dv} channels of K"
        yield Formula("v_from_k", text, partial(from_k, slice(-problem.dv, None)))


def _channels(d: int, dv: int) -> Iterator[Formula]:
    for name, what, tensor, size in (
        ("channels_dropped", "Q and K", "q", d),
        ("channels_zero", "the output", "v", dv),
    ):
        counts = {size - 1, *(size // step * step for step in (8, 16, 32, 64)), 32, 64, 128, 256}
        counts |= {size // 2, 1 << size.bit_length() - 1, dv}
        for count in sorted(count for count in counts if 0 < count < size):
            span = (
                f"channels {count} to {size - 1} of {what} are"
                if count < size - 1
                else f"the last channel of {what} is"
            )
            yield _changed(name, f"{span} left out", tensor, partial(_first_channels, count))
    yield _changed(
        "scores_zero", "all scores are 0, as if no channel of Q and K were read", "q", torch.zeros_like
    )
    for shift in {(d - dv) % dv, (dv - d) % dv, 1 % dv, dv - 1} - {0}:
        text = f"the output's channels are rotated by {shift}"
        yield _changed("channels_rotated", text, "v", partial(torch.roll, shifts=shift, dims=-1))


def _gathered(
    name: str, text: str, names: str, source: Callable[[Tensor], Tensor], form: object = None
) -> Formula:
    """`source` takes the index of a row or a key to the one that is read."""

    def read(tensor: Tensor) -> Tensor:
        length = tensor.shape[2]
        return tensor[:, :, source(torch.arange(length, device=tensor.device)) % max(length, 1)]

    return replace(_changed(name, text, names, read), form=(names, form))


def _changed(name: str, text: str, names: str, change: Callable[[Tensor], Tensor]) -> Formula:
    return Formula(name, text, lambda given: _with_tensors(given, names, lambda _, tensor: change(tensor)))


def _with_tensors(given: Given, names: str, change: Callable[[str, Tensor], Tensor]) -> Given:
    q, k, v = (change(n, t) if n in names else t for n in "qkv" for t in [getattr(given.batch, n)])
    return given._replace(batch=replace(given.batch, q=q, k=k, v=v))


def _first_channels(count: int, tensor: Tensor) -> Tensor:
    return tensor * (torch.arange(tensor.shape[-1], device=tensor.device) < count)
