"""The oracle beside three other suites' methods, on the zoo, and its false alarms over many seeds.

Every method gets the smoke tier's shapes and the float64 reference. The other three (fmha_v2's small integers
under one epsilon, `allclose` on `randn`, and flash-attention's twice the baseline's error) make one call on
contiguous, zero-padded tensors, and compare only the output.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial

from _measure import ROOT, judge
from _other_methods import METHODS, accepts, outputs_without_guards

from fmha_harness.adapters import emulated
from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.precision.recipes import RECIPES
from fmha_harness.calling import KernelRaised
from fmha_harness.kernels.worker.paired import with_backward
from fmha_harness.oracle.examine import probes_for
from fmha_harness.oracle.expected import expect
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial
from fmha_harness.oracle.verify import rows_to_check, verify
from fmha_harness.results.shards import read_shard
from fmha_harness.results.text import markdown_table

sys.path.insert(0, str(ROOT / "tests/oracle"))
import zoo
import zoo_backward
import zoo_caches
import zoo_partials
import zoo_reported
import zoo_serving
from in_process import caught, failures, tier, tier_of


def by_case(subjects, seed):
    """Kernels that get the same case share its inputs and its reference."""
    groups = defaultdict(list)
    for name, subject in subjects.items():
        for case in tier("smoke", subject.claims, seed):
            groups[case].append(name)
    return groups.items()


def flagged_by_others(kernels):
    subjects, flagged = {name: Subject(make()) for name, make in kernels.items()}, defaultdict(set)
    for case, names in by_case(subjects, 0):
        problem = subjects[names[0]].problem(case._replace(probe=None))
        for probe in {probe for probe, _ in METHODS.values()} if case.probe in (None, "quick") else ():
            inputs = draw_inputs(problem, probe)
            parts = zip(inputs.batches, rows_to_check(problem, inputs), strict=True)
            expected = [expect(problem, batch, rows, ()) for batch, rows in parts]
            for name in names:
                unsure = [m for m, (own, _) in METHODS.items() if own is probe and name not in flagged[m]]
                try:
                    found = unsure and outputs_without_guards(
                        subjects[name], subjects[name].problem(case), inputs
                    )
                except KernelRaised:
                    found = None
                for method in unsure:
                    if found is None or not accepts(method, problem, inputs, found, expected):
                        flagged[method].add(name)
    return flagged


def score():
    flagged = flagged_by_others(zoo.FAULTS | zoo.CORRECT)
    flagged["this oracle"] = {name for name, make in zoo.FAULTS.items() if next(failures(make()), None)}
    methods = [*METHODS, "this oracle"]
    kinds = {**zoo.KINDS, "all faults": zoo.FAULTS}
    rows = [
        [kind, len(names), *(len(flagged[m] & set(names)) for m in methods)] for kind, names in kinds.items()
    ]
    print(*markdown_table(["kind", "planted", *methods], rows), sep="\n")
    print("false alarms:", {method: sorted(flagged[method] & set(zoo.CORRECT)) for method in METHODS})
    return judge("share of faults caught", len(flagged["this oracle"]) / len(zoo.FAULTS), at_least=1)


def first_failures(kernels, **declared):
    """For each kernel, how many cases of the smoke tier it took to fail. None if it passed them all."""
    found = {}
    for name, make in kernels.items():
        function = make()
        if declared:
            function.fmha_declaration = replace(
                function.fmha_declaration, claims=replace(function.fmha_declaration.claims, **declared)
            )
        cases = tier("smoke", Subject(function).claims)
        found[name] = next((cases.index(case) + 1 for case, _ in failures(function, cases)), None)
    print("missed:", [name for name, count in found.items() if not count])
    print("median cases to the first failure:", statistics.median(filter(None, found.values())))
    return found


def serving():
    found = first_failures(zoo_serving.FAULTS)
    return judge("share of serving faults caught", sum(map(bool, found.values())) / len(found), at_least=1)


def under_all_allowances():
    found = first_failures(zoo.FAULTS, allows=tuple(ALLOWANCES))
    others = [count for name, count in found.items() if name not in zoo.ALLOWED_ARITHMETIC]
    return judge("share of the other faults caught", sum(map(bool, others)) / len(others), at_least=1)


def false_alarms_of(names, smoke_of, seeds):
    """A case with nothing to verify, as under a mask that hides every key, is listed but is no alarm."""
    alarms = runs = 0
    for seed in seeds:
        for name in names:
            function, cases = smoke_of(name, seed)
            runs += len(cases)
            for case, answer in failures(function, cases, hint=False):
                alarms += bool(answer.code)
                print(name, case.id, answer.reading.outcome, answer.reading.message, flush=True)
        print(f"to seed {seed}: {runs} cases, {alarms} false alarms", flush=True)
    return not alarms


def smoke_of_serving(name, seed):
    return (function := zoo_serving.CORRECT[name]()), tier("smoke", Subject(function).claims, seed)


STEP = ("token_scales", "nvfp4", "pair", "ring")
"""Between them: scales, appends, slots, dummies, replay, blocks, a backward function, dLSE and partials."""


def smoke_of_step(name, seed=0):
    """The kernel, and its smoke tier. Those of partial results are checked with their gradients."""
    if name in zoo_caches.CORRECT | zoo_caches.FAULTS:
        return (function := getattr(zoo_caches, name)), tier("smoke", Subject(function).claims, seed)
    function = with_backward(getattr(zoo_partials, name))
    return function, tier("smoke", Subject(function).claims, seed, backward=True)


def smoke_of_reported(name, seed=0):
    function = (zoo_reported.FAULTS | zoo_reported.CORRECT)[name]
    fixed = {"backward": True} if name in zoo_reported.BACKWARD else {}
    return function, tier_of(function, seed=seed, **fixed)


def share_of_backward(name, seed):
    """The correct variants share each seed's tier between them."""
    function, names = zoo_backward.CORRECT[name](), list(zoo_backward.CORRECT)
    return function, tier_of(function, seed=seed, backward=True)[names.index(name) :: len(names)]


def all_caught(names, smoke_of):
    missed = [name for name in names if not next(caught(*smoke_of(name), hint=False), None)]
    print("missed:", missed)
    return judge(f"share of {len(names)} faults caught", 1 - len(missed) / len(names), at_least=1)


def false_alarms(seeds, shard):
    """Kernels that get the same case share its reference. Calls are not repeated."""
    subjects = {name: Subject(make()) for name, make in zoo.CORRECT.items()}
    evidence, alarms, runs = Evidence(), 0, 0
    for seed in seeds:
        for case, names in list(by_case(subjects, seed))[(seed + shard.number) % shard.of :: shard.of]:
            problems = {name: subjects[name].problem(case) for name in names}
            runs += len(names)
            for probe in probes_for(problems[names[0]]):
                inputs = draw_inputs(problems[names[0]], probe)
                trials = {name: Trial(subjects[name], problems[name], inputs) for name in names}
                try:
                    results = {name: trial.run() for name, trial in trials.items()}
                    verify(problems[names[0]], inputs, results, evidence)
                except Fault as fault:
                    alarms += 1
                    print(f"{case.id}, probe {probe.name}: {fault}", flush=True)
        print(
            f"to seed {seed}: {runs} cases, {alarms} false alarms, worst margin {evidence.margin:.3f}",
            flush=True,
        )
    return not alarms


def false_alarms_in_8_bits(seeds):
    """Each seed takes another twentieth of each recipe's smoke tier."""
    claims, alarms, runs = Subject(emulated.attention).claims, 0, 0
    for seed in seeds:
        for recipe in RECIPES:
            cases = tier("smoke", claims, seed, recipe=recipe)[seed % 20 :: 20]
            runs += len(cases)
            for case, answer in failures(emulated.attention, cases):
                alarms += 1
                print(case.id, answer.stdout, answer.stderr)
        print(f"to seed {seed}: {runs} cases under {len(RECIPES)} recipes, {alarms} false alarms", flush=True)
    return not alarms


def parts_for(seeds, shard):
    return {
        "score": score,
        "serving": serving,
        "step": partial(all_caught, [*zoo_caches.FAULTS, *zoo_partials.FAULTS], smoke_of_step),
        "reported": partial(all_caught, zoo_reported.FAULTS, smoke_of_reported),
        "allowances": under_all_allowances,
        "alarms": partial(false_alarms, seeds, shard),
        "backward-alarms": partial(false_alarms_of, zoo_backward.CORRECT, share_of_backward, seeds),
        "serving-alarms": partial(false_alarms_of, zoo_serving.BETWEEN_THEM_ALL, smoke_of_serving, seeds),
        "step-alarms": partial(false_alarms_of, STEP, smoke_of_step, seeds),
        "reported-alarms": partial(false_alarms_of, zoo_reported.CORRECT, smoke_of_reported, seeds),
        "recipes": partial(false_alarms_in_8_bits, seeds),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts_for((), None)), help="default: all")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shard", type=read_shard, default="1/1", help="of the alarms' cases, as I/N")
    args = parser.parse_args()
    parts = parts_for(range(args.first_seed, args.first_seed + args.seeds), args.shard)
    results = [run() for name, run in parts.items() if args.part in (None, name)]
    sys.exit(not all(results))
