"""A test harness for fused attention kernels."""

from fmha_harness import _released
from fmha_harness.api.harness import apply_rule, fmha_harness
from fmha_harness.cases.args import FmhaArgs, FmhcaArgs
from fmha_harness.cases.builders import (
    combinations_base,
    combinations_bf16,
    combinations_e4m3,
    combinations_fmhca,
    combinations_fp16,
    combinations_fp16_bench,
    combinations_fp16_fp32,
    combinations_fp16_sd_bench,
    combinations_int8,
    combinations_int8_interleaved,
    combinations_small,
    grid,
    reduced2x_combinations_bf16,
    reduced2x_combinations_fp16,
    reduced_combinations_bf16,
    reduced_combinations_fp16,
)
from fmha_harness.contract.claims import kernel
from fmha_harness.devices.device import Device
from fmha_harness.errors import CaseError, HarnessError
from fmha_harness.filters.discovery import export_rules
from fmha_harness.filters.rule import rule, unless, when
from fmha_harness.filters.verdicts import Mock, Skip, Warn, XFail, first_skip
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.results.outcome import Outcome
from fmha_harness.running.sweep import Sweep, idfn

_released.install()

__all__ = [
    "CaseError",
    "Device",
    "FmhaArgs",
    "FmhcaArgs",
    "HarnessError",
    "Kernel",
    "Mock",
    "Outcome",
    "Skip",
    "Sweep",
    "Warn",
    "XFail",
    "apply_rule",
    "combinations_base",
    "combinations_bf16",
    "combinations_e4m3",
    "combinations_fmhca",
    "combinations_fp16",
    "combinations_fp16_bench",
    "combinations_fp16_fp32",
    "combinations_fp16_sd_bench",
    "combinations_int8",
    "combinations_int8_interleaved",
    "combinations_small",
    "export_rules",
    "first_skip",
    "fmha_harness",
    "grid",
    "idfn",
    "kernel",
    "reduced2x_combinations_bf16",
    "reduced2x_combinations_fp16",
    "reduced_combinations_bf16",
    "reduced_combinations_fp16",
    "rule",
    "unless",
    "when",
]
