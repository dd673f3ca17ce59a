"""What a stock build of NVIDIA's `fmha.exe` holds, and what its checker can answer. Read from its source."""

from fmha_harness.kernels.stock.checker import LENGTHS, answerable, ignored_flags, objection
from fmha_harness.kernels.stock.table import tolerance

__all__ = ["LENGTHS", "answerable", "ignored_flags", "objection", "tolerance"]
