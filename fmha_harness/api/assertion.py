"""`assert_attention`: the oracle, for a result on the caller's own tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fmha_harness.errors import HarnessError

if TYPE_CHECKING:
    from torch import Tensor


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
    right. `scale=None` means 1 / sqrt(d). They may also be keywords of `@kernel`, such as
    `accumulator="fp16"` or `level="O2"`.

    Returns the margin: the worst error over its bound, at most 1. Raises AssertionError with the worst
    element and the likely mistake, or HarnessError if the arguments don't fit together. If nothing was
    compared, or zeros would pass too, it raises an error that is both.
    """
    __tracebackhide__ = True
    from fmha_harness.tensors.call import (
        NotVerified,
        UserCall,
        read_allows,
        read_declarations,
        read_empty_rows,
        switched_on,
    )
    from fmha_harness.tensors.check import check

    try:
        claims, features = read_declarations(features)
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
            claims=claims,
        )
        checked = check(call)
    except HarnessError as error:
        raise error.with_traceback(None) from None
    if checked.failure:
        raise AssertionError(checked.failure)
    if checked.unverified:
        raise NotVerified(
            f"this result can't be verified: {checked.unverified}. Use other tensors, or "
            "`fmha-harness check`, which builds inputs that can be judged"
        )
    return checked.margin
