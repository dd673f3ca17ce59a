"""The precision to which a kernel is held, from the case's formats and the kernel's declaration."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fmha_harness.attention.allowances import ALLOWANCES, LOG2_E, Rounding
from fmha_harness.attention.caches import cache_format
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features.cache_scales import kv_scales
from fmha_harness.attention.features.precision import precision_run, wide_format
from fmha_harness.attention.format import Format
from fmha_harness.attention.formats import FORMATS, FP16, FP32, input_format, is_quantized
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
    largest_code: float | None = None
    """Of a V with a scale for each token, which a kernel may put on the weights before rounding them."""
    # The allowances' terms. A number is a relative error.
    operands: tuple[Rounding, ...] = ()
    """Of each of q and k."""
    values: tuple[Rounding, ...] = ()
    scores: float = 0.0
    """Of each step that leads to a score."""
    partials: float = 0.0
    """Of the partial outputs that are merged."""
    tanh: float = 0.0
    weight_truncation: float = 0.0
    """The mean of what cutting takes off a weight. The most is twice that."""

    @property
    def narrow(self) -> bool:
        """Whether scores or sums are held in 16 bits, so that probes must keep them in range."""
        return min(self.accumulator.bits, self.softmax.bits) < 32

    @property
    def weight_roundoff(self) -> float:
        """An error in V acts as one more on its weight."""
        return self.weights.roundoff + self.decoding + sum(rounding.largest for rounding in self.values)

    @property
    def sum_roundoff(self) -> float:
        return max(self.accumulator.roundoff, self.softmax.roundoff)

    @property
    def operand_roundoff(self) -> float:
        """The most that the allowances change each of q and k by."""
        return sum(rounding.largest for rounding in self.operands)

    @property
    def truncation(self) -> float:
        """The mean of what cutting the weights and V takes off a product."""
        return self.weight_truncation + sum(
            rounding.roundoff for rounding in self.values if rounding.truncates
        )

    def roundings_of_q(self, scale: float) -> tuple[Rounding, ...]:
        """Those to fewer bits than fp32's."""
        scaled = Rounding(self.query.roundoff, (scale, scale * LOG2_E))
        return self.operands if self.query is FP32 else (scaled, *self.operands)


def arithmetic_of(case: FmhaArgs, claims: Claims, scale: float) -> Arithmetic:
    arithmetic = _by_default(case, claims)
    for name in dict.fromkeys(claims.allows):
        terms = ALLOWANCES[name].terms(arithmetic.output, scale).items()
        arithmetic = replace(arithmetic, **{term: getattr(arithmetic, term) + more for term, more in terms})
    if not (cut := 2 * arithmetic.weight_truncation):
        return arithmetic
    return replace(
        arithmetic, weights=replace(arithmetic.weights, roundoff=arithmetic.weights.roundoff + cut)
    )


def _by_default(case: FmhaArgs, claims: Claims) -> Arithmetic:
    precision, wide = precision_run(case, claims), wide_format(case, claims)
    if wide is FP32:
        return Arithmetic(FP32, FP32, FP32, FP32)

    def allowed(*steps: str) -> Format:
        return wide if all(in_16_bits(step, claims.level, wide.name) for step in steps) else FP32

    cache = cache_format(case, claims)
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
        largest_code=cache.largest if cache and kv_scales(case, claims) == "token" else None,
        normalised_scale=case.scale_softmax if precision == "int8" else None,
    )
