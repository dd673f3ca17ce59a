"""The precisions and the scaling that each device has. A higher capability is not a superset."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Skip, first_skip, rule

_TYPE_NAMES = {"e4m3": "fp8", "e5m2": "fp8"}
_BLOCK_SCALING_CAPS = {"blockwise": range(90, 1000), "mxfp8": range(100, 120), "mxfp8_ocp": range(100, 120)}
"""Where Transformer Engine has each. Scaling by tensor needs only the type."""


@rule(kernels="*")
def device_precision_rule(case: FmhaArgs | FmhcaArgs, device: Device) -> Skip | None:
    """Skips a precision or a recipe that the device lacks. A CPU emulates them all."""
    if device.is_cpu or not device.precisions:
        return None
    stored = case.precision.partition("_")[0]
    if _TYPE_NAMES.get(stored, stored) not in device.precisions:
        return Skip(f"{device} has no {stored}")
    if isinstance(case, FmhcaArgs) or not (case.output_precision or case.kv_precision or case.quantizer):
        return None
    caps, cache = _BLOCK_SCALING_CAPS.get(case.quantizer or ""), case.kv_precision
    return first_skip(
        (case.output_precision not in (None, *device.precisions), f"{device} has no {case.output_precision}"),
        (cache and _TYPE_NAMES.get(cache, cache) not in device.precisions, f"{device} has no {cache}"),
        (caps and device.compute_cap not in caps, f"{device} has no {case.quantizer} scaling"),
    )
