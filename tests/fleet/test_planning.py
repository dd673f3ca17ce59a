"""`fmha-harness plan`: its counts, its explanations and its file."""

import json
import shlex
from collections import Counter

import pytest

MIXED = """
import pytest
from fmha_harness import *
from rules import *

def as_hopper(case):
    return Mock("pretend", device="H100") if case.head_dim == 32 else None

def known_bug(case):
    return XFail("known") if case.seq_len == 512 else None

def by_pytest(case, gpu_compute_cap):
    return pytest.skip("no") if (gpu_compute_cap, case.head_dim) == (70, 512) else None

def slow(case, device):
    return Mock("slow") if device.compute_cap == 80 and case.seq_len == 96 else None

CASES = grid(seq_len=[32, 96, 512], head_dim=[32, 64, 512], precision=["fp16", "bf16", "e4m3"])
test_sweep = Sweep(
    CASES,
    variants=[[], [causal_mask]],
    rules=[as_hopper, error_relaxation_rule, corner_case_rule, compute_cap_specific_rule, known_bug, slow],
)
test_branches = Sweep(
    CASES,
    rules=[
        when(lambda case, gpu_compute_cap: gpu_compute_cap > 75, lambda case: ["-runs", 2]),
        lambda case, device: case._replace(batch=device.compute_cap // 10),
        by_pytest,
    ],
)

@pytest.mark.parametrize("fmha_arg", CASES[:12], ids=idfn)
@apply_rule(compute_cap_specific_rule, native_kernels)
def test_function(fmha_arg, rules, dryrun, gpu_compute_cap):
    if gpu_compute_cap == 70 and fmha_arg.head_dim == 64:
        fmha_arg = fmha_arg._replace(batch=7)
    fmha_harness("bin/fmha.exe", fmha_arg, rules, dryrun, gpu_compute_cap=gpu_compute_cap)

def launch(size):
    fmha_harness("bin/fmha.exe", FmhaArgs(head_dim=size), [non_sm90_only])

def test_through_a_function():
    launch(16)

class TestInAClass:
    @pytest.mark.filterwarnings("ignore")
    def test_through_a_lambda(self):
        [each(32) for each in (later,)]

later = lambda size: launch(size)

def test_not_about_a_kernel():
    from fmha_harness import FmhaArgs as launch
    open("ran", "w").close()
"""
SMALL = """
from fmha_harness import *
from rules import *
test_small = Sweep(
    grid(seq_len=list(range(600, 648)), head_dim=[128, 256], precision=["fp16", "bf16"]),
    rules=[compute_cap_specific_rule, error_relaxation_rule],
)
"""
NEW_RULE = """
from fmha_harness import Skip, XFail, rule

@rule(kernels="*")
def my_new_rule(case, gpu_compute_cap):
    if (gpu_compute_cap, case.precision, case.head_dim) == (89, "bf16", 256):
        return Skip("too wide")
"""
# As the first release wrote it. Every later release must read it.
VERSION_1 = """
format = "fmha-harness plan"
version = 1
gpus = ["sm70", "sm80"]
gates = ["ENABLE_SM90"]
paths = ["test_old.py"]

[cases.sm70]
"fp16 d=32,64" = { skip.sm80_only = 1 }

[sweeps.sm70]

[cases.sm80]
"fp16 d=32,64" = { run = 1 }

[sweeps.sm80]
"test_old.py::test_old" = { run = 2, digest = "4f933dfc25" }
"""
OLD = """
from fmha_harness import *
from rules import *
test_old = Sweep(grid(head_dim=[32, 64]), rules=sm80_only)
"""


def squeezed(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.slow
def test_a_plan_reaches_the_decisions_of_pytest_for_sweeps_and_test_functions(project, monkeypatch):
    monkeypatch.setenv("ENABLE_SM90", "1")
    project.write("test_it.py", MIXED)
    selection = ["test_it.py", "tests/sweeps/test_debug.py"]
    plan = json.loads(project.cli("plan", *selection, "--format=json").stdout)["gpus"]
    listed = [line.split("\t") for line in project.cli("plan", *selection, "--cases").stdout.splitlines()]
    assert len(plan) >= 12
    assert not (project.path / "ran").exists()
    assert "test_it.py::TestInAClass::test_through_a_lambda" in plan["sm80"]["sweeps"]
    for gpu in ("sm70", "sm80", "sm90"):
        assert project.pytest(*selection, "--dry-run", "--mock-gpu", gpu).ret == 0
        cases = project.cases()
        stopped = [
            [step["rule"] for step in case["rules"] if step["effect"] in ("skip", "mock")][-1]
            for case in cases
            if case["outcome"] != "dry_run"
        ]
        assert (plan[gpu]["cases"], plan[gpu]["stopped_by"]) == (len(cases), Counter(stopped))
        assert sorted(shlex.split(command)[1:] for label, _, command in listed if label == gpu) == sorted(
            case["argv"][1:] for case in cases if case["outcome"] == "dry_run"
        )


def test_by_default_every_sweep_is_planned_and_a_report_named_in_addopts_is_left_alone(project, monkeypatch):
    (project.path / "tests/sweeps/test_recipes.py").unlink()  # its kernel would import torch
    monkeypatch.setenv("PYTEST_ADDOPTS", "-n2 -x -m debug --fmha-report=kept.jsonl --junitxml=junit.xml")
    run = project.cli("plan", "--gpu", "A100")
    assert {
        "tests/sweeps/test_fmha.py::test_bf16 4032 432",
        "tests/sweeps/test_fmhca.py::test_fmhca 18 18",
        "tests/sweeps/test_debug.py::test_rule_skips 1 0",
    } <= set(squeezed(run.stdout))
    assert not [*project.path.glob("kept.jsonl"), *project.path.glob("junit.xml")]


def test_markdown_keeps_a_rules_name_as_text_and_a_skip_mark_is_counted(project, quick_cli):
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        test_it = Sweep(grid(batch=[1, 2]), rules=when(lambda case: True, Skip("no"), name="a|b <i> _c_ d_e"))
        test_marked = Sweep(grid(batch=[1, 2, 3]), marks="skip")
        """,
    )
    lines = squeezed(quick_cli("plan", "test_it.py", "--gpu=8.0", "--format=markdown").stdout)
    assert {r"| a\|b \<i\> \_c\_ d_e | 2 |", "| pytest.skip | 3 |", "| total | 5 | 0 |"} <= set(lines)


def test_explain_takes_an_id_or_flags_and_shows_every_rule(project, quick_cli):
    project.write("test_it.py", SMALL)

    def explain(case, gpu):
        return squeezed(quick_cli("plan", "test_it.py", f"--explain={case}", "--gpu", gpu).stdout)

    assert {
        "test_it.py::test_small[bf16-s600-d128-b1-h1] on sm75",
        "compute_cap_specific_rule skip below sm80 there is only fp16",
        "error_relaxation_rule (not reached; would change) -epsilon 0.025",
        "=> skipped by compute_cap_specific_rule: below sm80 there is only fp16",
    } <= set(explain("bf16-s600-d128-b1-h1", "sm75"))
    by_id = explain("bf16-s600-d128-b1-h1", "A100")
    assert by_id[-1].startswith("=> runs: bin/fmha.exe -bf16 -s 600")
    assert explain(by_id[-1].removeprefix("=> runs: "), "A100") == by_id
    outside = explain("-fp16 -s 16 -d 64 -b 1 -h 1", "sm80")
    assert outside[0].startswith("No sweep has fp16-s16-d64")
    assert "corner_case_rule skip no kernel has s = 16 with d = 64" in outside


@pytest.mark.slow
def test_check_says_how_coverage_changed_under_the_gates_of_the_file(project, monkeypatch):
    project.write("test_it.py", SMALL)
    monkeypatch.setenv("ENABLE_SM89_QMMA", "1")
    assert project.cli("plan", "test_it.py", "--gpu=sm80,sm89", "--write=plan.toml").returncode == 0
    monkeypatch.delenv("ENABLE_SM89_QMMA")

    def check():
        run = project.cli("plan", "--check", "plan.toml")
        return run.returncode, run.stdout.splitlines()[:-1]

    assert check() == (0, [])
    rule = project.write("rules/mine.py", NEW_RULE)
    assert check() == (1, ["sm89: 48 bf16 cases with d = 256 no longer run: my_new_rule"])
    rule.write_text(NEW_RULE.replace("Skip(", "XFail("))
    assert check()[1][0] == (
        "sm89: 48 bf16 cases with d = 256 still run, but expected to fail by my_new_rule, not verified"
    )
    rule.write_text(NEW_RULE.replace('Skip("too wide")', '["-skip-softmax-stat"]'))
    assert check() == (
        1,
        ["sm89: test_it.py::test_small still runs 192 cases, but their flags or expectations differ"],
    )
    rule.write_text(NEW_RULE)
    assert project.cli("plan", "--update", "plan.toml").returncode == 0
    rule.unlink()
    project.write("test_it.py", SMALL.replace('"fp16", ', ""))
    assert check()[1] == [
        "sm80: 96 fp16 cases with d = 128, 256 no longer run: removed from the sweeps",
        "sm89: 48 bf16 cases with d = 256 now run: no longer stopped by my_new_rule",
        "sm89: 96 fp16 cases with d = 128, 256 no longer run: removed from the sweeps",
    ]


def test_a_plan_file_of_version_1_opens_however_it_was_saved(project, quick_cli):
    project.write("test_old.py", OLD)
    (project.path / "old.toml").write_bytes(b"\xef\xbb\xbf" + VERSION_1.replace("\n", "\r\n").encode())
    run = quick_cli("plan", "--check", "old.toml")
    assert (run.returncode, run.stdout) == (0, "old.toml is up to date.\n")


@pytest.mark.parametrize(
    ("content", "args", "message"),
    [
        (VERSION_1.replace("version = 1", "version = 2"), ["--check=x"], "x:3: version 2 is from a newer"),
        (
            VERSION_1.replace("run = 1", 'run = "one"'),
            ["--check=x"],
            "x:14: cases.sm80.fp16 d=32,64: Expected",
        ),
        (
            VERSION_1.replace("run = 2", "run = []"),
            ["--check=x"],
            "x:17: sweeps.sm80.test_old.py::test_old.run:",
        ),
        (VERSION_1.replace('["ENABLE_SM90"]', "[90]"), ["--check=x"], "x:5: gates: Expected `str`"),
        (VERSION_1.replace("[sweeps.sm70]", ""), ["--check=x"], "sweeps.sm70: it is missing"),
        (VERSION_1, ["--check=x", "--gpu=sm90"], "has no plan for sm90"),
        ("mine = 1", ["--check=x"], "is not a plan file"),
        ("mine = 1", ["--write=x", "-m", "debug"], "exists and is not a plan file"),
        ("", ["--gates=ENABLE_SM9"], "did you mean 'ENABLE_SM90'"),
        ("", ["-m", "debug and bench"], "no sweep or kernel test is selected"),
        ("", ["--explain=fp17-s1", "-m", "debug"], "'fp17' is not a part of an id"),
        ("", ["nowhere.py"], "not found: nowhere.py"),
        ("", ["test_broken.py"], "test_broken.py can't be collected: NameError"),
        (
            "",
            ["test_raises.py", "--write=x"],
            "ZeroDivisionError: division by zero, for test_raises.py::test_it[",
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_plan_that_cannot_be_made_is_one_clear_error_and_loses_nothing(
    project, quick_cli, content, args, message
):
    (project.path / "x").write_text(content)
    project.write("test_broken.py", "oops")
    project.write(
        "test_raises.py", OLD.replace("test_old", "test_it").replace("sm80_only", "lambda case: 1 / 0")
    )
    run = quick_cli("plan", *args)
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "", 1)
    assert message in run.stderr
    assert (project.path / "x").read_text() == content
