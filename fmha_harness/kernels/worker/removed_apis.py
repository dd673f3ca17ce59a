"""APIs that Triton has removed. A kernel that uses one is not wrong: it needs another release."""

from __future__ import annotations

import re
import sys

from fmha_harness.kernels.worker.raised_at import kernel_line, with_causes
from fmha_harness.simulator.gpu import OLDEST_TRITON

_MISSING = r"(?:has no attribute|cannot import name|unexpected keyword argument|No module named) .?'"
_REMOVED = (
    ("block pointers", "3.8.0", rf"Block pointers have|{_MISSING}(advance|boundary_check|padding_option)"),
    ("tl.async_task", "3.5.1", rf"{_MISSING}async_task"),
    ("triton_key or tl.constexpr_function", "3.4.0", rf"{_MISSING}(triton_key|constexpr_function)"),
    (
        "the experimental tensor descriptors",
        "3.3.1",
        rf"{_MISSING}(\S*experimental_\w*(descriptor|tensormap)|nv_tma_desc_type)",
    ),
    (
        "the first options for warp specialization",
        "3.3.1",
        rf"{_MISSING}(num_consumer_groups|num_buffers_warp_spec|reg_dec_producer|reg_inc_consumer)",
    ),
    ("AttrsDescriptor", "3.2.0", rf"{_MISSING}AttrsDescriptor"),
    ("tl.const_pointer_type", "3.1.0", rf"{_MISSING}const_pointer_type"),
    ("triton.ops", "3.1.0", rf"{_MISSING}triton\.ops"),
    ("triton.common", "2.3.1", rf"{_MISSING}triton\.common"),
    (
        "libdevice's functions in tl.math",
        "2.3.1",
        r"triton.language.math.?' has no attribute .?'(tanh|pow|llrint|max|min|fast_\w+|log1p|isnan)\b",
    ),
    (
        "get_cuda_stream or get_current_device",
        "2.2.0",
        rf"{_MISSING}get_cu(da_stream|rrent_device)' from 'triton",
    ),
    ("tl.libdevice", "2.0.0", rf"{_MISSING}(triton\.language\.)?libdevice"),
    ("trans_a or trans_b of tl.dot", "2.0.0.dev", rf"{_MISSING}trans_[ab]"),
)
"""Each with the last release that has it, and the error that its use gives now."""


def removed_api(error: BaseException) -> str | None:
    """What to tell the user, if that is why the kernel raised."""
    installed = str(getattr(sys.modules.get("triton"), "__version__", ""))
    text = " ".join(str(getattr(inner, "error_message", None) or inner) for inner in with_causes(error))
    if "Cannot access global variable" in text:
        return (
            f"{kernel_line(error) or 'it'} reads a global that is no tl.constexpr, which Triton allowed "
            "until 2.3.1. Wrap it in tl.constexpr(), or set TRITON_ALLOW_NON_CONSTEXPR_GLOBALS=1"
        )
    for name, last, pattern in _REMOVED if installed else ():
        if re.search(pattern, text) and _numbers(last) < _numbers(installed):
            release = f"Triton {last} is the last release that has it"
            if last.endswith("dev"):
                release = f"Only the previews of Triton {last.removesuffix('.dev')} have it"
            elif _numbers(last) >= OLDEST_TRITON:
                release += f": pip install triton=={last}"
            if _numbers(last) < OLDEST_TRITON:
                release += ", and that is too old to simulate. Port the kernel, or run it so on a GPU"
            return (
                f"{kernel_line(error) or 'it'} uses {name}, which Triton {installed} has removed. {release}"
            )
    return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
