"""Groups of failures, and the rules that they suggest."""

import random
import runpy
from types import SimpleNamespace

import pytest
from made_reports import result, write_report

from fmha_harness import Device, FmhaArgs, grid
from fmha_harness.filters.rule import Rule
from fmha_harness.tools.triage.groups import group_failures
from fmha_harness.tools.triage.run import case_of, compute_cap

CASES = grid(
    seq_len=[17, 64, 200, 512, 2048],
    head_dim=[16, 24, 40, 64, 72, 128, 256],
    precision=["fp16", "bf16"],
    causal=[False, True],
    num_head=[2, 4],
    num_kv_heads=[None, 2],
)


def groups_of(results):
    return group_failures(results, [case_of(each) for each in results])


def suggested(project, command, results, later=None):
    """What the suggested rules say of each result's case, or of those of a `later` run."""
    ran = command("rules", "suggest", write_report(project.path / "made.jsonl", results))
    names = runpy.run_path(str(project.write("suggested.py", ran.out)))
    rules = [value for value in names.values() if isinstance(value, Rule)]

    def verdicts(each):
        context = {
            "hardware": Device("some", compute_cap(each.device)),
            "kernel": SimpleNamespace(name=each.kernel),
        }
        applying = (rule for rule in rules if rule.applies_to(each.kernel.split("/")))
        return [verdict for rule in applying if (verdict := rule.ask(case_of(each), context))]

    return [verdicts(each) for each in later or results]


@pytest.mark.parametrize(
    ("fails", "conditions"),
    [
        (lambda c: c.head_dim % 16 and c.causal, [{"head_dim not a multiple of 16", "causal"}]),
        (lambda c: c.head_dim > 128, [{"head_dim > 128"}]),
        (lambda c: 64 < c.seq_len < 2048, [{"seq_len > 64", "seq_len < 2048"}]),
        (lambda c: c.num_kv_heads == 2 < c.num_head and not c.causal, [{"grouped_heads", "not causal"}]),
        (
            lambda c: c.head_dim > 72 or (c.precision == "bf16" and c.seq_len > 512),
            [{"head_dim > 72"}, {"precision = bf16", "seq_len > 512"}],
        ),
    ],
)
def test_the_planted_conditions_are_found(fails, conditions):
    groups = groups_of([result(case, "mismatch" if fails(case) else "passed") for case in CASES])
    assert [{atom.words for atom in group.atoms} for group in groups] == conditions


def test_a_group_reads_as_a_sentence():
    [group] = groups_of([result(c, "crash" if c.head_dim % 16 and c.causal else "passed") for c in CASES])
    assert group.headline == "head_dim not a multiple of 16, and causal: 120 of 120 failures, no passes"


def test_two_planted_limits_become_rules_that_make_the_sweep_green(project, stand_in):
    stand_in('[ $d -gt 128 ] && refuse "head size $d"\n[ $((s % 16)) -ne 0 ] && has -causal-mask && wrong')
    project.write(
        "test_new.py",
        """
        from fmha_harness import Sweep, grid
        cases = grid(seq_len=[16, 40, 64, 72, 128], head_dim=[64, 128, 160, 256], causal=[False, True])
        test_new = Sweep(cases, exe_path="k.exe")
        """,
    )
    assert project.pytest("test_new.py", "--disable-rules").ret == 1
    before = {case["id"]: case["outcome"] for case in project.cases()}
    ran = project.cli("rules", "suggest", "report.jsonl")
    assert (ran.returncode, ran.stdout.count("@rule")) == (0, 2)
    project.write("rules/suggested.py", ran.stdout)
    assert project.pytest("test_new.py").ret == 0
    now = {"passed": "passed", "unsupported": "skipped", "mismatch": "xfailed"}
    assert {case["id"]: case["outcome"] for case in project.cases()} == {i: now[o] for i, o in before.items()}


def test_rules_cover_every_failure_and_no_pass_even_without_a_pattern(project, command):
    draw = random.Random(1)
    outcomes = draw.choices(["passed", "mismatch", "unsupported"], [20, 1, 1], k=len(CASES))
    results = [result(case, outcome) for case, outcome in zip(CASES, outcomes, strict=True)]
    kinds = [{type(verdict).__name__ for verdict in some} for some in suggested(project, command, results)]
    effects = ["Skip" if "Skip" in kind else next(iter(kind), None) for kind in kinds]
    assert effects == [{"mismatch": "XFail", "unsupported": "Skip"}.get(outcome) for outcome in outcomes]


def test_a_rule_keeps_to_the_gpu_on_which_the_failure_was_seen(project, command):
    results = [
        result(case, "crash" if case.head_dim > 128 and "89" in gpu else "passed", device=gpu)
        for case in CASES[::3]
        for gpu in ("A100 (sm80)", "L40 (sm89)")
    ]
    assert list(map(bool, suggested(project, command, results))) == [each.outcome.fails for each in results]


def test_a_rule_spares_another_build_of_the_same_name(project, command):
    results = [
        result(FmhaArgs(s), "crash" if s > 1 and folder == "new" else "passed", kernel=f"{folder}/k.exe")
        for folder in ("old", "new")
        for s in (1, 2)
    ]
    assert list(map(bool, suggested(project, command, results))) == [False, False, False, True]


def test_a_listed_case_is_known_again_once_a_rule_adds_its_epsilon(project, command):
    results = [result(FmhaArgs(seed=1), "crash"), result(FmhaArgs(seed=2))]
    relaxed = [result(FmhaArgs(seed=seed, epsilon=0.02)) for seed in (1, 2)]
    assert list(map(bool, suggested(project, command, results, relaxed))) == [True, False]
    assert list(map(bool, suggested(project, command, results + relaxed))) == [True, False, False, False]


def test_text_from_a_report_stays_text(project, command):
    text = "\"\"\"'''\\\nraise SystemExit(1) # {0} \\N{x} \x1b[31m é"
    cases = [FmhaArgs(extra_flags=flags) for flags in ((), ("-odd", text))]
    kernel = "a\"b[1]*'.exe"
    results = [result(cases[0], kernel=kernel), result(cases[1], "unsupported", kernel=kernel, message=text)]
    passed, [skip] = suggested(project, command, results)
    assert passed == []
    assert "raise SystemExit(1)" in skip.reason


@pytest.mark.parametrize(
    ("outcomes", "words"),
    [
        ([(64, "passed")], "no failure"),
        ([(64, "mismatch"), (65, "mismatch")], "no case passed"),
        ([(64, "passed"), (64, "mismatch")], "the same case also passed"),
        ([(64, "passed"), (65, "xpassed")], "stale"),
    ],
)
def test_no_rule_is_made_up(project, command, outcomes, words):
    write_report(project.path / "made.jsonl", [result(FmhaArgs(s), outcome) for s, outcome in outcomes])
    ran = command("rules", "suggest", "made.jsonl")
    assert (ran.code, ran.out) == (0, "")
    assert words in ran.err


def test_a_second_suggestion_loads_beside_the_first(project, command):
    write_report(project.path / "made.jsonl", [result(FmhaArgs(64)), result(FmhaArgs(65), "crash")])
    for name in ("first", "second"):
        project.write(f"rules/{name}.py", command("rules", "suggest", "made.jsonl").out)
    assert command("rules").out.count("crash_seq_len_above_64") == 2
