"""Correct kernels of the kinds that people ship, each with a place for a dispatcher.

A dispatcher is a function of a `Call` that returns the output and the LSE. `Call.run` is the correct one.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch

from fmha_harness import kernel
from fmha_harness.cases.geometry import sequence_groups

QUERY_BLOCK = 128


class Shape(NamedTuple):
    """What a dispatcher sees of one call. The lengths are the longest, and an unpaged call's page is 0."""

    batch: int
    kv_heads: int
    group: int
    queries: int
    keys: int
    head_size: int
    page_size: int

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def tiles(self):
        return self.batch * self.heads * math.ceil(self.queries / QUERY_BLOCK)

    @property
    def packed_rows(self):
        """The rows that share a KV head, which kernels put in one tile."""
        return self.queries * self.group

    @property
    def prefix(self):
        """The keys before the first query. Negative with more queries than keys."""
        return self.keys - self.queries


def attend(
    q, k, v, scale, causal=False, window=None, chunk_size=None, mask=None, softcap=None, alibi_slopes=None,
    sinks=None,
):  # fmt: skip
    """The output and the LSE, on `bhsd` tensors."""
    (batch, heads, queries, d), (_, kv_heads, keys, dv) = q.shape, v.shape
    rows = (batch, kv_heads, heads // kv_heads * queries)
    scores = (q.float().reshape(*rows, d) @ k.float().mT * scale).view(batch, heads, queries, keys)
    key, position = torch.arange(keys), torch.arange(keys - queries, keys)[:, None]
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * (position - key).abs()
    left, right = window or (None, None)
    hidden = [
        key > position if causal else None,
        None if left is None else key < position - left,
        None if right is None else key > position + right,
        key // chunk_size != position // chunk_size if chunk_size else None,
        None if mask is None else ~mask,
    ]
    for where in hidden:
        scores = scores if where is None else scores.masked_fill(where, -math.inf)
    sink = torch.tensor(-math.inf) if sinks is None else sinks[..., None, None]
    scores = torch.cat([scores, sink.expand(batch, heads, queries, 1)], -1)
    peak = scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    weights = weights[..., :-1] / total.masked_fill(total == 0, 1)
    out = (weights.reshape(*rows, keys) @ v.float()).view(batch, heads, queries, dv)
    return out.to(q.dtype), (peak + total.log())[..., 0]


class Call:
    """One call's arguments, as attributes. A feature that is off is None."""

    def __init__(self, **arguments):
        self.arguments = arguments

    def __getattr__(self, name):
        return self.arguments.get(name)

    @property
    def is_dense(self):
        return self.block_table is None and self.cu_seqlens_q is None

    @property
    def query_lengths(self):
        if self.cu_seqlens_q is not None:
            return self.cu_seqlens_q.diff().tolist()
        return [self.q.shape[2 if self.is_dense else 1]] * len(self.q)

    @property
    def key_lengths(self):
        if self.is_dense:
            return [self.k.shape[2]] * len(self.k)
        return (self.cu_seqlens_kv.diff() if self.block_table is None else self.kv_lens).tolist()

    @property
    def shape(self):
        heads, kv_heads = (tensor.shape[1 if self.is_dense else -2] for tensor in (self.q, self.k))
        page_size = 0 if self.block_table is None else self.k.shape[1]
        queries, keys = self.query_lengths, self.key_lengths
        return Shape(
            len(queries), kv_heads, heads // kv_heads, max(queries), max(keys), self.q.shape[-1], page_size
        )

    def changed(self, **changes):
        return Call(**self.arguments | changes)

    def run(self, each=lambda index, *qkv, **features: attend(*qkv, **features)):
        """`each` gets a sequence's index and its `bhsd` tensors; a dense batch comes whole, as index 0."""
        features = {name: value for name, value in self.arguments.items() if name in _SCORE_FEATURES}
        if self.is_dense:
            return each(0, self.q, self.k, self.v, **features)
        packed = self.cu_seqlens_q is not None
        queries = self.q.split(self.query_lengths) if packed else self.q
        outs, lses = [], []
        for index, (q, kv) in enumerate(zip(queries, self._keys_and_values(), strict=True)):
            out, lse = each(index, *(tensor.transpose(0, 1)[None] for tensor in (q, *kv)), **features)
            outs.append(out[0].transpose(0, 1))
            lses.append(lse[0])
        return (torch.cat(outs), torch.cat(lses, 1)) if packed else (torch.stack(outs), torch.stack(lses))

    def _keys_and_values(self):
        if self.block_table is None:
            for start, end in pairwise(self.cu_seqlens_kv.tolist()):
                yield self.k[start:end], self.v[start:end]
            return
        for pages, length in zip(self.block_table.long(), self.key_lengths, strict=True):
            key = torch.arange(length)
            at = pages[key // self.k.shape[1]], key % self.k.shape[1]
            yield self.k[at], self.v[at]


_SCORE_FEATURES = list(inspect.signature(attend).parameters)[3:]


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, factor):
        context.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        return (gradient * context.factor).to(gradient.dtype), None


scale_gradient = _ScaledGradient.apply
"""The tensor itself, with its gradient multiplied by a factor."""


def _one_query(case):
    single = all(group.queries == 1 for group in sequence_groups(case))
    return None if single else "it takes one query for each sequence"


def _sixteens_on_one_head(case):
    fits = case.num_head % 16 == 0 and case.num_kv_heads == 1
    return None if fits else "it takes a multiple of 16 heads on one KV head"


@dataclass(frozen=True)
class Base:
    features: str
    layout_parameters: str = ""
    declared: dict = field(default_factory=dict)
    fixed: dict = field(default_factory=dict)
    """Fields of every case that it is checked on, as `--backward` sets one."""

    def kernel(self, dispatch: Callable = Call.run):
        def attention(q, k, v, **arguments):
            out, lse = dispatch(Call(q=q, k=k, v=v, **arguments))
            return (out, lse) if arguments.get("return_lse") else out

        named = inspect.Parameter.POSITIONAL_OR_KEYWORD
        required = ["q", "k", "v", *self.layout_parameters.split(), "scale"]
        attention.__signature__ = inspect.Signature(
            [inspect.Parameter(name, named) for name in required]
            + [inspect.Parameter(name, named, default=None) for name in self.features.split()]
        )
        differentiable = self.fixed.get("backward", False)
        return kernel(devices="cpu", differentiable=differentiable, **self.declared)(attention)


_SERVING = "window chunk_size softcap alibi_slopes sinks return_lse"
BASES = {
    "dense": Base(f"causal mask {_SERVING}"),
    "varlen": Base(f"causal {_SERVING}", "cu_seqlens_q cu_seqlens_kv"),
    "paged": Base(f"causal {_SERVING}", "cu_seqlens_q block_table kv_lens"),
    "decode": Base(_SERVING, "block_table kv_lens", {"refuses": _one_query}),
    "mla": Base(
        "causal return_lse",
        "block_table kv_lens",
        {"head_dims": ((576, 512),), "refuses": _sixteens_on_one_head},
    ),
    "training": Base("causal window softcap alibi_slopes sinks", fixed={"backward": True}),
}
