"""A kernel's results are the caller's: a later call leaves them as they are."""

from __future__ import annotations

from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import Keyword, true_or_false


class ReusedOutputs(Feature):
    name, stage = "reused outputs", 63
    keywords = (
        Keyword(
            "reuses_outputs",
            False,
            "It returns buffers of its own, which a later call may overwrite, as a CUDA graph does",
            true_or_false,
        ),
    )
