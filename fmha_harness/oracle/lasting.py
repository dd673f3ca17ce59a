"""Checks that what a kernel has returned is not changed by its later calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from fmha_harness.oracle.call import Call
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.memory import same_bits


@contextmanager
def leaving_results(calls: Sequence[Call]) -> Iterator[None]:
    """Around further launches of these calls. One may write the same values again, as the LSE of a negated
    call is, so a result at the address of an earlier one counts too."""
    if calls[0].problem.claims.declares("reuses_outputs"):
        yield
        return
    earlier = [(name, tensor, tensor.clone()) for call in calls for name, tensor in call.returned]
    counts = [len(call.returned) for call in calls]
    yield
    later = (tensor for call, count in zip(calls, counts, strict=True) for _, tensor in call.returned[count:])
    addresses = {tensor.data_ptr() for tensor in later}
    for name, tensor, before in earlier:
        if not same_bits(tensor, before) or (tensor.data_ptr() in addresses and _varies(tensor)):
            raise Fault(
                "overwritten",
                f"a later call overwrote the {name} that an earlier one had returned; return a new tensor "
                "each time, or declare @kernel(reuses_outputs=True)",
            )


def _varies(tensor: Tensor) -> bool:
    """A constant, such as the zeros of a call without keys, may be shared."""
    return bool(tensor.numel()) and not same_bits(tensor, tensor.flatten()[:1].expand(tensor.shape))
