"""Copies of a call's tensors from before the call, since the function may change them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.oracle.memory import bits, same_bits
from fmha_harness.tensors.call import ArgumentError, require_values


def copy_arguments(arguments: Mapping[str, Any], outputs: Mapping[str, int | None]) -> dict[str, Any]:
    """The `outputs` that the function may write in full are left as they are."""
    return {
        name: _distinct(value).clone().expand(value.shape)
        if _can_copy(value) and outputs.get(name, 0) is not None
        else value
        for name, value in arguments.items()
    }


def changed_inputs(
    arguments: Mapping[str, Any], copies: Mapping[str, Any], outputs: Mapping[str, int | None]
) -> Iterator[str]:
    """`outputs` has, for the arguments that are meant to be written, the most elements that may change."""
    whole = [arguments[name] for name, most in outputs.items() if most is None and _can_copy(arguments[name])]
    for name, value in arguments.items():
        if copies[name] is not value and not any(value.data_ptr() == out.data_ptr() for out in whole):
            if value.shape != copies[name].shape:
                yield f"the call changed the shape of its input {name}"
            elif (changed := int((bits(value.detach()) != bits(copies[name])).sum())) > (
                outputs.get(name) or 0
            ):
                yield f"the call changed {changed} elements of its input {name}"


def unfilled_buffers(arguments: Mapping[str, Any], outputs: Collection[str], result: Any) -> Iterator[str]:
    returned = result[0] if isinstance(result, tuple | list) and result else result
    for name in PARAMETERS["out"].names:
        buffer = arguments.get(name)
        if name in outputs and _can_copy(buffer) and _can_copy(returned) and not _is_same(buffer, returned):
            yield f"it returned one result, but left another in `{name}`"


def _is_same(buffer: Any, returned: Tensor) -> bool:
    """A function may return its buffer in another shape."""
    if buffer.data_ptr() == returned.data_ptr():
        return True
    one, other = (tensor.detach().flatten() for tensor in (buffer, returned))
    is_alike = (one.dtype, one.shape, one.device) == (other.dtype, other.shape, other.device)
    return is_alike and same_bits(one, other)


def _can_copy(value: object) -> bool:
    """Not a subclass, such as torch's CausalBias, nor a tensor without values of its own."""
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    assert isinstance(value, Tensor)
    try:
        require_values("", value)
    except ArgumentError:
        return False
    return value.element_size() <= 8


def _distinct(tensor: Tensor) -> Tensor:
    """A mask is often expanded over heads and sequences."""
    return tensor.detach()[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
