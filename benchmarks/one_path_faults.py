"""Scores the tiers on generated faults that each live on one path of a dispatcher."""

import argparse
import sys
from collections import Counter
from functools import cache

from _measure import ROOT, judge

sys.path.insert(0, str(ROOT / "tests/oracle"))
from in_process import failures, tier_of
from zoo_bases import BASES, Shape
from zoo_generated import generate

from fmha_harness.cases.geometry import flops
from fmha_harness.contract.limits import needed_parameters
from fmha_harness.oracle.subject import Subject

TARGETS = {"smoke": 0.80, "standard": 0.95}


def shapes_of(subject, case):
    """The shape of each call that the oracle makes for this case."""
    problem = subject.problem(case)
    same_queries = len({group.queries for group in problem.groups}) == 1
    paged = problem.layout == "paged"
    together = "cu_seqlens_q" in subject.claims.features or (paged and same_queries)
    return {
        Shape(
            batch=sum(group.sequences for group in call),
            kv_heads=problem.kv_heads,
            group=problem.heads // problem.kv_heads,
            queries=max(group.queries for group in call),
            keys=max(group.keys for group in call),
            head_size=problem.d,
            page_size=problem.page_size if paged else 0,
        )
        for call in ([problem.groups] if together else [[group] for group in problem.groups])
    }


@cache
def survey(base, name, seed):
    """Each case of a tier, cheapest first, with its features and the shapes of its calls."""
    subject = Subject(BASES[base].kernel())
    cases = sorted(tier_of(BASES[base].kernel(), name, seed, **BASES[base].fixed), key=flops)
    print(f"{name}, {base}: {len(cases)} cases, {sum(map(flops, cases)) / 1e9:.0f} GFLOP", flush=True)
    return [(case, needed_parameters(case), shapes_of(subject, case)) for case in cases]


def on_path(fault, surveyed):
    """Elsewhere the kernel is its correct twin, so no other case needs a launch."""
    return [
        case
        for case, features, shapes in surveyed
        if fault.feature in features and any(map(fault.is_on_path, shapes))
    ]


@cache
def require_twin_to_pass(base, case):
    for _, answer in failures(BASES[base].kernel(), [case]):
        sys.exit(f"false alarm: the correct {base} kernel fails {case.id}\n{answer}")


def is_caught(fault, cases):
    for case, _ in failures(fault.kernel(), cases):
        require_twin_to_pass(fault.base, case)
        return True
    return False


def score(faults, name, seed):
    missed = Counter()
    for number, fault in enumerate(faults):
        cases = [fault.witness()] if name == "witnesses" else on_path(fault, survey(fault.base, name, seed))
        if not is_caught(fault, cases):
            missed[fault.base] += 1
            print(f"{name} misses fault_{number} ({len(cases)} cases on its path): {fault}", flush=True)
    planted = Counter(fault.base for fault in faults)
    print(f"{name}:", ", ".join(f"{base} {n - missed[base]} of {n}" for base, n in sorted(planted.items())))
    caught = len(faults) - missed.total()
    return judge(
        f"{name} catches {caught} of {len(faults)}", caught / len(faults), at_least=TARGETS.get(name, 1)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the set of faults")
    parser.add_argument("--tier-seed", type=int, default=0, help="of the tiers, as check's --seed")
    parser.add_argument("--count", type=int, default=200, help="how many faults")
    parser.add_argument(
        "--tier",
        action="append",
        choices=[*TARGETS, "witnesses"],
        help="smoke and standard unless given; witnesses tries each fault on the case made to show it",
    )
    options = parser.parse_args()
    faults = generate(options.count, options.seed)
    met = [score(faults, name, options.tier_seed) for name in options.tier or TARGETS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
