"""Whether the check in `fmha.exe` and `fmhca.exe` would notice zeros in place of a case's longest row.

The check compares an element absolutely where it is at most epsilon in size, so a zero fails only against a
larger value. An output is a weighted mean of V's random entries, which comes closer to V's mean with every
key. Each estimate here errs towards small outputs: that costs a second launch, but never gives a false pass.
"""

import math
from functools import lru_cache
from statistics import NormalDist, fmean, pvariance
from typing import NamedTuple

from fmha_harness.attention.format import Format
from fmha_harness.attention.formats import FORMATS, input_format
from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.cases.geometry import masking, query_length

_MOST_MISSED = 1e-4
"""The chance that one row of zeros passes, above which a pass does not count."""
_LEAST_SHARE = 0.1
"""Of a row's elements that must exceed epsilon. The normal distribution is a poor guide further out."""
_RANGES = {"q": 5, "k": 3, "v": 5}
_EPSILONS = {"fp32": 0.002, "bf16": 0.025, "e4m3": 0.15, "int8": 0.0}
_FP16_EPSILON, _SAGE_EPSILON = 0.015, 0.05
SCALE_BMM2 = 0.25
_SINK_EXCESS = 2.0
"""The bundled binary draws a sink up to this far above log(s)."""
_ALIBI_KEYS = 512
"""Under the least slope, 2^-8, a row averages as much as one of so many equal weights."""
FEW_CHANNELS = 16
"""Below this head size many keys have equal scores, however large the scale."""
_MOST_VALUES = 256


class _Input(NamedTuple):
    """The equally likely values of one input's entries."""

    values: tuple[float, ...]
    mean: float
    variance: float


def notices_zeros(case: Case) -> bool:
    """True too where the right output is empty or all zeros, since no key is visible."""
    problem = case.as_fmha()
    keys = longest_row(problem)
    if not keys:
        return True
    if not can_fail(case):
        return False
    share = _share_above(problem, keys, epsilon(case))
    return share >= _LEAST_SHARE and (1 - share) ** (problem.head_dim_v or problem.head_dim) <= _MOST_MISSED


def can_fail(case: Case) -> bool:
    """The check's measure of error is at most 1. The binary reads epsilon as fp32."""
    return epsilon(case) < 1 - 2.0**-24


def epsilon(case: Case) -> float:
    if case.epsilon is not None:
        return float(case.epsilon)
    return 0.0 if isinstance(case, FmhcaArgs) and case.precision != "fp16" else usual_epsilon(case.as_fmha())


def usual_epsilon(case: FmhaArgs) -> float:
    """The default of `fmha.exe`."""
    if is_sage(case):
        return _SAGE_EPSILON
    name = input_format(case.precision).name
    return _EPSILONS.get((case.output_precision or name) if name == "fp32" else name, _FP16_EPSILON)


def is_sage(case: FmhaArgs) -> bool:
    return bool(case.sage_block_q or case.sage_block_k or case.sage_block_v)


def longest_row(case: FmhaArgs) -> int:
    """The most keys that one query may see. The binary draws ragged lengths itself, so they count as s."""
    lengths = case.kv_lens or [min(case.min_seq_len, case.seq_len) if case.fix_s else case.seq_len]
    if case.kv_lens and case.q_lens:
        lengths = [keys for keys, queries in zip(case.kv_lens, case.q_lens, strict=True) if queries]
    if not (lengths and max(case.q_lens or [query_length(case)])):
        return 0
    mask = masking(case)
    left, right = mask.window or (None, None)
    right = 0 if mask.causal else right
    window = None if left is None or right is None else left + right + 1
    return int(min(limit for limit in (max(lengths), window, mask.chunk_size) if limit is not None))


def keys_with_weight(case: FmhaArgs) -> int:
    """In the longest row. ALiBi leaves none to distant keys."""
    keys = longest_row(case)
    if case.alibi or (case.alibi_non_causal and masking(case).causal):
        return min(keys, _ALIBI_KEYS)
    return min(keys, 2 * _ALIBI_KEYS) if case.alibi_non_causal else keys


def score_scale(case: FmhaArgs) -> float:
    return float(case.head_dim**-0.5 if case.scale_bmm1 is None else case.scale_bmm1)


def score_deviation(case: FmhaArgs) -> float:
    """The standard deviation of one row's scores, before any softcap."""
    q, k = _input(case, "q"), _input(case, "k")
    return abs(score_scale(case)) * math.sqrt(case.head_dim * (q.variance + q.mean**2) * k.variance)


def _share_above(case: FmhaArgs, keys: int, limit: float) -> float:
    """Of the elements in a row of so many keys, those whose size is above the limit after rounding."""
    v, deviation = _input(case, "v"), score_deviation(case)
    if case.head_dim < FEW_CHANNELS or 0 < (case.softcap or 0) < 2 * deviation:
        deviation = 0.0
    near = keys_with_weight(case)
    # The number of equal weights that would average V as much as the row's unequal ones do.
    averaged = near / math.exp(min(deviation**2, math.log(near)) / 2)
    gain = _gain(case, keys, averaged, _weight_of_keys(case, keys))
    if not gain:
        return 0.0
    output = FORMATS.get(case.output_precision or "") or input_format(case.precision)
    least = max(limit * (1 if output.is_integer else 1 + output.roundoff), output.tiny) / gain
    # Where one key has all the weight, the row is one of V's.
    of_one_key = sum(abs(value) > least for value in v.values) / len(v.values)
    if not v.variance:
        return of_one_key
    element = NormalDist(v.mean, math.sqrt(v.variance / averaged))
    return min(of_one_key, element.cdf(-least) + 1 - element.cdf(least))


def _weight_of_keys(case: FmhaArgs, keys: int) -> float:
    """The share of a row's weight that a sink leaves to them."""
    if not case.sinks:
        return 1.0
    q, k, deviation = _input(case, "q"), _input(case, "k"), score_deviation(case)
    if case.alibi or case.alibi_non_causal:  # a slope is below 1
        keys = min(keys, max(1, round(deviation)))
    # In nearly every row, the scores' expectation, their mean and the largest are above these.
    scale, rarely = score_scale(case), NormalDist().inv_cdf(_MOST_MISSED)
    centre = scale * case.head_dim * q.mean * k.mean
    centre += rarely * abs(scale * k.mean) * math.sqrt(case.head_dim * q.variance)
    mean = centre + rarely * deviation / math.sqrt(keys)
    largest = centre + deviation * NormalDist().inv_cdf(_MOST_MISSED ** (1 / keys))
    if case.head_dim < FEW_CHANNELS and q.variance:  # a query may be all zeros
        largest = min(largest, 0.0)
    if case.softcap:
        mean, largest = (case.softcap * math.tanh(score / case.softcap) for score in (mean, largest))
    sink = math.log(max([case.seq_len, *(case.kv_lens or ())]) + 1) + _SINK_EXCESS
    return (1 + math.tanh((max(mean + math.log(keys), largest) - sink) / 2)) / 2


def _gain(case: FmhaArgs, keys: int, averaged: float, weight: float) -> float:
    """The factor from a mean of V's entries to an output."""
    stored = input_format(case.precision)
    if stored.is_integer:
        weight *= max(512, case.seq_len) if case.scale_softmax is None else case.scale_softmax
        weight = min(weight, stored.largest * averaged) if weight / keys > stored.tiny else 0.0
    if stored.bits == 8:
        weight *= abs(SCALE_BMM2 if case.scale_bmm2 is None else case.scale_bmm2)
    return weight


def _input(case: FmhaArgs, name: str) -> _Input:
    if case.ones or getattr(case, f"ones_{name}"):
        return _Input((1.0,), 1.0, 0.0)
    stored, scale = input_format(case.precision), getattr(case, f"scale_{name}")
    if scale is None:
        scale = 0.125 if name == "v" and stored.bits == 16 else 1.0
    return _drawn(getattr(case, f"range_{name}") or _RANGES[name], scale, stored)


@lru_cache(maxsize=256)
def _drawn(count: int, scale: float, stored: Format) -> _Input:
    """An entry is `(r mod count - count // 2) * scale`. Of a wide range, evenly spaced values are taken."""
    half, step = count // 2, -(-count // _MOST_VALUES)
    steps = [*range(-step, -half - 1, -step), *range(0, count - half, step)]
    values = tuple(_as_stored(at * scale, stored) for at in steps)
    return _Input(values, fmean(values), pvariance(values))


def _as_stored(value: float, stored: Format) -> float:
    value = max(-stored.largest, min(value, stored.largest))
    if stored.is_integer:
        return float(math.trunc(value))
    return value if abs(value) > stored.tiny else 0.0
