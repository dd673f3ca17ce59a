"""What the search does for Triton kernels: it tries each autotune configuration, and notes the lines that
ran."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, islice, zip_longest
from random import Random

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops, query_length
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.results.triton import read_lines
from fmha_harness.wording import counted, printable

_ALL_CASES, _LEAST_CASES, _MOST_CASES = 300, 12, 60
"""For all the configurations that the tier did not use, and for each of them."""
_MOST_FLOPS = 3e8
_TILE = 128
_NAMED = 3
_MOST_SPANS = 20


class Configurations:
    """The tier runs with the first configuration that fits. Each other one then gets some of the tier's
    cases."""

    def __init__(self) -> None:
        self._offered: defaultdict[str, dict[FmhaArgs, str | None]] = defaultdict(dict)
        """For each, the passed cases that it could have run, with their paths."""
        self._outcomes: defaultdict[str, set[Outcome]] = defaultdict(set)
        self._too_large: set[str] = set()

    def note(self, case: FmhaArgs, result: Result) -> None:
        for name, state in result.autotune.items():
            if state == "ran":
                self._outcomes[name].add(result.outcome)
            elif state == "too large":
                self._too_large.add(name)
            elif result.outcome is Outcome.PASSED and not (case.autotune or case.after):
                self._offered[name][case] = result.path

    def rounds(self) -> Iterator[list[FmhaArgs]]:
        each = min(max(_ALL_CASES // max(len(self._offered), 1), _LEAST_CASES), _MOST_CASES)
        chosen = [
            [case._replace(autotune=(name,)) for case in islice(_varied(cases, Random(name)), each)]
            for name, cases in self._offered.items()
        ]
        if cases := [case for turn in zip_longest(*chosen) for case in turn if case]:
            yield cases

    def lines(self) -> list[str]:
        names = self._names()
        passed = [name for name in names if Outcome.PASSED in self._outcomes.get(name, ())]
        unused = [name for name in names if name not in self._outcomes]
        lines = [f"  autotune: {len(passed)} of {counted(len(names), 'configuration')} had a passed case"]
        for words, some in (
            (
                "too large for this GPU, or refused by the compiler",
                [name for name in unused if name in self._too_large],
            ),
            ("never run", [name for name in unused if name not in self._too_large]),
        ):
            more = f"; and {len(some) - _NAMED} more" if len(some) > _NAMED else ""
            lines += [printable(f"    {words}: {'; '.join(some[:_NAMED])}{more}")] if some else []
        return lines if names else []

    def gaps(self) -> list[str]:
        names = self._names()
        missing = sum(Outcome.PASSED not in self._outcomes.get(name, ()) for name in names)
        return [f"{missing} of {counted(len(names), 'autotune configuration')}"] if missing else []

    def unverified(self) -> list[str]:
        names = [name for name, outcomes in self._outcomes.items() if outcomes == {Outcome.UNVERIFIED}]
        return [printable(f"the configuration {name}") for name in names[:_NAMED]]

    def _names(self) -> list[str]:
        return list(dict.fromkeys([*self._outcomes, *self._offered, *sorted(self._too_large)]))


def _varied(cases: dict[FmhaArgs, str | None], draw: Random) -> Iterator[FmhaArgs]:
    """In turn from each kind of case on which the size of a tile may bear."""
    kinds: defaultdict[object, list[FmhaArgs]] = defaultdict(list)
    for case in sorted(draw.sample(list(cases), len(cases)), key=lambda case: flops(case) > _MOST_FLOPS):
        queries, keys = query_length(case), case.seq_len
        kinds[queries > _TILE, keys > _TILE, bool(keys % 16), case.causal].append(case)
    longest_first = [kinds[kind] for kind in sorted(kinds, key=repr, reverse=True)]
    return (case for turn in zip_longest(*longest_first) for case in turn if case)


class KernelLines:
    """On the simulated GPU, what no case has made the kernel do."""

    def __init__(self) -> None:
        self._files: defaultdict[str, defaultdict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        self._seen: set[tuple[str, str, object]] = set()
        self._results: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        """Of each comparison, by its file and its text in the report."""

    @property
    def were_seen(self) -> bool:
        return bool(self._files)

    def note(self, case: FmhaArgs, result: Result) -> None:
        for file, kinds in result.coverage.items():
            for kind, text in kinds.items():
                if (file, kind, text) not in self._seen:
                    self._seen.add((file, kind, text))
                    if kind in ("true", "false"):
                        for comparison in filter(None, str(text).split(",")):
                            self._results[file, comparison].add(kind)
                    else:
                        self._files[file][kind] |= read_lines(str(text))

    @property
    def progress(self) -> int:
        """It grows when a case has done something new."""
        both_ways = sum(len(results) > 1 for results in self._results.values())
        return both_ways + sum(
            len(lines["ran"]) + len(lines["false_masks"]) for lines in self._files.values()
        )

    def one_way(self) -> list[tuple[str, str]]:
        return sorted(comparison for comparison, results in self._results.items() if len(results) == 1)

    def with_unrun_lines(self) -> list[str]:
        return sorted(file for file, lines in self._files.items() if lines["statements"] - lines["ran"])

    def lines(self) -> list[str]:
        if not self._files:
            return []
        unrun, always_true = self._missing("statements", "ran"), self._missing("masks", "false_masks")
        return [
            f"  lines that no case ran: {unrun}" if unrun else "  every line of its Triton kernels ran",
            f"  masks that were never false: {always_true}"
            if always_true
            else "  every mask was false in some case",
        ]

    def gaps(self) -> list[str]:
        unrun = self._missing("statements", "ran")
        return [f"lines that no case ran: {unrun}"] if unrun else []

    def _missing(self, possible: str, reached: str) -> str:
        by_file = []
        for file, lines in sorted(self._files.items()):
            runs = groupby(sorted(lines[possible]), lines[reached].__contains__)
            spans = [list(run) for is_reached, run in runs if not is_reached]
            if possible == "masks":  # what lies between two of them is no mask
                spans = [[line] for span in spans for line in span]
            words = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
            more = f" and {len(words) - _MOST_SPANS} more" if len(words) > _MOST_SPANS else ""
            by_file += [f"{os.path.basename(file)}:{', '.join(words[:_MOST_SPANS])}{more}"] if words else []
        return "; ".join(by_file)
