"""Dialects for other vendors' binaries, one to a file, and what such a file imports."""

from fmha_harness.cases.meaning import masking, sequence_groups
from fmha_harness.launch.dialect import Reading
from fmha_harness.launch.process import Completed
from fmha_harness.outcome import Outcome

__all__ = ["Completed", "Outcome", "Reading", "masking", "sequence_groups"]
