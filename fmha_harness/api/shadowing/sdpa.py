"""Sees torch's scaled_dot_product_attention, and puts its conventions in the contract's terms."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fmha_harness.api.shadowing.watcher import WatchedCall, Watcher, autocast_like, by_name, replaced
from fmha_harness.tensors.call import UserCall, require, require_values, switched_on

NAME = "scaled_dot_product_attention"
TORCHS_OWN = getattr(torch._C._nn, NAME)
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


@contextmanager
def watch(watcher: Watcher) -> Iterator[None]:
    with ExitStack() as hooks:
        if getattr(functional, NAME) is not TORCHS_OWN:  # another kernel has been put in its place
            hooks.enter_context(_by_name(watcher))
        hooks.enter_context(_Mode(watcher))
        yield


class _Mode(TorchFunctionMode):
    """Sees the function under whatever name it was imported."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func is TORCHS_OWN:
            return _observe(self._watcher, func, *args, **kwargs)
        if func is functional.multi_head_attention_forward:  # a mode is off inside what it handles
            with _by_name(self._watcher):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _by_name(watcher: Watcher) -> Any:
    function = getattr(functional, NAME)
    return replaced(functional, NAME, wraps(function)(partial(_observe, watcher, function)))


def _observe(watcher: Watcher, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    arguments = by_name(_PARAMETERS, args, kwargs)
    unknown = [name for name in arguments if name not in _PARAMETERS]
    read = lambda given, out: [_read(out, **{n: given[n] for n in given if n in _PARAMETERS})]  # noqa: E731
    return watcher.observe(WatchedCall(NAME, partial(function, *args, **kwargs), arguments, read, unknown))


def _read(
    out: Any,
    query: Any = None,
    key: Any = None,
    value: Any = None,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> UserCall:
    features: dict[str, Any] = {"scale": scale, "dropout_p": dropout_p}
    biases = sys.modules.get("torch.nn.attention.bias")
    if biases and isinstance(attn_mask, biases.CausalBias):
        features["causal"] = attn_mask.variant == biases.CausalVariant.LOWER_RIGHT
        attn_mask, is_causal = None, not features["causal"]
    if isinstance(attn_mask, Tensor) and isinstance(out, Tensor):
        [attn_mask] = autocast_like(out, attn_mask)
    return in_torchs_conventions(out, query, key, value, attn_mask, features, top_left=bool(is_causal))


def in_torchs_conventions(
    out: Any, q: Any, k: Any, v: Any, mask: Any, features: dict[str, Any], *, top_left: bool
) -> UserCall:
    """Any leading axes, which broadcast; a boolean or an additive mask; causal from the top left."""
    for name, tensor in (("query", q), ("key", k), ("value", v), ("the output", out)):
        require_values(name, tensor)
        require(tensor.dim() > 1, name, tensor, "[..., seq, dim]")
    require(q.numel(), "query", q, "a tensor with elements, or there is nothing to check")
    batch = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in (q, k, v)))
    heads = max(math.prod(tensor.shape[-3:-2]) for tensor in (q, k, v))
    shape = [*batch, heads, q.shape[-2], v.shape[-1]][-max(tensor.dim() for tensor in (q, k, v)) :]
    require(list(out.shape) == shape, "the output", out, f"of shape {shape}, with heads before rows")

    def in_four_axes(tensor: Tensor) -> Tensor:
        tensor = tensor.detach()[(None,) * (3 - tensor.dim())]
        if math.prod(tensor.shape[:-3]) > 1:
            tensor = tensor.expand(*batch, *tensor.shape[-3:])
        return tensor.reshape(math.prod(tensor.shape[:-3]), *tensor.shape[-3:])

    q, k, v = (in_four_axes(t).expand(math.prod(batch), -1, -1, -1) for t in autocast_like(out, q, k, v))
    q = q.expand(-1, heads, -1, -1) if q.shape[1] == 1 else q
    if k.shape[1] != v.shape[1]:
        k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    if top_left and queries <= keys:  # no row sees the later keys
        k, v, keys, features = k[:, :, :queries], v[:, :, :queries], queries, {**features, "causal": True}
    elif top_left:
        features = {**features, "window": (None, queries - keys)}
    features, empty_rows = switched_on(features), "zeros"
    if mask is not None:
        mask = in_four_axes(mask)[..., :keys]
        if mask.is_floating_point():
            hidden = mask <= torch.finfo(mask.dtype).min / 2
            # What a row gives whose every key has the least finite number added depends on rounding.
            empty_rows = "undefined" if (hidden & (mask != -math.inf)).any() else empty_rows
            if (~hidden & (mask != 0)).any():
                features["bias"] = mask.masked_fill(hidden, 0) + features.get("bias", 0)
            mask = ~hidden
        features |= _plainest(mask, queries, keys)
    return UserCall(q=q, k=k, v=v, out=in_four_axes(out), features=features, empty_rows=empty_rows)


def _plainest(visible: Tensor, queries: int, keys: int) -> dict[str, Any]:
    """More mistakes are known of a causal mask than of a tensor, and more kernels take it."""
    if visible.all():
        return {}
    if visible.shape[-2:] == (queries, keys):
        causal = visible.new_ones(queries, keys).tril(keys - queries)
        if (visible == causal).all():
            return {"causal": True}
    return {"mask": visible}
