"""The flags of `fmha.exe` and `fmhca.exe` under which zeros fail the check and a right kernel passes it.

V gets entries of one sign, so that no output is the small difference of large terms: the check allows only
epsilon squared there. Q is scaled up until a few keys have all of a row's weight. Those keys then decide
each output, so a lost key shows, and a 16-bit accumulator never has to hold a long sum of one sign.
"""

import math
from collections.abc import Iterator
from typing import Any

from fmha_harness.attention.features import OWNERS
from fmha_harness.attention.formats import input_format
from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.kernels.binaries import sensitivity
from fmha_harness.kernels.binaries.dialect import ZEROS_MAY_PASS, BlindSpot

Setting = dict[str, Any]

_DEFAULT_DATA: Setting = {**OWNERS["range_v"].off, "scale_softmax": None, "scale_bmm2": None}
_SCORE_DEVIATION, _CAPPED_DEVIATION = 32, 12
"""Under a softcap, larger scores would all come close to the cap."""
_SCALES = (2.0**-4, 2.0**7)
"""Between these, Q is exact in e4m3, and q.k is exact in fp16."""
_FEW_TIES: Setting = {"ones_q": True, "range_k": 255}
"""With few channels, the usual data give a large share of the keys the same score."""
_V_OVER_EPSILON = 4
_LEAST_SOFTCAP, _LEAST_8_BIT_SOFTCAP = 64.0, 256.0
"""A lower cap would give many keys the same weight."""
_SOFTCAP_EPSILON, _8_BIT_EPSILON = 0.03, 0.2
"""Those of NVIDIA's own suite. A GPU's tanh may be off by 2^-11 of a score."""
_16_BIT_SUMS = ("fp16", "e4m3_fp16")
_WIDE = ("fp16_fp32", "bf16", "fp32")
"""These hold any number of equal weights, and their sum."""
_EQUAL_WEIGHTS, _EQUAL_8_BIT_WEIGHTS = 1024, 64
"""A sum of so many is still accurate in fp16; one of so many is a normal number in e4m3."""
_SCORE_ABOVE_SINKS = 32


def blind_spot(case: Case) -> BlindSpot | None:
    """None if the case's own data are decisive."""
    if sensitivity.notices_zeros(case):
        return None
    if not sensitivity.can_fail(case):
        return BlindSpot("with an -epsilon of 1 or more, the binary's check passes any finite output")
    candidates = (
        case._replace(**{name: value for name, value in setting.items() if name in case._fields})
        for setting in _settings(case)
    )
    if decisive := next(filter(sensitivity.notices_zeros, candidates), None):
        return BlindSpot(ZEROS_MAY_PASS, decisive)
    return BlindSpot(f"{ZEROS_MAY_PASS}, and on all other data that a right kernel is sure to pass")


def _settings(case: Case) -> Iterator[Setting]:
    """The most telling first. With V all ones, even an output of one channel is never rightly zero."""
    problem = case.as_fmha()._replace(**_DEFAULT_DATA)
    is_8_bit = input_format(case.precision).bits == 8
    is_exact = case.precision == "int8" or (is_8_bit and not sensitivity.epsilon(case))
    for setting in _for_an_exact_check(problem) if is_exact else _for_a_relative_check(problem):
        yield _DEFAULT_DATA | setting
        scale: Setting = {"scale_bmm2": 1.0} if is_8_bit and not is_exact else {}
        yield _DEFAULT_DATA | setting | {"ones_v": True, "range_v": None, "scale_v": None} | scale


def _for_an_exact_check(case: FmhaArgs) -> Iterator[Setting]:
    yield {}
    if case.precision == "int8":  # beside a sink, the usual scale rounds the weights to zero
        yield {"scale_softmax": 16.0 * max(512, case.seq_len), "scale_bmm2": 2.0**-6}


def _for_a_relative_check(case: FmhaArgs) -> Iterator[Setting]:
    """A tighter epsilon than the usual one is meant for the case's own data, and holds in its own launch."""
    is_8_bit = input_format(case.precision).bits == 8
    least = _8_BIT_EPSILON if is_8_bit else _SOFTCAP_EPSILON if case.softcap else 0
    epsilon = max(sensitivity.epsilon(case), sensitivity.usual_epsilon(case), least)
    size = 2.0 ** math.ceil(math.log2(_V_OVER_EPSILON * epsilon))
    common: Setting = {"range_v": 2, "scale_v": size / sensitivity.SCALE_BMM2 if is_8_bit else size}
    if epsilon != sensitivity.epsilon(case) or is_8_bit:  # fmhca.exe has another default for 8 bits
        common["epsilon"] = epsilon
    most = _EQUAL_8_BIT_WEIGHTS if is_8_bit else _EQUAL_WEIGHTS
    takes_equal_weights = case.precision in _WIDE or sensitivity.keys_with_weight(case) <= most
    # The error of approximate attention grows with the scores, so they stay as they are.
    if sensitivity.is_sage(case) or case.skip_softmax_threshold:
        if takes_equal_weights or sensitivity.is_sage(case):
            yield common
        return
    if case.softcap:
        common["softcap"] = max(case.softcap, _LEAST_8_BIT_SOFTCAP if is_8_bit else _LEAST_SOFTCAP)
    deviation = _CAPPED_DEVIATION if case.softcap and not is_8_bit else _SCORE_DEVIATION
    yield common | _spread_scores(case, deviation)
    if takes_equal_weights:  # a few keys may all score less than a sink
        scale = _power_of_two(_SCORE_ABOVE_SINKS / case.head_dim)
        yield common | {"ones_q": True, "ones_k": True, "scale_bmm1": scale}


def _spread_scores(case: FmhaArgs, deviation: float) -> Setting:
    """Scores this large must be exact where they are held in 16 bits, so the scale is then a power of two."""
    low, high = _SCALES
    has_ties = case.head_dim < sensitivity.FEW_CHANNELS and case.precision in _16_BIT_SUMS
    scaled, data = ("scale_k", _FEW_TIES) if has_ties else ("scale_q", {})
    case = case._replace(**data)
    if not low <= deviation / (sensitivity.score_deviation(case) or math.inf) <= high:
        case = case._replace(scale_bmm1=None)
    scale = sensitivity.score_scale(case)
    if case.precision in _16_BIT_SUMS and abs(scale) != _power_of_two(abs(scale)):
        case = case._replace(scale_bmm1=math.copysign(_power_of_two(abs(scale)), scale))
    factor = _power_of_two(deviation / sensitivity.score_deviation(case))
    return data | {"scale_bmm1": case.scale_bmm1, scaled: min(factor, high)}


def _power_of_two(value: float) -> float:
    """The nearest."""
    return 2.0 ** round(math.log2(value))
