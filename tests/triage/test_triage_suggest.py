"""Groups of failures, and the rules that they suggest."""

import random
import re
import runpy
from types import SimpleNamespace

import pytest
from made_reports import result, write_report

from fmha_harness import Device, FmhaArgs, grid
from fmha_harness.filters.rule import Rule
from fmha_harness.reporting.triage.run import case_of, compute_cap

CASES = grid(
    seq_len=[17, 64, 200, 512, 2048],
    head_dim=[16, 24, 40, 64, 72, 128, 256],
    precision=["fp16", "bf16"],
    causal=[False, True],
    num_head=[2, 4],
    num_kv_heads=[None, 2],
)


@pytest.fixture
def headlines(project, command):
    """Of the groups that `report` prints."""

    def of(results):
        lines = command("report", write_report(project.path / "made.jsonl", results)).out.splitlines()
        return [line.partition("k.exe: ")[2] for line in lines[:-1]]

    return of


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
def test_the_planted_conditions_are_found(headlines, fails, conditions):
    found = headlines([result(case, "mismatch" if fails(case) else "passed") for case in CASES])
    assert [set(re.split(", (?:and )?", line.partition(":")[0])) for line in found] == conditions


def test_a_group_reads_as_a_sentence(headlines):
    assert headlines([result(c, "crash" if c.head_dim % 16 and c.causal else "passed") for c in CASES]) == [
        "head_dim not a multiple of 16, and causal: 120 of 120 failures, no passes "
        "(unconfirmed: no new case was launched to test it)"
    ]


def test_a_feature_that_fails_only_where_it_has_an_effect_is_one_condition(project, command):
    cases = grid(seq_len=[8, 40, 300], window=[None, (2, None), (20, None), (100, None)])
    results = [result(c, "crash" if c.window and c.window[0] < c.seq_len else "passed") for c in cases]
    verdicts = suggested(project, command, results)
    assert list(map(bool, verdicts)) == [each.outcome.fails for each in results]
    assert verdicts[[*map(bool, verdicts)].index(True)][0].reason == "window in effect"


def coincidence(project):
    """Every case with a window fails, and they alone happen to be in bf16."""
    results = [
        result(FmhaArgs(s, precision="bf16", sliding_window_size=8), "mismatch", kernel="k.exe")
        for s in (64, 128, 256)
    ]
    results += [result(FmhaArgs(s, head_dim=d), kernel="k.exe") for s in (64, 128, 256) for d in (32, 64)]
    return write_report(project.path / "made.jsonl", results)


def test_new_cases_replace_a_coincidence_and_confirm_the_cause(project, command, stand_in):
    binary = stand_in("has -sliding-window-size && wrong")
    guessed = command("rules", "suggest", coincidence(project), "--budget", "0")
    assert ("precision == " in guessed.out, "# unconfirmed: no new case" in guessed.out) == (
        True,
        True,
    )
    assert not binary.with_name("k.exe.log").exists()
    ran = command("rules", "suggest", "made.jsonl")
    assert ("window" in ran.out, "# confirmed: " in ran.out) == (True, True)
    assert ("3 of 3 failures" in ran.out, "precision" in ran.out) == (True, False)


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        (None, [], "the kernel can't be launched"),
        ("", [], "does not fail so now"),
        ("has -bf16 && wrong", ["--budget", "2"], "the limit on launches or time was reached"),
    ],
)
def test_a_condition_that_could_not_be_tested_says_so(project, command, stand_in, body, options, words):
    if body is not None:
        stand_in(body)
    ran = command("rules", "suggest", coincidence(project), *options)
    assert (ran.code, words in ran.err, "# unconfirmed: " in ran.out) == (0, True, True)


def test_two_planted_limits_become_rules_that_make_the_sweep_green(project, command, stand_in):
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
    ran = command("rules", "suggest", "report.jsonl", "--budget", "0")
    assert (ran.code, ran.out.count("@rule")) == (0, 2)
    project.write("rules/suggested.py", ran.out)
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
