"""The cases that can't be run with the kernel in another process."""

from fmha_harness.cases.args import FmhaArgs


def isolation_refusal(case: FmhaArgs) -> str | None:
    if case.probe == "far":
        return "--isolate would have to copy the gigabytes between far slices"
    if case.skip_checks:
        return "--isolate times nothing, since the copies between processes would count"
    return None
