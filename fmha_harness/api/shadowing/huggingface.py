"""Sees the functions of transformers' attention interface, and puts their calls in the contract's terms."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fmha_harness.api.shadowing.sdpa import in_torchs_conventions
from fmha_harness.api.shadowing.watcher import WatchedCall, Watcher, by_name, replaced
from fmha_harness.tensors.call import SPELLINGS, ArgumentError, UserCall, require, require_values

_POSITIONAL = ("module", "query", "key", "value", "attention_mask")
_KNOWN = {*_POSITIONAL, "dropout", "sliding_window", "position_bias", *SPELLINGS}
_WITHOUT_EFFECT = {
    *("position_ids", "cache_position", "position_embeddings", "input_ids", "token_type_ids", "seq_idx"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "layer_idx"),
    *("max_length_q", "max_length_k", "encoder_hidden_states", "pixel_values"),
}
"""What models hand down to every layer."""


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
        return wraps(function)(partial(observe, watcher, name or "eager", function, None))

    with replaced(interface, method, observed):
        yield


def observe(
    watcher: Watcher, name: str, function: Callable[..., Any], named: object, /, *args: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    arguments = by_name(_POSITIONAL, args, kwargs)
    layer = getattr(arguments.get("module"), "layer_idx", None)
    title = f"transformers' {name!r} attention" + ("" if layer is None else f" in layer {layer}")
    unknown = [n for n, value in arguments.items() if n not in _KNOWN | _WITHOUT_EFFECT and _is_data(value)]
    run, read = partial(function, *args, **kwargs), partial(_readings, name)
    return watcher.observe(
        WatchedCall(title, run, arguments, read, () if "paged" in name else unknown, named=named)
    )


def _is_data(value: object) -> bool:
    """Models also hand down switches and objects that only concern other layers."""
    if isinstance(value, tuple | list):
        return any(map(_is_data, value))
    return isinstance(value, Tensor | Real) and not isinstance(value, bool)


def _readings(name: str, arguments: dict[str, Any], result: Any) -> list[UserCall]:
    """transformers' flash path rounds the sinks to q's type, and other functions may not."""
    call = _read(name, result, **arguments)
    sinks = call.features.get("sinks")
    if not isinstance(sinks, Tensor) or not call.q.is_floating_point() or _mask_style(name) == "eager":
        return [call]
    return [replace(call, features={**call.features, "sinks": sinks.to(call.q.dtype)}), call]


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
    is_causal: bool | None = None,
    dropout: float = 0.0,
    sliding_window: int | tuple[int, int] | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> UserCall:
    if any(other.startswith("argument ") for other in others):
        raise ArgumentError("the arguments after the mask have no names, and their order differs by function")
    if "paged" in name:
        raise ArgumentError("a paged function reads its keys from a cache object")
    if any(isinstance(others[other], Tensor) for other in others.keys() - _KNOWN - _WITHOUT_EFFECT):
        raise ArgumentError("it is given a tensor that the contract lacks")
    out = result[0] if isinstance(result, tuple | list) and result else result
    for what, tensor in (("query", query), ("value", value), ("the output", out)):
        require_values(what, tensor)
        require(tensor.dim() == 4, what, tensor, "a tensor with four axes")
    shape = [len(query), query.shape[2], query.shape[1], value.shape[3]]
    require(
        list(out.shape) == shape, "the output", out, f"of shape {shape}, which is [batch, seq, heads, dim]"
    )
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
        if isinstance(sliding_window, int):
            sliding_window = (sliding_window - 1, sliding_window - 1) if sliding_window > 0 else None
        features["window_size"] = sliding_window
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
