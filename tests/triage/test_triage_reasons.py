"""A failure keeps its reason as it shrinks, and one that comes and goes is called intermittent."""

import subprocess
import sys

import pytest

from fmha_harness import FmhaArgs

PLAIN = """
import os, random, torch

def plain(q, k, v, scale):
    return ((q.double() @ k.double().mT * scale).softmax(-1) @ v.double()).to(q.dtype)
"""
LARGE = FmhaArgs(200, 200, 32, 2, 2, "fp16_fp32").to_flags()


def shrunk(project, command, source, *options):
    project.write("mine.py", PLAIN + source)
    ran = command("shrink", "mine.py:attention", *LARGE, *options)
    assert ran.code == 1, ran.err
    return ran.out


def length(said):
    return FmhaArgs.from_id(said.rpartition("\ncase:")[2].split()[0]).seq_len


@pytest.mark.slow
@pytest.mark.parametrize(
    ("long", "short", "cause"),
    [
        ("plain(q, k, v, 1.0)", "plain(q, k, v, scale) + 1", "\ncause: "),
        ("plain(q, k, v, scale).exp()", "plain(q, k, v, 1.0)", ""),
        ("plain(q, k, v, scale).exp()", "plain(q, k, v, scale).cos()", ""),
        ("plain(q, k, v, scale).exp()", "plain(q * scale**0.5, k * scale**0.5, v, 1)", ""),
    ],
    ids=["named", "to a named one", "neither named", "to one with a hint"],
)
def test_a_second_fault_in_small_cases_does_not_take_the_place_of_the_first(
    project, command, long, short, cause
):
    source = f"""
def attention(q, k, v, scale):
    if k.shape[2] > 40:
        return {long}
    if k.shape[2] < 6:
        return {short}
    return plain(q, k, v, scale)
"""
    said = shrunk(project, command, source)
    assert (length(said), cause in said, "hint" in said.lower()) == (41, True, False), said


@pytest.mark.slow
def test_a_failure_with_a_hint_keeps_it(project, command):
    source = """
def attention(q, k, v, scale):
    out = plain(q * scale**0.5, k * scale**0.5, v, 1)
    return out + 1 if k.shape[2] < 4 else out
"""
    said = shrunk(project, command, source)
    assert ("hint: " in said, 4 <= length(said) < 200) == (True, True), said


FLAKY = """
def attention(q, k, v, scale):
    if q.shape[2] == 200 and {luck}:
        {mishap}
    return plain(q, k, v, scale)
"""
EVERY_OTHER_PROCESS = """
with open("starts", "a") as starts:
    is_unlucky = starts.write("x") and starts.tell() % 2
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("luck", "mishap", "outcome"),
    [
        ("next(calls) % 4 == 0", "return plain(q, k, v, scale * 1.01)", "mismatch"),
        ("not os.path.exists('once') and open('once', 'w')", "return q", "mismatch"),
        ("is_unlucky", "os._exit(3)", "crash"),
    ],
    ids=["now and then", "once", "crash"],
)
def test_a_failure_that_comes_and_goes_gets_no_hint_and_no_history(project, luck, mishap, outcome):
    counter = "import itertools\ncalls = itertools.count()\n"
    project.write("mine.py", PLAIN + counter + EVERY_OTHER_PROCESS + FLAKY.format(luck=luck, mishap=mishap))
    cases = "[FmhaArgs(s, s, probe='noise') for s in (2, 3, 4, 200)]"
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep({cases})")
    project.pytest("test_it.py", "--fmha-kernel=mine.py:attention")
    case = project.cases()[-1]
    assert (case["outcome"], case["hint"], case["diagnosis"]) == (outcome, None, None)
    assert (case["message"].startswith("intermittent: "), case["intermittent"]) == (True, True)
    assert "-x-after" not in case["argv"]


@pytest.mark.slow
def test_a_random_failure_is_not_shrunk_by_check(project, command):
    source = "def attention(q, k, v, scale):\n    return plain(q, k, v, scale) + bool(torch.rand(()) < 0.1)"
    project.write("mine.py", PLAIN + "from fmha_harness import kernel\n@kernel(kv_heads=1)\n" + source)
    said = command("check", "mine.py:attention", "-x").out
    assert "1. memory: intermittent wrong output" in said
    assert not any(words in said for words in ("cause:", "if meant", "-x-after"))


@pytest.mark.slow
def test_a_fault_of_the_first_call_is_steady_in_a_fresh_process_and_is_shrunk(project, command):
    source = """
seen = set()

def attention(q, k, v, scale):
    is_first = q.shape not in seen
    seen.add(q.shape)
    return plain(q, k, v, scale) + is_first
"""
    said = shrunk(project, command, source)
    assert (length(said), "intermittent" in said, "hint" in said) == (1, False, False), said


def test_a_binarys_lucky_failures_are_not_shrunk(command, stand_in):
    binary = stand_in('[ $(($(wc -l < "$0.log") % 3)) = 1 ] && wrong')
    said = command("shrink", binary, *LARGE).out
    assert ("not shrunk" in said, "mismatch: intermittent: " in said, length(said)) == (True, True, 200)


SPELT_OTHERWISE = """
def attention(q, k, v, {scale}, {lse}=False, output=None):
    out = plain(q, k, v, {scale})
    out = out if output is None else output.copy_(out)
    return (out, (q.float() @ k.float().mT * {scale}).logsumexp(-1) + {error}) if {lse} else out
"""


@pytest.mark.slow
def test_an_exported_script_passes_once_the_kernel_is_mended_however_it_spells_its_parameters(
    project, command
):
    spelt = {"scale": "softmax_scale", "lse": "return_softmax_lse"}
    options = ("-save-softmax", "--budget", "1", "--export", "bug")
    said = shrunk(project, command, SPELT_OTHERWISE.format(**spelt, error=1), *options)
    assert "it shows the fault: WRONG" in said
    assert "lse[" in said.rpartition("WRONG")[2]
    for names in (spelt, {"scale": "scale", "lse": "return_lse"}):
        project.write("mended/mine.py", PLAIN + SPELT_OTHERWISE.format(**names, error=0))
        ran = subprocess.run([sys.executable, "bug/repro.py", "mended"], capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.mark.slow
def test_a_changed_input_is_shrunk_from_a_report_and_exported(project, command):
    source = "def attention(q, k, v, scale):\n    out = plain(q, k, v, scale)\n    k.zero_()\n    return out"
    project.write("mine.py", PLAIN + source)
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep([FmhaArgs(9, 9)])")
    project.pytest("test_it.py", "--fmha-kernel=mine.py:attention")
    said = command("shrink", "report.jsonl", "--export", "bug").out
    assert (length(said), "it shows the fault: WRONG: the kernel wrote to its input k" in said) == (1, True)
