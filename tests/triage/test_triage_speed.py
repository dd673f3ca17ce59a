"""Timing of `bench` cases, and `compare`. Times here are made up; a benchmark takes real ones."""

from types import SimpleNamespace

import pytest
import torch
from made_reports import result, timing, write_report

from fmha_harness import FmhaArgs, kernel
from fmha_harness.oracle import timing as oracle_timing
from fmha_harness.oracle.subject import Subject
from fmha_harness.running.timing.rounds import visible_flops

A, B, C = (FmhaArgs(s) for s in (1, 2, 3))
SWEEP = """
    from fmha_harness import FmhaArgs, Sweep
    cases = [FmhaArgs(100, 100, 64, causal=True), FmhaArgs(7, 7), FmhaArgs(9, 9)]
    test_timed = Sweep(cases, marks="bench", exe_path="k.exe")
"""


@pytest.fixture
def compare(project, command):
    def run(old, new, *options):
        reports = [write_report(project.path / f"{n}.jsonl", results) for n, results in enumerate((old, new))]
        return command("compare", *reports, *options)

    return run


def test_a_binary_is_verified_and_then_timed_and_a_slowdown_is_flagged(project, command, stand_in):
    project.write("test_timed.py", SWEEP)
    for name, micros in (("old", 10), ("new", 12)):
        binary = stand_in(
            f"""echo "Device........: some GPU"; echo "Elapsed ......: {micros} us (1x), 99 Tflop/s"
            [ $s = 7 ] && wrong; [ $s = 9 ] && has -skip-checks && exit 3"""
        )
        project.pytest("test_timed.py", f"--fmha-report={name}.jsonl")
    timed, wrong, fragile = project.cases("old.jsonl")
    assert timed["metrics"]["tflops"] == pytest.approx(2 * 5050 * 128 / 10e6)
    assert (timed["outcome"], timed["metrics"]["rounds"] >= 9) == ("passed", True)
    assert (wrong["outcome"], "rounds" in wrong["metrics"]) == ("mismatch", False)
    assert (fragile["outcome"], "failed when timed" in fragile["message"]) == ("crash", True)
    first, second, *_ = (FmhaArgs.from_flags(x.split()) for x in binary.with_name("k.exe.log").open())
    assert (first.skip_checks, second.skip_checks, second.warm_up_runs) == (False, True, 2)
    ran = command("compare", "old.jsonl", "new.jsonl")
    assert (ran.code, ran.out.splitlines()[-1]) == (1, "REGRESSED: 1 slower")
    assert command("compare", "new.jsonl", "old.jsonl").code == 0


def test_a_python_kernel_is_timed_in_rounds(project):
    project.time_briefly()
    project.write("test_timed.py", SWEEP.replace(", FmhaArgs(7, 7), FmhaArgs(9, 9)", ""))
    project.pytest("test_timed.py", "--fmha-kernel=torch-sdpa").assert_outcomes(passed=1)
    figures = project.cases()[0]["metrics"]
    assert figures["time_min_us"] <= figures["time_us"] <= figures["time_median_us"]
    assert figures["time_in_matmuls"] > 0
    assert figures["tflops"] * figures["time_us"] * 1e6 == pytest.approx(2 * 5050 * 128, rel=1e-3)


@pytest.mark.parametrize(
    ("fields", "pairs"),
    [
        ({}, 64),
        ({"causal": True}, 36),
        ({"custom_mask": True}, 36),
        ({"sliding_window_size": 2}, 15),
        ({"window": (1, 1)}, 22),
        ({"chunk_size": 4}, 32),
        ({"seq_len_q": 10, "causal": True}, 36),
        ({"batch": 2, "kv_lens": (8, 3), "causal": True}, 42),
    ],
)
def test_only_visible_keys_count(fields, pairs):
    case = FmhaArgs(8, 8, 16, num_head=3, **fields)
    problem = Subject(lambda q, k, v: q).problem(case._replace(force_cpu=True))
    assert visible_flops(case) == oracle_timing.visible_flops(problem) == 2 * pairs * 3 * 32


def test_lengths_that_a_binary_draws_give_no_rate():
    assert visible_flops(FmhaArgs(8, 1, batch=2)) is None


def test_only_the_kernel_is_on_the_clock():
    modes = []

    @kernel(devices="cpu")
    def attention(q, k, v):
        modes.append(torch.are_deterministic_algorithms_enabled())

    subject = Subject(attention)
    assert len(oracle_timing.time_runs(subject, subject.problem(FmhaArgs(4, runs=3, warm_up_runs=2)))) == 3
    assert modes == [False] * 5


def test_a_gpu_is_timed_by_its_own_events(monkeypatch):
    device_time, waited = [0.0], []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = device_time[0]

        def elapsed_time(self, end):
            assert waited
            return end.at - self.at

    def work():
        device_time[0] += 0.25

    module = SimpleNamespace(Event=Event, synchronize=lambda: waited.append(True))
    monkeypatch.setattr(torch, "get_device_module", lambda name: module)
    assert oracle_timing.clock(torch.device("cuda"), work, 3) == [250.0] * 3


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (timing(100), timing(120), "slower"),
        (timing(100), timing(80), "faster"),
        (timing(100), timing(103), "same"),
        (timing(100), timing(130, spread=0.25), "too noisy to tell"),
        (timing(100, spread=0.2), timing(100), "too noisy to tell"),
        (timing(100, yardstick_us=10), timing(140, yardstick_us=14), "too noisy to tell"),
        (timing(100, yardstick_us=10), timing(250, yardstick_us=14), "slower"),
        (timing(100, time_in_matmuls=10), timing(170, time_in_matmuls=10.8), "too noisy to tell"),
        (timing(170, time_in_matmuls=10.8), timing(100, time_in_matmuls=10), "too noisy to tell"),
        (timing(100, time_in_matmuls=10), timing(100, time_in_matmuls=12), "too noisy to tell"),
        (timing(100, time_in_matmuls=10), timing(120, time_in_matmuls=12), "slower"),
        ({"time_us": 100}, {"time_us": 300}, "too noisy to tell"),
    ],
)
def test_each_timing_gets_a_verdict(compare, old, new, verdict):
    ran = compare([result(A, metrics=old)], [result(A, metrics=new)])
    assert f"times: 1 {verdict}\n" in ran.out
    assert ran.code == (verdict == "slower")


def test_the_tolerance_can_be_set(compare):
    runs = [result(A, metrics=timing(100))], [result(A, metrics=timing(120))]
    assert compare(*runs, "--tolerance", "25").code == 0
    assert "not a percentage" in compare(*runs, "--tolerance", "nan").err


@pytest.mark.parametrize(
    ("old", "new", "last_line"),
    [
        ("passed", "mismatch", "REGRESSED: 1 newly failing"),
        (None, "crash", "REGRESSED: 1 newly failing"),
        ("passed", None, "REGRESSED: 1 no longer verified"),
        ("passed", "skipped", "REGRESSED: 1 no longer verified"),
        ("mismatch", "crash", "OK: no regression"),
        ("mismatch", "passed", "OK: no regression"),
        ("skipped", None, "OK: no regression"),
    ],
)
def test_changed_outcomes(compare, old, new, last_line):
    runs = [[result(A), *[result(B, outcome or "passed")] * bool(outcome)] for outcome in (old, new)]
    ran = compare(*runs)
    assert (ran.out.splitlines()[-1], ran.code) == (last_line, int("REGRESSED" in last_line))
    assert B.id in ran.out
    assert compare(*runs, "--allow-missing").code == ("failing" in last_line)


def test_other_devices_get_a_warning_and_other_sweeps_an_error(compare):
    ran = compare([result(A, device="A100 (sm80)")], [result(A, device="H100 (sm90)")])
    assert ran.out.startswith("warning: the devices differ: A100 (sm80) then, H100 (sm90) now")
    assert "no case in common" in compare([result(A)], [result(C)]).err


def test_a_test_that_fails_outside_of_its_cases_is_a_regression(compare):
    green, red = [result(A)], [result(A), "test_it.py::test_own_check"]
    ran = compare(green, red)
    assert (ran.code, "test_own_check failed outside of any case" in ran.err) == (1, True)
    assert compare(red, red).code == 0


@pytest.mark.parametrize("field", ["device", "kernel"])
def test_namesakes_are_not_mixed_up(compare, field):
    slow, fast = (result(A, metrics=timing(us), test="t", **{field: str(us)}) for us in (200, 100))
    assert "times: 2 same" in compare([slow, fast], [fast, slow]).out
    assert "times: 1 same" in compare([fast, slow], [slow]).out


def test_a_test_that_now_stops_at_its_first_case_is_still_matched(compare):
    ran = compare([result(A, test="t"), result(B, test="t")], [result(A, "crash", test="t")])
    assert "1 case in both, 1 changed outcome, 1 disappeared, 0 new" in ran.out


def test_a_time_that_can_not_be_compared_is_mentioned(compare):
    runs = ([result(case, metrics=timing(100), test="t")] for case in (A, B))
    assert "their times are not compared" in compare(*runs).out
