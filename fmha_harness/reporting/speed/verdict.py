"""Whether a case has become faster or slower, as far as two noisy timings can tell."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

DEFAULT_TOLERANCE = 0.1
_LEAST_US, _MOST_US = 1e-6, 1e12
"""No real time lies beyond these."""

Metrics = Mapping[str, float]


class Speed(str, Enum):
    SLOWER = "slower"
    FASTER = "faster"
    SAME = "same"
    NOISY = "too noisy to tell"


class SpeedChange(NamedTuple):
    speed: Speed
    ratio: float
    """The new time over the old."""
    least: float
    most: float
    """The ratios that the noise leaves possible."""


def has_time(metrics: Metrics) -> bool:
    return _LEAST_US < metrics.get("time_us", 0) < _MOST_US


def has_rounds(metrics: Metrics) -> bool:
    return has_time(metrics) and _LEAST_US < metrics.get("time_min_us", 0) <= metrics["time_us"]


def _floor(metrics: Metrics) -> float:
    """Where the fastest rounds disagree, a still faster one is to be expected."""
    return metrics["time_min_us"] * (metrics["time_min_us"] / metrics["time_us"])


def compare_times(old: Metrics, new: Metrics, tolerance: float = DEFAULT_TOLERANCE) -> SpeedChange:
    """A change counts if it is beyond the tolerance, and the noise can't account for half of that."""
    ratio = new["time_us"] / old["time_us"]
    if not (has_rounds(old) and has_rounds(new)):
        return SpeedChange(Speed.NOISY, ratio, 0, math.inf)
    least, most = _floor(new) / old["time_us"], new["time_us"] / _floor(old)
    if all(_LEAST_US < run.get("yardstick_us", 0) < _MOST_US for run in (old, new)):
        # A neighbour on the same core slows attention about twice as much as it slows the yardstick.
        drift = (new["yardstick_us"] / old["yardstick_us"]) ** 2
        least, most = least / max(drift, 1), most / min(drift, 1)
    paired = ratio
    if all(_LEAST_US < run.get("time_in_matmuls", 0) < _MOST_US for run in (old, new)):
        # The machine can be slow for a whole run. Set against the work beside each round, that cancels.
        paired = new["time_in_matmuls"] / old["time_in_matmuls"]
        least, most = min(least, paired), max(most, paired)
    limit = 1 + tolerance
    if min(ratio, paired) > limit and least > math.sqrt(limit):
        return SpeedChange(Speed.SLOWER, ratio, least, most)
    if max(ratio, paired) < 1 / limit and most < 1 / math.sqrt(limit):
        return SpeedChange(Speed.FASTER, ratio, least, most)
    return SpeedChange(
        Speed.SAME if 1 / limit <= least and most <= limit else Speed.NOISY, ratio, least, most
    )
