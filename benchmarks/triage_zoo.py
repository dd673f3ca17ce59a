"""Scores shrinking and diagnosis on the zoo of planted faults. Name faults to score only those."""

import sys
from collections import Counter

from _measure import ROOT, judge

sys.path.insert(0, str(ROOT / "tests/triage"))
from zoo_scoring import RIGHT_NAMES, STARTS, cut_to, failure, is_wrong, length, shrunk, subject_of, zoo

from fmha_harness.diagnosis.diagnose import diagnose

TO_NAME = [
    fault
    for kind in ("masks", "heads and channels", "scale, softcap, ALiBi, sinks")
    for fault in zoo.KINDS[kind]
]


def fails_below_half(subject, start, end):
    """Whether a length under half of the shrunk one fails in any way, with the first or last features."""
    half = max(length(end) - 1, 0) // 2
    lengths = sorted({*range(1, min(half, 4) + 1), half * 2 // 3, half - 1, half} - {-1, 0})
    cases = (case for most in lengths for base in (end, start) for case in cut_to(base, most))
    return any(failure(subject, case) for case in dict.fromkeys(cases))


def main():
    faults, counts, launches = sys.argv[1:] or list(zoo.FAULTS), Counter(), []
    for fault in faults:
        subject = subject_of(fault)
        start, way = next(((case, way) for case in STARTS if (way := failure(subject, case))), (None, None))
        if start is None:
            print(f"{fault}: none of the starting cases fails")
            continue
        end = shrunk(subject, start, way)
        small = not fails_below_half(subject, start, end.case)
        causes = [(diagnose(subject, case) or {}).get("cause") for case in (start, end.case)]
        named = set(causes) <= RIGHT_NAMES.get(fault, set())
        wrong = any(is_wrong(fault, cause) for cause in causes)
        counts.update(small=small, named=named and fault in TO_NAME, wrong=wrong)
        launches.append(end.launches + 1)
        flaws = (
            ["NOT SMALLEST"] * (not small)
            + ["WRONG"] * wrong
            + ["UNNAMED"] * (fault in TO_NAME and not named)
        )
        print(
            f"{fault}: {length(start)} -> {length(end.case)} in {launches[-1]};", *causes, *flaws, flush=True
        )
    print(f"launches: median {sorted(launches)[len(launches) // 2]}, most {max(launches)}")
    wanted = len(set(faults) & set(TO_NAME))
    return [
        judge(
            f"share of {len(faults)} faults shrunk to within 2x", counts["small"] / len(faults), at_least=0.9
        ),
        judge(
            "mask, head and score faults named, before and after shrinking", counts["named"], at_least=wanted
        ),
        judge("faults not named wrongly", len(faults) - counts["wrong"], at_least=len(faults)),
    ]


if __name__ == "__main__":
    sys.exit(not all(main()))
