"""Joins a forward and a backward function, so that autograd can go through the pair."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.contract.claims import BACKWARD_FIRST, declaration_of
from fmha_harness.contract.signature import claimed_parameters, named_parameters

_LSE = r"(softmax_)?(lse|log_?sum_?exp)|[lm]"
_NAMES = {
    "do": r"(d|g|grad)_?(o|out|output)|(o|out|output)_grad|grad",
    "out": r"o|out|output",
    "lse": _LSE,
    "dlse": rf"(d|grad)_?({_LSE})",
    **{name: rf"(d|grad)_?{name[1]}" for name in ("dq", "dk", "dv")},
}
"""What a backward function may take besides the forward one's arguments. The last three are buffers."""
_WITH_GRADIENTS = {
    name for parameter in PARAMETERS.values() if parameter.gradient for name in parameter.names
}


def roles_of(forward: Callable[..., Any], backward: Callable[..., Any]) -> dict[str, str] | None:
    """For parameters of `backward`, a key of `_NAMES`. None if it needs one that is not known."""
    known, roles = inspect.signature(forward).parameters, {}
    for name, parameter in inspect.signature(backward).parameters.items():
        if role := next(
            (role for role, pattern in _NAMES.items() if re.fullmatch(pattern, name.lower())), None
        ):
            roles[name] = role
        elif (
            name not in known
            and parameter.default is parameter.empty
            and parameter.kind < parameter.VAR_KEYWORD
        ):
            return None
    return roles if "do" in roles.values() else None


def paired(
    forward: Callable[..., Any], backward: Callable[..., Any], roles: dict[str, str]
) -> Callable[..., Any]:
    """`forward` returns the output, or that and then the LSE. Its first three parameters are Q, K and V."""
    signature = inspect.signature(forward)

    @wraps(forward)
    def attention(*args: Any, **keywords: Any) -> Any:
        bound = signature.bind(*args, **keywords)
        given = {**bound.arguments, **bound.kwargs}
        leaves = {name: value for name, value in given.items() if getattr(value, "requires_grad", False)}
        if not leaves or not torch.is_grad_enabled():
            return forward(*args, **keywords)
        call = _Call(lambda: forward(*args, **keywords), backward, roles, signature, given, list(leaves))
        results = _Pair.apply(call, *leaves.values())  # type: ignore[no-untyped-call]
        return results if call.is_tuple else results[0]

    return attention


def with_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same kernel, with autograd if it declares `backward`."""
    declaration = declaration_of(function)
    if not (backward := declaration.backward):
        return function
    names, signature = list(inspect.signature(backward).parameters), inspect.signature(function)
    first = [first if first in _NAMES else "qkv".index(first) for first in BACKWARD_FIRST]
    own = list(signature.parameters)
    roles = {
        name: role if isinstance(role, str) else own[role] for name, role in zip(names, first, strict=False)
    }
    roles |= {name: "dlse" for name in names[len(first) :] if re.fullmatch(_NAMES["dlse"], name)}
    pair = paired(function, backward, roles)
    asks = claimed_parameters(function, declaration.unclaimed).get("return_lse")

    @wraps(function)
    def attention(q: Tensor, k: Tensor, v: Tensor, /, **features: Any) -> Any:
        if asks and not q.requires_grad:
            return function(q, k, v, **features)
        wants_lse = features.pop(asks.name if asks else "return_lse", False)
        result = pair(q, k, v, **features, **{asks.name: True} if asks else {})
        return result[0] if isinstance(result, tuple) and not wants_lse else result

    if "dlse" in roles.values() and not asks:  # then it always returns the LSE, and that can be checked
        flag = inspect.Parameter("return_lse", inspect.Parameter.KEYWORD_ONLY, default=False)
        parameters = [*list(signature.parameters.values())[:3], *named_parameters(function), flag]
        attention.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return attention


class _Call:
    def __init__(
        self,
        forward: Callable[[], Any],
        backward: Callable[..., Any],
        roles: dict[str, str],
        signature: inspect.Signature,
        given: dict[str, Any],
        leaves: list[str],
    ) -> None:
        self._forward, self._backward, self._roles = forward, backward, roles
        self._signature, self._given, self._leaves = signature, given, leaves
        self.is_tuple, self.takes_dlse = False, "dlse" in roles.values()

    def forward(self) -> tuple[Any, ...]:
        result = self._forward()
        self.is_tuple = isinstance(result, tuple | list)
        out, *more = result if self.is_tuple else [result]
        for name in PARAMETERS["out"].names:
            if isinstance(buffer := self._given.get(name), Tensor) and (out is None or out is buffer):
                out = buffer.clone()
        return out, *more

    def backward(self, out: Tensor, lse: Tensor | None, do: Tensor | None, dlse: Tensor | None) -> list[Any]:
        """A gradient for each leaf. Those that `backward` does not return get None."""
        given = self._given | {name: self._given[name].detach() for name in self._leaves}
        qkv = list(self._signature.parameters)[:3]
        buffers = {
            role: torch.empty_like(given[name])
            for role, name in zip(("dq", "dk", "dv"), qkv, strict=True)
            if role in self._roles.values()
        }
        own = {"do": torch.zeros_like(out) if do is None else do, "out": out, "lse": lse, "dlse": dlse}
        returned = self._call_backward(given, own | buffers)
        gradients = list(buffers.values()) if len(buffers) == len(qkv) else returned
        wanted = [list(given[name].shape) for name in qkv]
        is_many = isinstance(gradients, tuple | list)
        found = (
            [list(getattr(one, "shape", ())) for one in gradients[:3]]
            if is_many
            else type(gradients).__name__
        )
        if found != wanted:
            raise RuntimeError(
                f"the backward function must return dq, dk and dv, of shapes {wanted}; got {found}"
            )
        others = [name for name in self._signature.parameters if name in _WITH_GRADIENTS]
        by_name = dict(zip([*qkv, *others], gradients, strict=False))
        return [by_name.get(name) for name in self._leaves]

    def _call_backward(self, given: dict[str, Any], own: dict[str, Any]) -> Any:
        args, keywords = [], dict[str, Any]()
        for name, parameter in inspect.signature(self._backward).parameters.items():
            source, is_required = self._roles.get(name, name), parameter.default is parameter.empty
            values = given | own if name in self._roles else given
            if parameter.kind is parameter.VAR_KEYWORD:
                passed = {*self._roles.values(), *PARAMETERS["return_lse"].names, *PARAMETERS["out"].names}
                keywords |= {other: value for other, value in given.items() if other not in passed}
            elif source in values or is_required:
                value = values[source] if source in values else self._signature.parameters[source].default
                if source == "dlse" and value is None and is_required:
                    value = torch.zeros_like(own["lse"])
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    args.append(value)
                else:
                    keywords[name] = value
        return self._backward(*args, **keywords)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *leaves: Tensor) -> tuple[Any, ...]:
        results = call.forward()
        context.call = call
        context.save_for_backward(results[0], next((r for r in results[1:2] if isinstance(r, Tensor)), None))
        context.mark_non_differentiable(*(r for r in results[1 + call.takes_dlse :] if isinstance(r, Tensor)))
        context.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(
        context: Any, do: Tensor | None, dlse: Tensor | None = None, *others: Any
    ) -> tuple[Any, ...]:
        out, lse = (tensor if tensor is None else tensor.detach() for tensor in context.saved_tensors)
        return None, *context.call.backward(out, lse, do, dlse)
