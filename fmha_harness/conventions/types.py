"""The number types that the function takes. Its limits on sizes are left to its own checks."""

from __future__ import annotations

from dataclasses import replace

from fmha_harness.conventions.bench import PRECISIONS, StrayAccess
from fmha_harness.conventions.draft import REVIEW, Convention
from fmha_harness.conventions.inquiry import Inquiry

_NAMES = {"fp16_fp32": "fp16"}


def find_types(inquiry: Inquiry) -> None:
    """A GPU kernel is tested in fp32 only if it takes no 16-bit type."""
    bench, plain = inquiry.bench, inquiry.plain.precision
    is_for_gpu = (bench.is_simulated or bench.device.type != "cpu") and plain != "fp32"
    verdicts = {
        precision: inquiry.try_call({"precision": precision})
        for precision in PRECISIONS
        if not (is_for_gpu and precision == "fp32")
    }
    refused = {
        name: verdict
        for name, verdict in verdicts.items()
        if verdict.raised and name != plain and not isinstance(verdict.raised, StrayAccess)
    }
    found = Convention(declares={"precisions": tuple(name for name in verdicts if name not in refused)})
    if refused:
        names, first = " or ".join(_NAMES.get(name, name) for name in refused), next(iter(refused.values()))
        found = replace(
            found, text=f"It takes no {names} ({first.complaint}).", flag="" if first.check else REVIEW
        )
    inquiry.learn("types", found)
    if not all(verdict.dtype_kept for verdict in verdicts.values()):
        inquiry.draft = replace(inquiry.draft, output=replace(inquiry.draft.output, cast=True))
        inquiry.learn(
            "output type", Convention("Its output is not always in Q's type, and is converted.", REVIEW)
        )
