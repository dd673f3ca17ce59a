"""`assert_attention`: the oracle, for a result on the caller's own tensors."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fmha_harness.errors import HarnessError

if TYPE_CHECKING:
    from torch import Tensor

VACUOUS = "the bound on these tensors is so wide that an output of zeros would pass"


def assert_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    layout: str = "bhsd",
    lse: Tensor | None = None,
    allows: str | Iterable[str] = (),
    empty_rows: str = "zeros",
    **features: Any,
) -> float:
    """Asserts that `out`, and `lse` if it is given, are attention of `q`, `k` and `v`.

    Each element must be as near to a float64 reference as a correct kernel's rounding can leave it.
    `features` are the kernel contract's parameters, such as `causal=True`, which is aligned at the bottom
    right. `scale=None` means 1 / sqrt(d).

    Returns the margin: the worst error over its bound, at most 1. Raises AssertionError with the worst
    element and the likely mistake, or HarnessError if the arguments don't fit together.
    """
    __tracebackhide__ = True
    from fmha_harness.oracle.tensors.call import UserCall, read_allows, read_empty_rows, switched_on
    from fmha_harness.oracle.tensors.check import check

    try:
        call = UserCall(
            q=q,
            k=k,
            v=v,
            out=out,
            lse=lse,
            layout=layout,
            features=switched_on({"scale": scale, **features}),
            allows=read_allows(allows),
            empty_rows=read_empty_rows(empty_rows),
        )
        checked = check(call)
    except HarnessError as error:
        raise error.with_traceback(None) from None
    if checked.failure:
        raise AssertionError(checked.failure)
    if checked.is_vacuous:
        warnings.warn(f"assert_attention verified nothing: {VACUOUS}", stacklevel=2)
    return checked.margin
