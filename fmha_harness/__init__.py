"""A test harness for fused attention kernels.

Each name is imported on first use: each worker loads this package, and so does pytest in every project.

PYTEST_DONT_REWRITE
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fmha_harness.api.assertion import assert_attention
    from fmha_harness.api.check import check_kernel
    from fmha_harness.api.harness import apply_rule, fmha_harness
    from fmha_harness.api.shadowing import shadow
    from fmha_harness.api.tier import Tier
    from fmha_harness.api.verdict import CheckResult
    from fmha_harness.attention.cache_format import CacheFormat
    from fmha_harness.attention.precision.recipes import RECIPES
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
    from fmha_harness.cases.geometry import (
        Group,
        flops,
        masking,
        query_length,
        rotated_channels,
        sequence_groups,
    )
    from fmha_harness.contract.claims import kernel
    from fmha_harness.devices.catalogue import ARCHITECTURES
    from fmha_harness.devices.device import HOST_MEMORY, Device
    from fmha_harness.errors import CaseError, HarnessError
    from fmha_harness.filters.discovery import export_rules
    from fmha_harness.filters.rule import rule, unless, when
    from fmha_harness.filters.verdicts import IfSupported, Mock, Skip, Warn, XFail, first_skip
    from fmha_harness.kernels import stock
    from fmha_harness.kernels.kernel import Kernel
    from fmha_harness.kernels.stock.table import KernelTable
    from fmha_harness.results.outcome import Outcome
    from fmha_harness.running.sweep import Sweep, idfn

_MODULES = (
    "errors",
    "attention.cache_format",
    "attention.precision.recipes",
    "cases.args",
    "cases.builders",
    "cases.geometry",
    "contract.claims",
    "devices.device",
    "devices.catalogue",
    "results.outcome",
    "filters.verdicts",
    "filters.rule",
    "filters.discovery",
    "kernels.kernel",
    "kernels.stock.table",
    "kernels",
    "running.sweep",
    "api.harness",
    "api.assertion",
    "api.shadowing",
    "api.tier",
    "api.verdict",
    "api.check",
)
"""Where the public names are, the cheapest to import first."""

__all__ = [
    "ARCHITECTURES",
    "HOST_MEMORY",
    "RECIPES",
    "CacheFormat",
    "CaseError",
    "CheckResult",
    "Device",
    "FmhaArgs",
    "FmhcaArgs",
    "Group",
    "HarnessError",
    "IfSupported",
    "Kernel",
    "KernelTable",
    "Mock",
    "Outcome",
    "Skip",
    "Sweep",
    "Tier",
    "Warn",
    "XFail",
    "apply_rule",
    "assert_attention",
    "check_kernel",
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
    "flops",
    "fmha_harness",
    "grid",
    "idfn",
    "kernel",
    "masking",
    "query_length",
    "reduced2x_combinations_bf16",
    "reduced2x_combinations_fp16",
    "reduced_combinations_bf16",
    "reduced_combinations_fp16",
    "rotated_channels",
    "rule",
    "sequence_groups",
    "shadow",
    "stock",
    "unless",
    "when",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module in () if name.startswith("_") else _MODULES:
            found = vars(importlib.import_module(f"{__name__}.{module}"))
            if name in __all__ and name in found:
                globals()[name] = found[name]
            if name in globals():  # a subpackage is, once something has imported it
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
