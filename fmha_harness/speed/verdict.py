"""Whether a case has become faster or slower, as far as two noisy timings can tell."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

DEFAULT_TOLERANCE = 0.1

Metrics = Mapping[str, float]


class Speed(str, Enum):
    SLOWER = "slower"
    FASTER = "faster"
    SAME = "same"
    NOISY = "too noisy to tell"


class Change(NamedTuple):
    speed: Speed
    ratio: float
    """The new time over the old."""
    least: float
    most: float
    """The ratios that the noise leaves possible."""


def has_time(metrics: Metrics) -> bool:
    return 0 < metrics.get("time_us", 0) < math.inf


def has_rounds(metrics: Metrics) -> bool:
    return has_time(metrics) and 0 < metrics.get("time_min_us", 0) <= metrics["time_us"]


def judge(old: Metrics, new: Metrics, tolerance: float = DEFAULT_TOLERANCE) -> Change:
    """A change counts if it is beyond the tolerance, and the noise can't account for half of that."""
    ratio = new["time_us"] / old["time_us"]
    if not (has_rounds(old) and has_rounds(new)):
        return Change(Speed.NOISY, ratio, 0, math.inf)
    least, most = new["time_min_us"] / old["time_us"], new["time_us"] / old["time_min_us"]
    if old.get("yardstick_us", 0) > 0 and new.get("yardstick_us", 0) > 0:
        drift = new["yardstick_us"] / old["yardstick_us"]
        least, most = least / max(drift, 1), most / min(drift, 1)
    limit = 1 + tolerance
    if ratio > limit and least > math.sqrt(limit):
        return Change(Speed.SLOWER, ratio, least, most)
    if ratio < 1 / limit and most < 1 / math.sqrt(limit):
        return Change(Speed.FASTER, ratio, least, most)
    return Change(Speed.SAME if 1 / limit <= least and most <= limit else Speed.NOISY, ratio, least, most)
