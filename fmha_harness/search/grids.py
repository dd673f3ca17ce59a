"""Batches of over 65,535 tiny sequences, since the second and third axes of a GPU's grid end there.

A kernel that loops over its batch in Python, or runs on the simulated GPU, may take minutes for one. So two
small batches go first, and their time says whether the large one can be afforded. If it can't, fewer
sequences with many heads are tried in the same way.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.search.axes import Sketch
from fmha_harness.search.cost import cost
from fmha_harness.search.space import Space

LARGEST_AXIS = 65535
_FAMILIES = ((None, (528, 1040), 65552), ((256, 256), (2, 4), 257))
"""The heads, unless they are the fewest; the small batches; and the large one."""
_LENGTHS = ((1, 2), (2, 2), (16, 16))
_LEAST_SECONDS, _SHARE, _MOST_SECONDS = 4.0, 0.15, 30.0
"""It may take that share of the time so far, but must stay well within the timeout."""
_MOST_COST = 4000.0


class Grids:
    def __init__(self) -> None:
        self._results: dict[FmhaArgs, Result] = {}
        self.left_out: str | None = None
        """Why, if that was for want of time."""

    def note(self, case: FmhaArgs, result: Result) -> None:
        self._results[case] = result

    def rounds(self, space: Space) -> Iterator[list[FmhaArgs]]:
        so_far = sum(result.seconds for result in self._results.values())
        seconds = min(max(_SHARE * so_far, _LEAST_SECONDS), _MOST_SECONDS)
        for layout in _layouts(space):
            for heads, few, many in _FAMILIES:
                shapes = (layout | {"queries": queries, "keys": keys} for queries, keys in _LENGTHS)
                shapes = (shape | {"heads": heads or shape["heads"], "batch": many} for shape in shapes)
                if not (
                    sketch := next((s for s in shapes if cost(s) < _MOST_COST and not space.refusal(s)), None)
                ):
                    continue
                pilots = [sketch | {"batch": batch} for batch in few]
                cases = [space.case(pilot, probe="quick") for pilot in pilots if not space.refusal(pilot)]
                if new := [case for case in cases if case not in self._results]:
                    yield new
                passed = [case for case in cases if self._outcome(case) is Outcome.PASSED]
                # The first may have waited for a compiler.
                rate = min((self._results[case].seconds / case.batch for case in passed), default=None)
                if rate is not None and rate * many <= seconds:
                    seconds -= rate * many
                    yield [space.case(sketch, probe="quick")]
                    break
                if rate is not None:
                    self.left_out = f"it would take about {rate * many:.0f} s"

    def _outcome(self, case: FmhaArgs) -> Outcome | None:
        return self._results[case].outcome if case in self._results else None


def _layouts(space: Space) -> Iterator[Sketch]:
    """A small case in each of the kernel's ways to hold K and V, with its smallest page."""
    if not space.plain:
        return
    small = space.smallest()
    caches = [name for name in space.settings if space.features[name].overrides("cache")]
    choices = []
    for name in caches:
        settings = space.settings[name]
        on = [value for value in space.values[name] if settings[value]]
        _, cheapest = min((settings[value].get("tokens_per_block", 0), value) for value in on)
        choices.append([cheapest] if settings[small[name]] else [small[name], cheapest])
    for values in product(*choices):
        sketch = small | dict(zip(caches, values, strict=True))
        if not space.refusal(sketch):
            yield sketch | {"page": space.case(sketch).tokens_per_block or 0}
