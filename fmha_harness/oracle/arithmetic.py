"""The precision to which a kernel is held, from the case's formats and the kernel's declaration."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features.precision import precision_run, wide_format
from fmha_harness.attention.precision.formats import FORMATS, FP16, FP32, Format, input_format, is_quantized
from fmha_harness.attention.precision.policies import in_16_bits
from fmha_harness.cases.args import FmhaArgs


@dataclass(frozen=True)
class Arithmetic:
    """The coarsest format that a correct kernel may use at each step."""

    query: Format
    """Of `scale * q`."""
    weights: Format
    output: Format
    accumulator: Format
    """Of the two matmuls."""
    softmax: Format = FP32
    """Of the scores, their exponentials and the sum of those."""
    decoding: float = 0.0
    """The roundoff of the type that quantized inputs may be decoded to."""
    weight_scale: float | None = None
    """What a row's largest weight is scaled to before an 8-bit rounding."""
    normalised_scale: float | None = None
    """Or what the normalised weights are multiplied by, as in NVIDIA's int8 kernels."""
    # The allowances' terms, each a relative error
    operands: float = 0.0
    """Of each product in q.k."""
    scores: float = 0.0
    """Of each step that leads to a score."""
    partials: float = 0.0
    """Of the partial outputs that are merged."""
    tanh: float = 0.0
    truncation: float = 0.0
    """The mean of what cutting the weights and V takes off a product. The most is twice that."""

    @property
    def narrow(self) -> bool:
        """Whether scores or sums are held in 16 bits, so that probes must keep them in range."""
        return min(self.accumulator.bits, self.softmax.bits) < 32

    @property
    def weight_roundoff(self) -> float:
        """The error of decoding V acts as one more on its weight."""
        return self.weights.roundoff + self.decoding


def arithmetic_of(case: FmhaArgs, claims: Claims, scale: float) -> Arithmetic:
    arithmetic = _by_default(case, claims)
    for name in dict.fromkeys(claims.allows):
        terms = ALLOWANCES[name].terms(arithmetic.output, scale).items()
        arithmetic = replace(arithmetic, **{term: getattr(arithmetic, term) + more for term, more in terms})
    weights = replace(arithmetic.weights, roundoff=arithmetic.weights.roundoff + 2 * arithmetic.truncation)
    return replace(arithmetic, weights=weights) if arithmetic.truncation else arithmetic


def _by_default(case: FmhaArgs, claims: Claims) -> Arithmetic:
    precision, wide = precision_run(case, claims), wide_format(case, claims)
    if wide is FP32:
        return Arithmetic(FP32, FP32, FP32, FP32)

    def allowed(*steps: str) -> Format:
        return wide if all(in_16_bits(step, claims.level, wide.name) for step in steps) else FP32

    stored, weights, scale = input_format(precision), allowed("fused", "pv_matmul"), None
    if stored.bits == 8:
        weights = stored
        scale = (
            stored.full_scale
            if stored.is_integer
            else stored.full_scale / 2
            if claims.scales_weights
            else 1.0
        )
    return Arithmetic(
        query=allowed("fused", "qk_matmul"),
        weights=weights,
        output=wide,
        accumulator=FP16 if precision == "fp16" else FORMATS[claims.accumulator],
        softmax=allowed("exp", "softmax", "sums"),
        decoding=wide.roundoff if is_quantized(case) else 0.0,
        weight_scale=scale,
        normalised_scale=case.scale_softmax if precision == "int8" else None,
    )
