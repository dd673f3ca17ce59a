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

import torch
from _measure import ROOT, judge

from fmha_harness.adapters import emulated
from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.precision.recipes import RECIPES
from fmha_harness.calling import KernelRaised
from fmha_harness.kernels.worker.paired import with_backward
from fmha_harness.oracle.examine import probes_for
from fmha_harness.oracle.expected import expect
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.layouts import unpack
from fmha_harness.oracle.probes import Probe, Values, all_probes
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial
from fmha_harness.oracle.verify import rows_to_check, verify
from fmha_harness.results.shards import read_shard
from fmha_harness.results.text import markdown_table

sys.path.insert(0, str(ROOT / "tests/oracle"))
import zoo
import zoo_caches
import zoo_partials
import zoo_serving
from in_process import caught, failures, tier


def small_integers(draw):
    q, k, v = (
        draw.integers(s, n) - n // 2 for s, n in ((draw.q_shape, 5), (draw.k_shape, 3), (draw.v_shape, 5))
    )
    return Values(q, k, v / 8)


def one_epsilon(problem, found, wanted, baseline):
    epsilon = 0.025 if problem.precision == "bf16" else 0.015
    error, size = (found - wanted).abs(), found.abs() + wanted.abs()
    return not (error.where(size <= epsilon, error / size) > epsilon).any() and not found.isnan().any()


def allclose(problem, found, wanted, baseline):
    tolerance = {"bf16": 2e-2, "fp32": 1e-4}.get(problem.precision, 4e-3)
    return torch.allclose(found, wanted, tolerance, tolerance)


def twice_the_baseline(problem, found, wanted, baseline):
    floor = 2 * problem.format.roundoff * wanted.abs().max()
    return bool((found - wanted).abs().max() <= 2 * (baseline() - wanted).abs().max() + floor)


def plain_low_precision(problem, batch, rows):
    """Attention with every step in the input type."""
    tile, dtype = batch.tile(problem, rows), batch.q.dtype
    k, v = (tensor[:, :, None].float() for tensor in (batch.k, batch.v))
    scores = ((batch.q[:, :, rows] * problem.scale).float().unflatten(1, (problem.kv_heads, -1)) @ k.mT).to(
        dtype
    )
    scores = tile.scored(scores).to(dtype).where(tile.visible(), -torch.inf)
    scores = torch.cat([scores, tile.extra_logit().to(dtype).expand(*scores.shape[:4], 1)], -1)
    return (scores.softmax(-1).nan_to_num(0)[..., :-1].float() @ v).to(dtype).flatten(1, 2).double()


METHODS = {
    "small integers, one epsilon": (Probe(name="integers", build=small_integers, order=0), one_epsilon),
    "randn, allclose": (all_probes()["noise"], allclose),
    "twice the baseline's error": (all_probes()["noise"], twice_the_baseline),
}


def outputs_without_guards(subject, problem, inputs):
    """One call on contiguous tensors, with zeros where the oracle has poison."""
    outputs, trial = [], Trial(subject, problem, inputs)
    for call in trial.calls:
        for guarded in call._guarded.values():
            if guarded.view.is_floating_point():
                guarded._buffer.view(guarded.view.dtype).nan_to_num_(0)
        own = [batch.q for batch in call.batches]
        outputs += unpack(call.split(trial.launch(call))[0].double(), own, call.q_layout)
    return outputs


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
                    if found is None or not all(
                        METHODS[method][1](
                            problem,
                            out[:, :, want.rows],
                            want.out,
                            partial(plain_low_precision, problem, batch, want.rows),
                        )
                        for out, want, batch in zip(found, expected, inputs.batches, strict=True)
                        if out.numel()
                    ):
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


def serving_false_alarms(seeds):
    alarms = runs = 0
    for seed in seeds:
        for name in zoo_serving.BETWEEN_THEM_ALL:
            function = zoo_serving.CORRECT[name]()
            runs += len(cases := tier("smoke", Subject(function).claims, seed))
            for case, answer in failures(function, cases):
                alarms += bool(answer.code)  # a mask may hide every key, which leaves nothing to verify
                print(name, case.id, answer.outcome, answer.reading.message)
        print(f"to seed {seed}: {runs} cases, {alarms} false alarms", flush=True)
    return not alarms


STEP = ("token_scales", "nvfp4", "pair", "ring")
"""Between them: scales, appends, slots, dummies, replay, blocks, a backward function, dLSE and partials."""


def smoke_of_step(name, seed=0):
    """The kernel, and its smoke tier. Those of partial results are checked with their gradients."""
    if name in zoo_caches.CORRECT | zoo_caches.FAULTS:
        return (function := getattr(zoo_caches, name)), tier("smoke", Subject(function).claims, seed)
    function = with_backward(getattr(zoo_partials, name))
    return function, tier("smoke", Subject(function).claims, seed, backward=True)


def step():
    names = [*zoo_caches.FAULTS, *zoo_partials.FAULTS]
    missed = [name for name in names if not next(caught(*smoke_of_step(name), hint=False), None)]
    print("missed:", missed)
    return judge(f"share of {len(names)} faults caught", 1 - len(missed) / len(names), at_least=1)


def step_false_alarms(seeds):
    alarms = runs = 0
    for seed in seeds:
        for name in STEP:
            function, cases = smoke_of_step(name, seed)
            runs += len(cases)
            for case, answer in failures(function, cases, hint=False):
                alarms += 1
                print(name, case.id, answer.reading.outcome, answer.reading.message, flush=True)
        print(f"to seed {seed}: {runs} cases, {alarms} false alarms", flush=True)
    return not alarms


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part",
        nargs="?",
        choices=[
            "score",
            "serving",
            "step",
            "allowances",
            "alarms",
            "serving-alarms",
            "step-alarms",
            "recipes",
        ],
        help="default: all",
    )
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shard", type=read_shard, default="1/1", help="of the alarms' cases, as I/N")
    args = parser.parse_args()
    chosen = range(args.first_seed, args.first_seed + args.seeds)
    parts = {
        "score": score,
        "serving": serving,
        "step": step,
        "step-alarms": partial(step_false_alarms, chosen),
        "allowances": under_all_allowances,
        "serving-alarms": partial(serving_false_alarms, chosen),
        "alarms": partial(false_alarms, chosen, args.shard),
        "recipes": partial(false_alarms_in_8_bits, chosen),
    }
    results = [run() for name, run in parts.items() if args.part in (None, name)]
    sys.exit(not all(results))
