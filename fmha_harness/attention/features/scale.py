"""The factor on q.k."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Mistake,
    Parameter,
    Setting,
    each,
)
from fmha_harness.attention.spelling import (
    Real,
)
from fmha_harness.attention.views import ProblemView


class Scale(Feature):
    name, stage = "scale", 20
    fields = (Field(29, "scale_bmm1", Real("-scale-bmm1", "scale")),)
    parameters = (
        Parameter(
            "scale",
            "score = `scale * q·k`. Without this parameter, only `d ** -0.5` is tested",
            spellings=("sm_scale", "softmax_scale", "scaling", "attn_scale"),
        ),
    )

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"scale": case.scale_bmm1}

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("scale_bmm1", 1.0, 0.03, *(0.3, 2.5) if wide else ())

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        scale, d, dv = problem.scale, problem.d, problem.dv
        padded = (1 << (d - 1).bit_length()) ** -0.5
        others = [
            ("default_scale", f"`scale` is ignored: the default, 1 / sqrt({d}), is used", d**-0.5),
            ("no_scale", "the scores are not scaled", 1.0),
            ("scale_from_dv", f"the scale is 1 / sqrt({dv}), from the head size of V", dv**-0.5),
            ("scale_twice", "the scale is applied twice", scale * scale),
            ("scale_twice", f"the scale is applied on top of the default, 1 / sqrt({d})", scale * d**-0.5),
            ("exp_base", "exp2 is used without the factor log2(e)", scale * math.log(2)),
            ("exp_base", "the scores get a factor log2(e) too many", scale / math.log(2)),
            ("scale_of_padded_head", "the scale is that of a head size rounded up to a power of two", padded),
            ("scale_inverted", "the scores are divided by the scale", 1 / (scale or 1)),
            ("scale_negated", "the scale has the wrong sign", -scale),
        ]
        tried = [scale]
        for name, text, other in others:
            if not any(math.isclose(other, earlier, rel_tol=0.02) for earlier in tried):
                tried.append(other)
                yield Mistake(name, text, {"scale": other}, varied=("head_size", "scale", "heads"))
        fraction, exponent = math.frexp(scale)
        rounded = math.ldexp(round(fraction / problem.format.roundoff) * problem.format.roundoff, exponent)
        if problem.format.bits == 16 and rounded != scale:
            text = f"the scale is rounded to {problem.format.name}: {rounded:.7g}, not {scale:.7g}"
            yield Mistake("scale_rounded", text, {"scale": rounded}, control={"scale_bmm1": rounded})
