"""How many mutants of published Triton kernels the smoke tier kills, beside two usual methods.

It needs the field trial's environments, and takes about 90 minutes of one core. For each kernel:

differ  draws mutants from each family in turn (`_mutations.py`), until 90 have been shown to differ
        (`_witnesses.py`). The others are not counted.
smoke   runs the tier's first round on each. A case counts if the kernel passes it and the mutant fails it.
others  runs a grid like flash-attention's on each, judged by its rule and by `allclose`. These too are
        credited with the stray accesses that the simulator stops, of which a GPU would hide most.

Only the forward pass is mutated. Each stage saves its results under build/mutants/.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product, zip_longest
from random import Random
from unittest.mock import patch

from _measure import ROOT, judge
from _mutations import FAMILIES, Mutant, mutated, noting_mutants
from _other_methods import accepts, outputs_without_guards
from _witnesses import witnesses

from fmha_harness.attention.features import FEATURES
from fmha_harness.attention.parts import shape
from fmha_harness.calling import KernelRaised
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.kernels.worker.loader import load
from fmha_harness.oracle.expected import expect
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.verify import rows_to_check
from fmha_harness.results.text import markdown_table
from fmha_harness.search.build import build_tier

HELD_BACK = ("sglang_extend", "fla_parallel")
"""No result of theirs was seen until the search was finished."""
KERNELS = ("vllm_prefill", "vllm_unified", "sglang_decode", "published_flash_attention_triton", *HELD_BACK)
RESULTS = ROOT / "build" / "mutants"
EACH = 90
OTHERS = ("twice the baseline's error", "randn, allclose")
GRID_LENGTHS = ((1, 239), (1, 1024), (3, 799), (113, 203), (128, 128), (203, 113), (217, 217), (512, 512))
HANG_SECONDS = 45


class Hung(BaseException):
    pass


@contextmanager
def time_limit():
    def stop(*_):
        raise Hung

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(HANG_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def differ(subject, rows):
    pool = witnesses(subject)
    reached = sorted(set().union(*(witness.reaches for witness in pool)))
    Random(0).shuffle(reached)
    by_family = ([mutant for mutant in reached if mutant.family == family] for family in FAMILIES)
    rows.clear()
    for mutant in (mutant for turn in zip_longest(*by_family) for mutant in turn if mutant):
        rows.append(row := {"mutant": mutant, "differs": None})
        with mutated(mutant):
            for witness in (witness for witness in pool if mutant in witness.reaches):
                with time_limit():
                    how = witness.differs()
                if how:  # one that the simulator can't run is not counted
                    row["differs"] = None if how == "NotSimulated" else f"{how}: {witness.description}"
                    break
        print(row, flush=True)
        if sum(bool(row["differs"]) for row in rows) == EACH:
            break


def smoke(subject, rows):
    """To save time, a case that has killed goes first, and one that skips the operation is left out."""
    cases = build_tier("smoke", subject.claims, lambda case: not subject.refusal(case))

    @cache
    def reaches(case):
        with noting_mutants() as reached:
            return (
                reached if execute(subject, case.to_flags(), hint=False).reading.outcome == "passed" else ()
            )

    for row in (row for row in rows if row["differs"]):
        mutant, row["smoke"] = Mutant(*row["mutant"]), None
        in_force = mutated(mutant)
        for case in (case for case in cases if mutant in reaches(case)):
            with in_force, time_limit():
                reading = execute(subject, case.to_flags(), hint=False).reading
            if reading.outcome.fails:
                row["smoke"] = f"{case.id}: {reading.message[:100]}"
                cases.insert(0, cases.pop(cases.index(case)))
                break
        print(row, flush=True)


def grid(subject):
    """Each pair of lengths with two head sizes, and each feature on in half of the cases."""
    draw, claims = Random(0), subject.claims
    choices = [some for feature in FEATURES if (some := feature.choices(claims, False))]
    for (queries, keys), d in product(GRID_LENGTHS, (40, 64, 64, 128)):
        for _ in range(20):
            fields = shape(queries, keys, 2, head_dim=d, num_head=6, num_kv_heads=draw.choice((None, 1, 2)))
            for some in choices:
                fields |= draw.choice(some) if draw.random() < 0.5 else {}
            fields["precision"] = draw.choice(("fp16_fp32", "bf16"))
            if not subject.refusal(case := FmhaArgs(**fields)):
                yield case
                break


def others(subject, rows):
    def rejecting(problem, inputs, expected):
        try:
            with time_limit():
                found = outputs_without_guards(subject, problem, inputs)
        except (Fault, KernelRaised):
            return set(OTHERS)
        return {method for method in OTHERS if not accepts(method, problem, inputs, found, expected)}

    tests = []
    for problem in map(subject.problem, grid(subject)):
        inputs = draw_inputs(problem, all_probes()["noise"])
        parts = zip(inputs.batches, rows_to_check(problem, inputs), strict=True)
        test = problem, inputs, [expect(problem, batch, some, ()) for batch, some in parts]
        with noting_mutants() as reached:
            tests.append((test, set(OTHERS) - rejecting(*test), reached))
    for row in (row for row in rows if row["differs"]):
        mutant, killers = Mutant(*row["mutant"]), set()
        with mutated(mutant):
            for test, passing, reached in tests:
                if mutant in reached and passing - killers:
                    killers |= passing & rejecting(*test)
        row |= {method: method in killers for method in OTHERS}
        print(row, flush=True)


STAGES = {stage.__name__: stage for stage in (differ, smoke, others)}


def saved(name):
    with suppress(FileNotFoundError):
        return json.loads((RESULTS / f"{name}.json").read_text())
    return []


def run_stages(name, stages):
    """Whether a kernel fits the GPU's shared memory is slow to learn, and no mutant changes it."""
    subject, rows = load(f"{name}.py:attention", ROOT / "field" / "kernels"), saved(name)
    from fmha_harness.simulator.compiling import Resources, TargetCompiler

    RESULTS.mkdir(parents=True, exist_ok=True)
    with patch.object(TargetCompiler, "require_fit", lambda *_: Resources(0, 4, 0, 0, 1)):
        for stage in stages:
            STAGES[stage](subject, rows)
            (RESULTS / f"{name}.json").write_text(json.dumps(rows, indent=0))


def report():
    rows = [row | {"kernel": name} for name in KERNELS for row in saved(name)]
    counted, methods = [row for row in rows if row["differs"]], ("smoke", *OTHERS)
    parts = {family: [row for row in counted if row["mutant"][0] == family] for family in FAMILIES}
    parts |= {name: [row for row in counted if row["kernel"] == name] for name in KERNELS}
    parts |= {"held back": [row for row in counted if row["kernel"] in HELD_BACK], "all": counted}
    kills = {name: Counter(m for row in some for m in methods if row.get(m)) for name, some in parts.items()}
    table = [[name, len(some), *map(kills[name].__getitem__, methods)] for name, some in parts.items()]
    print(*markdown_table(["", "mutants", *methods], table), sep="\n")
    print(f"{len(rows) - len(counted)} more were not shown to differ. Smoke's survivors:")
    print(*(f"  {r['mutant']}, {r['differs']}" for r in counted if r.get("smoke", True) is None), sep="\n")
    shares = {name: kills[name]["smoke"] / max(len(parts[name]), 1) for name in ("all", "held back")}
    return all(
        [
            judge("mutants", len(counted), at_least=500),
            judge("share killed", shares["all"], at_least=0.97),
            judge("share killed on the kernels held back", shares["held back"], at_least=0.95),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kernels", nargs="*", choices=KERNELS, default=KERNELS)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--here", action="store_true", help="this Python has the kernel's library")
    args = parser.parse_args()
    for kernel in args.kernels:
        if args.here:
            sys.exit(run_stages(kernel, args.stages))
        environment = f"build/env/field-{kernel.partition('_')[0]}"
        subprocess.run(["make", "--quiet", f"{environment}/installed"], cwd=ROOT, check=True)
        command = [ROOT / environment / "bin/python", __file__, "--here", "--kernels", kernel]
        subprocess.run(
            [*command, "--stages", *args.stages], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True
        )
    sys.exit(not report())
