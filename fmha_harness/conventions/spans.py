"""From the sizes that were tried, to the ranges that a kernel takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

NO_END = 2**31


def spans_taken(takes: Callable[[int], bool], sizes: Sequence[int], largest: int) -> list[int | range]:
    """Single sizes, then at most one range. `sizes` rise from 1; none above `largest` is tried."""
    taken = [size for size in sizes if takes(size)]
    if not taken:
        return []
    for at in range(len(taken) - 1):
        run = taken[at:]
        start, step = run[0], math.gcd(*run)
        if all(size in run for size in sizes if size in range(start, run[-1], step)):
            break
    else:
        return list(taken)
    low, high = run[-1] // step, next((s for s in sizes if s > run[-1] and not s % step), largest) // step
    if high <= low or takes(high * step):
        stop = NO_END
    else:
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if takes(middle * step) else (low, middle)
        stop = low * step + 1
    span = range(start, stop, step)
    return [*(size for size in taken if size not in span), span]


def in_words(spans: Sequence[int | range]) -> str:
    def words(span: int | range) -> str:
        if isinstance(span, int):
            return str(span)
        end = "or more" if span.stop == NO_END else f"to {span[-1]}"
        return f"{span.start} {end}" + (f" in steps of {span.step}" if span.step > 1 else "")

    return ", ".join(map(words, spans))
