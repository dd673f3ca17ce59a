"""Which cases a kernel's claims admit."""

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import in_force, switched_on
from fmha_harness.cases.args import FmhaArgs


def needed_parameters(case: FmhaArgs) -> list[str]:
    return list(dict.fromkeys(name for feature in switched_on(case) for name in feature.needs(case)))


def refusal(case: FmhaArgs, claims: Claims) -> str | None:
    """Why the kernel does not claim this case, if it does not."""
    asked, claims = switched_on(case), claims.assuming(case.assume)
    for feature in in_force(case, claims):
        missing = (
            [name for name in feature.needs(case) if name not in claims.features] if feature in asked else []
        )
        if missing and not feature.is_claimed(claims):
            return f"it has no parameter named {missing[0]}"
        if reason := feature.refusal(case, claims) or (missing and f"it has no parameter named {missing[0]}"):
            return reason
    if case.backward and claims.backward is not None:
        taken = (*claims.backward, "return_lse", *(["causal"] if claims.declares("always_causal") else []))
        if missing := [name for name in needed_parameters(case) if name not in taken]:
            return f"its backward function has no parameter named {missing[0]}"
    return None
