"""Sees the functions of transformers' attention interface, and puts their calls in the contract's terms."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from torch import Tensor

from fmha_harness.api.shadowing.sdpa import in_torchs_conventions
from fmha_harness.api.shadowing.watcher import Watcher, replaced
from fmha_harness.oracle.tensors.call import SPELLINGS, ArgumentError, UserCall, read_tensor, require

_WITHOUT_EFFECT = ("position_ids", "cache_position", "num_items_in_batch", "labels", "token_type_ids")
"""Tensors that models hand down to every layer."""


@contextmanager
def watch(watcher: Watcher) -> Iterator[None]:
    if "transformers" not in sys.modules:
        yield
        return
    interface = getattr(importlib.import_module("transformers.modeling_utils"), "AttentionInterface", None)
    if interface is None:
        yield
        return
    method = "get_interface" if hasattr(interface, "get_interface") else "__getitem__"
    look_up = getattr(interface, method)

    def observed(self: Any, name: str | None, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        function = look_up(self, name, *args, **kwargs)
        return wraps(function)(partial(observe, watcher, name or "eager", function))

    with replaced(interface, method, observed):
        yield


def observe(watcher: Watcher, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    layer = getattr(args[0] if args else kwargs.get("module"), "layer_idx", None)
    title = f"transformers' {name!r} attention" + f" in layer {layer}" * (layer is not None)
    read = lambda result: _read(name, result, *args, **kwargs)  # noqa: E731
    return watcher.observe(title, partial(function, *args, **kwargs), read)


def _mask_style(name: str) -> str:
    """A function is given the masks that are registered under its name, and must read them as meant."""
    masks = getattr(sys.modules.get("transformers.masking_utils"), "ALL_MASK_ATTENTION_FUNCTIONS", {})
    styles = ("eager", "sdpa")
    if name in masks:
        return next((style for style in styles if masks[name] is masks[style]), "flash")
    return next((style for style in styles if name == f"{style}_attention_forward"), "flash")


def _read(
    name: str,
    result: Any,
    /,
    module: Any = None,
    query: Any = None,
    key: Any = None,
    value: Any = None,
    attention_mask: Any = None,
    *unnamed: Any,
    is_causal: bool | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> UserCall:
    if unnamed:
        raise ArgumentError("the arguments after the mask have no names, and their order differs by function")
    if "paged" in name:
        raise ArgumentError("a paged function reads its keys from a cache object")
    for other, given in others.items():
        if isinstance(given, Tensor) and other not in SPELLINGS and other not in _WITHOUT_EFFECT:
            raise ArgumentError(f"the contract has nothing like the argument {other}")
    out = result[0] if isinstance(result, tuple | list) else result
    require(read_tensor("the output", out, None).dim() == 4, "the output", out, "[batch, seq, heads, dim]")
    mask, style, queries = attention_mask, _mask_style(name), query.shape[2]
    require(mask is None or isinstance(mask, Tensor), "the mask", mask, "a tensor")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    features = {other: given for other, given in others.items() if other in SPELLINGS}
    features["dropout_p"] = dropout if style != "eager" or getattr(module, "training", True) else 0
    is_padding = mask is not None and mask.dim() == 2
    if is_padding or (mask is None and style == "flash"):
        positions = others.get("position_ids")
        if mask is None and positions is not None and (positions.diff() < 0).any():
            raise ArgumentError("its position_ids pack several sequences in one")
        features["causal"] = bool(is_causal)
        features["window"] = sliding_window and (sliding_window - 1, sliding_window - 1)
    if is_padding:  # which leaves out the padding's queries as well
        key, value = (tensor[:, :, : mask.shape[1]] for tensor in (key, value))
        mask = mask.bool()[:, None, None] & (mask.shape[1] < queries or mask.bool()[:, None, -queries:, None])
    top_left = style == "sdpa" and mask is None and queries > 1 and bool(is_causal)
    if position_bias is not None:
        features["bias"] = position_bias[..., :queries] if top_left else position_bias
    call = in_torchs_conventions(out.transpose(1, 2), query, key, value, mask, features, top_left=top_left)
    if name in ("eager", "eager_attention_forward"):  # it is meant to keep its scores in the input type
        return replace(call, allows=("narrow_scores",), empty_rows="undefined")
    return replace(call, empty_rows="undefined") if is_padding else call
