"""Makes one function of a kernel that takes several steps: a constructor, a `plan`, and then the call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from fmha_harness.contract.claims import as_declared
from fmha_harness.conventions.roles import Slot
from fmha_harness.conventions.signature import Signature, signature_of
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.worker.paired import paired, roles_of

_PLANS = ("plan", "begin_forward")
_CALLS = ("run", "forward")
_HOLDS_A_PLAN = ("plan", "state", "metadata", "meta", "info", "schedule", "handle")


class _Step(NamedTuple):
    call: Callable[[Any], Callable[..., Any]]
    """From the object so far, what to call."""
    signature: Signature
    gives: str | None = None
    """The parameter of a later step that takes its result."""


class Steps:
    """Its parameters are those of all its steps. Two steps that name one get the same value."""

    def __init__(self, found: Any, steps: list[_Step]) -> None:
        self.__wrapped__, self._steps = found, steps
        given = {step.gives for step in steps}
        slots: dict[str, Slot] = {}
        for slot in (slot for step in reversed(steps) for slot in step.signature.slots):
            if slot.name not in given and (slot.name not in slots or slot.required):
                slots[slot.name] = replace(slot, by_position=False, by_keyword=True)
        self.signature = Signature(tuple(slots.values()))

    def __call__(self, **values: Any) -> Any:
        owner = result = self.__wrapped__
        device = next((value.device for value in values.values() if isinstance(value, torch.Tensor)), None)
        for step in self._steps:
            taken = {slot.name: values[slot.name] for slot in step.signature.slots if slot.name in values}
            result = step.call(owner)(**taken)
            if isinstance(owner, type):
                owner = result.to(device).eval() if isinstance(result, torch.nn.Module) else result
            elif step.gives:
                values[step.gives] = result
        return result


def as_function(found: Any) -> Callable[..., Any]:
    """`found` is a function, a class, an instance, or the `run` that belongs to a `plan`."""
    if isinstance(found, type) and issubclass(found, torch.autograd.Function):
        return found.apply
    if isinstance(found, torch.nn.Module):
        found.eval()
    is_run = (
        inspect.ismethod(found) and found.__name__ in (*_CALLS, *_PLANS) and _method(found.__self__, _PLANS)
    )
    owner = found.__self__ if is_run else found
    if isinstance(owner, type) or _method(owner, _PLANS):
        return Steps(owner, _of_object(owner))
    name, scope = getattr(found, "__name__", ""), getattr(found, "__globals__", {})
    if "run" in name and callable(plan := scope.get(name.replace("run", "plan"))):
        signature = signature_of(found)
        takes_plan = next((slot.name for slot in signature.slots if slot.name in _HOLDS_A_PLAN), None)
        return Steps(
            found, [_Step(lambda _: plan, _own(plan), takes_plan), _Step(lambda _: found, signature)]
        )
    function: Callable[..., Any] = found
    backward = backward_of(function)
    return paired(function, backward, roles_of(function, backward) or {}) if backward else function


def backward_of(function: Any) -> Callable[..., Any] | None:
    """The one that it declares, or the function beside it whose name has `bwd` for `fwd`, or the like."""
    if (declared := as_declared(function)) and declared.backward:
        if not roles_of(function, declared.backward):
            raise HarnessError(
                "the parameters of @kernel's backward must be named do, out, lse, or as the kernel's are"
            )
        return declared.backward
    name, scope = getattr(function, "__name__", ""), getattr(inspect.unwrap(function), "__globals__", {})
    other = scope.get(name.replace("fwd", "bwd").replace("forward", "backward"))
    return (
        other if inspect.isfunction(other) and other is not function and roles_of(function, other) else None
    )


def _of_object(owner: Any) -> list[_Step]:
    def method(name: str, gives: str | None = None) -> _Step:
        called = "__call__" if name == "forward" and hasattr(owner, "register_forward_hook") else name
        function = getattr(owner, name)
        is_unbound = inspect.isfunction(inspect.getattr_static(owner, name)) and isinstance(owner, type)
        signature = _own(partial(function, None) if is_unbound else function)
        return _Step(lambda instance: getattr(instance, called), signature, gives)

    last = method(_method(owner, _CALLS) or "__call__")
    takes_plan = next((slot.name for slot in last.signature.slots if slot.name in _HOLDS_A_PLAN), None)
    steps = [_Step(lambda cls: cls, _own(owner))] if isinstance(owner, type) else []
    return [*steps, *([method(plan, takes_plan)] if (plan := _method(owner, _PLANS)) else []), last]


def _own(function: Any) -> Signature:
    """A step may well have no named parameter."""
    return signature_of(function, otherwise=Signature(()))


def _method(owner: Any, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if callable(getattr(owner, name, None))), None)
