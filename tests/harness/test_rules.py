"""The rules engine, through pytest and the command line."""

import pytest

import rules
from fmha_harness import FmhaArgs

PASSES = "echo 'Checks........: SUCCESS'"
BY_HEAD_DIM = f"""
case "$*" in
  *"-d 1 "*) echo 'row 7 is off'; echo 'Checks........: FAILED'; exit 1;;
  *"-d 2 "*) kill -SEGV $$;;
  *"-d 3 "*) echo 'Unsupported config' >&2; exit 134;;
esac
{PASSES}
"""
ENGINE = """
import sys
import pytest
from fmha_harness import *

GOOD, WRONG, CRASHES = [FmhaArgs()], [FmhaArgs(head_dim=1)], [FmhaArgs(head_dim=2)]

def broken(case):
    return 1 / 0

def only_causal(case):
    return None if case.causal and case.extra_flags == ("-new", "3") else Skip("not folded")

def needs_hopper(case, device, gpu_compute_cap):
    return None if (device.name, gpu_compute_cap) == ("H100", 90) else Skip("no Hopper")

def sees_all(case, **kwargs):
    return None if {"device", "kernel", "gpu_compute_cap"} <= set(kwargs) else Skip("missing")

test_skip = Sweep(GOOD, rules=[Skip("no"), broken])
test_pytest_skip = Sweep(GOOD, rules=[lambda case: pytest.skip("no")])
test_skip_beats_xfail = Sweep(WRONG, rules=[XFail("known"), Skip("no")])
test_folding = Sweep(GOOD, rules=[lambda case: ["-causal-mask", "-new", 3], only_causal])
test_changed_case = Sweep(WRONG, rules=[lambda case: case._replace(head_dim=8)])
test_kwargs = Sweep(GOOD, rules=[sees_all])
test_xfail = Sweep(WRONG, rules=[XFail("known")])
test_xfail_match = Sweep(WRONG, rules=[XFail("known", outcome="mismatch", match=r"row \\d")])
test_xfail_other_text = Sweep(WRONG, rules=[XFail("known", match="column")])
test_xfail_other_outcome = Sweep(CRASHES, rules=[XFail("known")])
test_xfail_crash = Sweep(CRASHES, rules=[XFail("one"), XFail("two", outcome="crash")])
test_xfail_stale = Sweep(GOOD, rules=[XFail("known")])
test_lenient_passes = Sweep(GOOD, rules=[XFail("some values", strict=False)])
test_lenient_fails = Sweep(WRONG, rules=[XFail("some values", strict=False)])
test_lenient_crash = Sweep(CRASHES, rules=[XFail("some values", strict=False)])
test_lenient_and_strict = Sweep(GOOD, rules=[XFail("some values", strict=False), XFail("known")])
test_mock_device = Sweep(GOOD, rules=[Mock("pretend", device="H100"), needs_hopper])
test_mock_device_later = Sweep(GOOD, rules=[needs_hopper, Mock("pretend", device="H100")])
test_mock_nothing = Sweep(CRASHES, rules=[Mock("too slow")])
test_mock_kernel = Sweep(CRASHES, rules=[Mock("stand-in", kernel="other.sh")])
test_when = Sweep(GOOD, rules=[when(lambda case, device: not device.is_gpu, [[Skip("no")]], name="cpus")])
test_unless = Sweep(GOOD, rules=[unless(lambda case: case.head_dim == 64, Skip("no"))])
test_other_kind = Sweep(GOOD, rules=[rule(kinds="python")(broken)])
LACKED = [FmhaArgs(head_dim=3)]
test_lacking = Sweep(LACKED, rules=[IfSupported("optional")])
test_lacking_expected = Sweep(LACKED, rules=[IfSupported("optional"), XFail("x", "unsupported")])
test_optional_crash = Sweep(CRASHES, rules=[IfSupported("optional")])
test_raises = Sweep(GOOD, rules=[XFail("known", outcome="error"), broken])
test_exits = Sweep(GOOD, rules=[lambda case: sys.exit(0)])
test_bad_return = Sweep(GOOD, rules=[lambda case: True])
test_bad_parameter = Sweep(GOOD, rules=[lambda case, devise: None])
test_bad_flags = Sweep(GOOD, rules=[lambda case: ["-gqa", "2"]])
"""


def test_each_verdict_has_its_effect(project):
    project.executable("bin/fmha.exe", BY_HEAD_DIM)
    project.executable("other.sh", f"touch stand-in-ran; {PASSES}")
    project.write("test_it.py", ENGINE)
    result = project.pytest("test_it.py")
    expected = {
        "skipped": "skip pytest_skip skip_beats_xfail mock_device_later when lacking",
        "passed": "folding changed_case kwargs mock_device unless other_kind lenient_passes",
        "xfailed": "xfail xfail_match xfail_crash lacking_expected lenient_fails",
        "mismatch": "xfail_other_text",
        "crash": "xfail_other_outcome optional_crash lenient_crash",
        "xpassed": "xfail_stale lenient_and_strict",
        "mocked": "mock_nothing mock_kernel",
        "error": "raises exits bad_return bad_parameter bad_flags",
    }
    assert project.outcomes() == {
        f"test_{n}": outcome for outcome, names in expected.items() for n in names.split()
    }
    assert result.parseoutcomes() == {"skipped": 6, "passed": 7, "xfailed": 5, "failed": 11, "mocked": 2}
    assert (project.path / "stand-in-ran").exists()
    cases = {case["test"].split("::test_")[1].split("[")[0]: case for case in project.cases()}
    assert "rule broken (" in cases["raises"]["message"]
    assert "test_it.py:8) failed: ZeroDivisionError" in cases["raises"]["message"]
    assert "did you mean 'device'" in cases["bad_parameter"]["message"]
    assert cases["when"]["rules"] == [{"rule": "cpus", "effect": "skip", "reason": "no"}]
    assert (cases["mock_device"]["device"], cases["mock_device"]["rules_device"]) == ("cpu", "H100 (sm90)")
    assert cases["folding"]["argv"][-5:] == ["-causal-mask", "-new", "3", "-v", "1"]


NVIDIAS_ANSWERS = """
from fmha_harness import *

def sweep(*answers):
    return Sweep([FmhaArgs(num_head=4)], rules=[lambda case, answer=answer: answer for answer in answers])

test_float = sweep(["-grouped-query-attention", str(4 / 2)])
test_float_in_one_string = sweep([f"-grouped-query-attention {4 / 2}"])
test_empty = sweep("", [""], ["", "-pad-s", " "])
test_string = sweep("-epsilon 0.02")
test_masks = sweep(["-causal-mask"], ["-custom-mask"])
test_masks_at_once = sweep(["-custom-mask", "-causal-mask"])
"""


def test_rules_may_answer_as_nvidias_do(project):
    project.write("test_it.py", NVIDIAS_ANSWERS)
    assert project.pytest("test_it.py", "--dry-run").ret == 0
    added = ["kv2", "kv2", "pad", "eps0.02", "custom", "causal"]
    assert [case["id"] for case in project.cases()] == [f"fp16-s256-d64-b1-h4-{token}" for token in added]
    assert all(word.strip() and word != "2.0" for case in project.cases() for word in case["argv"])


@pytest.mark.slow
def test_nvidias_limits_and_gates_do_not_bind_a_python_kernel(project):
    project.write("mine.py", "def attention(q, k, v, *, causal=False): ...")
    names = ["classic_extended_bf16", "flash_extended_bf16", "int8_interleaved"]
    selection = [f"tests/sweeps/test_fmha.py::test_{name}" for name in names]
    assert (
        project.pytest(*selection, "--dry-run", "--mock-gpu=sm90", "--fmha-kernel=mine.py:attention").ret == 0
    )
    skips = {step["rule"] for case in project.cases() for step in case["rules"] if step["effect"] == "skip"}
    assert skips <= {"kernel_claims"}
    assert sum(case["outcome"] == "dry_run" for case in project.cases()) > 500


def test_a_new_file_in_rules_is_found_and_applies_to_matching_kernels(project):
    project.executable("mine.exe", PASSES)
    project.executable("yours.exe", PASSES)
    project.write(
        "rules/mine.py",
        '''
        from fmha_harness import Skip, rule, when

        @rule(kernels="mine*")
        def no_causal(case):
            """Mine has no mask."""
            return Skip("no mask") if case.causal else None

        no_wide_heads = when(lambda case: case.head_dim > 128, Skip("too wide"))
        ''',
    )
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        from rules import *
        test_mine = Sweep([FmhaArgs()], variants=[[causal_mask]], exe_path="mine.exe")
        test_yours = Sweep([FmhaArgs()], variants=[[causal_mask]], exe_path="yours.exe")
        test_listed = Sweep([FmhaArgs(head_dim=256)], rules=[no_wide_heads], exe_path="yours.exe")
        """,
    )
    project.pytest("test_it.py").stdout.fnmatch_lines(
        ["no_causal * 1 * no mask", "no_wide_heads * 1 * too wide"]
    )
    assert project.outcomes() == {"test_mine": "skipped", "test_yours": "passed", "test_listed": "skipped"}
    project.pytest("test_it.py", "--disable-rules").assert_outcomes(passed=3)
    assert all("-causal-mask" in case["argv"] for case in project.cases()[:2])
    listing = project.cli("rules").stdout
    assert "no_causal mine.py:3 kernels mine* Mine has no mask." in " ".join(listing.split())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def oops(:", "bad.py:1: SyntaxError"),
        ("\nimport no_such_module", "bad.py:2: ModuleNotFoundError"),
        ("def sm80_only(case): pass", "both architectures.py and bad.py"),
        ("from fmha_harness import *\nr = when(bool, XFail('x', outcome='crashed'))", "did you mean 'crash'"),
    ],
)
def test_a_broken_rule_file_is_one_clear_error(project, source, message):
    (project.path / "rules/bad.py").write_text(source)
    result, listing = project.pytest("-m", "debug"), project.cli("rules")
    assert (result.ret, listing.returncode) == (pytest.ExitCode.USAGE_ERROR, 2)
    for output in (result.stderr.str(), listing.stderr):
        assert message in output
        assert "Traceback" not in output


@pytest.mark.parametrize(
    ("fields", "skipped"),
    [
        ({}, False),
        ({"sliding_window_size": 255}, False),
        ({"sliding_window_size": 256}, True),
        ({"sliding_window_size": 8, "precision": "int8"}, True),
        ({"sliding_window_size": 8, "force_non_flash_attention": True}, True),
    ],
)
def test_sliding_window_rule(fields, skipped):
    assert (rules.sliding_window_rule(FmhaArgs(**fields)) is not None) == skipped


def test_the_cpu_budget_follows_the_hardware_and_an_option_lifts_it(project):
    project.executable("bin/fmha.exe", PASSES)
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(seq_len=[64, 32768]))")
    result = project.pytest("test_it.py", "--mock-gpu=sm80")
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["cpu_budget_rule * 20 GFLOP*--fmha-cpu-budget none*"])
    project.pytest("test_it.py", "--fmha-cpu-budget=none").assert_outcomes(passed=2)


@pytest.mark.slow
def test_an_unknown_capability_is_launched_with_one_warning(project):
    project.executable("bin/fmha.exe", PASSES)
    result = project.pytest("-m", "fmha", "tests/sweeps/test_fmha.py::test_e4m3", "--mock-gpu=13.0", "-n2")
    result.assert_outcomes(passed=8)
    assert result.stdout.str().count("unknown compute capability sm130") == 1
