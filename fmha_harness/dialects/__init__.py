"""Dialects for other vendors' binaries, one to a file, and what such a file imports."""

from fmha_harness.cases.geometry import masking, sequence_groups
from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.processes.process import Completed
from fmha_harness.results.outcome import Outcome

__all__ = ["Completed", "Outcome", "Reading", "masking", "sequence_groups"]
