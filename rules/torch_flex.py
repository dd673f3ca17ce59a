"""Faults in torch's flex_attention. docs/adapters.md has a reproducer for each."""

from fmha_harness import FmhaArgs, FmhcaArgs, Kernel, XFail, rule
from fmha_harness.cases.meaning import sequence_groups


@rule(kernels="torch-flex")
def flex_takes_no_empty_sequence(case: FmhaArgs | FmhcaArgs, kernel: Kernel) -> XFail | None:
    """In torch 2.13, an empty sequence passes flex_attention's checks and ends in an IndexError."""
    if kernel.version("torch") < (2, 13) or all(group.keys for group in sequence_groups(case.as_fmha())):
        return None
    return XFail(
        "no keys give an IndexError (seen in 2.13)",
        "error",
        r"IndexError: (max\(\): Expected reduction dim|select\(\): index 0 out of range)",
    )
