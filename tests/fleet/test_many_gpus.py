"""Leases, on a fake driver with stand-ins that log where and when they ran."""

import shlex
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_harness import FmhaArgs
from fmha_harness.running.estimates import memory_needed
from fmha_harness.running.leases import LeaseRequest, Leases

BOX = {
    "GPU-a0": ("NVIDIA A100-SXM4-40GB", 80, 40, "A100"),
    "GPU-t0": ("Tesla T4", 75, 16, "T4"),
    "GPU-a1": ("NVIDIA A100-SXM4-40GB", 80, 40, "A100"),
    "GPU-h0": ("NVIDIA H100 80GB HBM3", 90, 80, "H100"),
}
LOGS = """
echo "start $CUDA_VISIBLE_DEVICES $*" >> log
sleep ${PAUSE:-0}
echo "end $CUDA_VISIBLE_DEVICES $*" >> log
echo 'Checks........: SUCCESS'
"""
SWEEPS = """
import pytest
from fmha_harness import *
from rules import *

test_sweep = Sweep(
    grid(seq_len=[128, 8192], head_dim=[40, 64, 128], batch=3, num_head=4, precision=["fp16", "bf16"]),
    rules=[native_kernels, error_relaxation_rule, compute_cap_specific_rule],
)

@pytest.mark.parametrize("fmha_arg", grid(precision=["fp16", "bf16"]), ids=idfn)
@apply_rule(native_kernels, compute_cap_specific_rule)
def test_function(fmha_arg, rules, dryrun, gpu_compute_cap):
    fmha_harness("bin/fmha.exe", fmha_arg, rules, dryrun, gpu_compute_cap=gpu_compute_cap)
"""


def install(fake_gpus, *uuids):
    fake_gpus(*(f"{BOX[uuid][0]},{BOX[uuid][1]},{BOX[uuid][2] << 10},{uuid}" for uuid in uuids))


def moments(project):
    """For each launch: its GPU, its case, and all the cases on that GPU as it started."""
    running = defaultdict(list)
    for line in (project.path / "log").read_text().splitlines():
        event, gpu, *flags = line.split()
        case = FmhaArgs.from_flags(flags)
        if event == "start":
            running[gpu].append(case)
            yield gpu, case, list(running[gpu])
        else:
            running[gpu].remove(case)


@pytest.mark.parametrize("workers", ["0", "4"])
@pytest.mark.slow
def test_each_model_executes_exactly_its_plan(project, fake_gpus, monkeypatch, workers):
    install(fake_gpus, *BOX)
    for name, value in {"ENABLE_SM90": "1", "SM90_USE_HMMA": "1", "PAUSE": "0.02"}.items():
        monkeypatch.setenv(name, value)
    project.executable("bin/fmha.exe", LOGS)
    project.write("test_it.py", SWEEPS)
    listing = project.cli("plan", "test_it.py", "--gpu=A100,T4,H100", "--cases").stdout.splitlines()
    planned = Counter((line.split()[0], FmhaArgs.from_flags(shlex.split(line)[3:])) for line in listing)
    result = project.pytest("test_it.py", "-n", workers)
    result.assert_outcomes(passed=14 + 7 + 10, skipped=11)
    launches = list(moments(project))
    first = Counter((BOX[gpu][3], case) for gpu, case, _ in launches if not case.range_v)
    assert (first, len(launches) > planned.total()) == (planned, True)  # long cases are launched twice
    assert {gpu for gpu, _, _ in launches} == set(BOX)
    assert all(sum(map(memory_needed, cases)) <= BOX[gpu][2] << 30 for gpu, _, cases in launches)
    for case in project.cases():
        name, _, _, model = BOX[case["device_uuid"]] if case["executed"] else ("", 0, 0, "")
        assert model in case["test"].rpartition("-")[2]
        assert (case["device"].startswith(name), case["rules_device"]) == (True, None)


@pytest.mark.slow
def test_small_cases_share_a_gpu_while_big_ones_and_benchmarks_wait(project, fake_gpus, monkeypatch):
    install(fake_gpus, "GPU-t0")
    monkeypatch.setenv("PAUSE", "0.15")
    project.executable("bin/fmha.exe", LOGS)
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        test_small = Sweep(grid(seed=list(range(8))))
        test_big = Sweep(grid(seq_len=8192, batch=3, num_head=4, head_dim=[16, 32, 64, 128]))
        test_too_big = Sweep([FmhaArgs(seq_len=32768, batch=8)])
        test_bench = Sweep(grid(runs=[2, 3, 4]), marks="bench")
        test_more = Sweep(grid(batch=[2, 3, 4, 5]))
        """,
    )
    project.pytest("test_it.py", "-n3", "--disable-rules").assert_outcomes(passed=20)
    shared = [cases for _, _, cases in moments(project) if len(cases) > 1]
    assert shared
    # One score matrix in fp32 and one in fp16 is a floor for NVIDIA's check, whatever our estimate says.
    assert all(sum(6 * c.batch * c.num_head * c.seq_len**2 for c in cases) < 8 << 30 for cases in shared)
    assert not any(case.runs for cases in shared for case in cases)


@pytest.mark.slow
def test_an_oom_is_tried_once_more_alone_and_never_becomes_a_skip(project, fake_gpus):
    install(fake_gpus, "GPU-t0")
    project.executable(
        "bin/fmha.exe",
        """
        echo "start $CUDA_VISIBLE_DEVICES $*" >> log
        sleep 0.1
        echo "end $CUDA_VISIBLE_DEVICES $*" >> log
        case "$*" in
          *"-b 2 "*) mkdir tried 2>/dev/null || { echo 'Checks........: SUCCESS'; exit; };;
          *"-b 3 "*) ;;
          *) echo 'Checks........: SUCCESS'; exit;;
        esac
        echo 'CUDA error (a.cu:1): out of memory' >&2; exit 1
        """,
    )
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(batch=list(range(1, 13))))")
    result = project.pytest("test_it.py", "-n2")
    result.stdout.fnmatch_lines(["retried 2: *"])
    retried = {case["id"]: case["outcome"] for case in project.cases() if case["attempts"] == 2}
    assert retried == {"fp16-s256-d64-b2-h1": "passed", "fp16-s256-d64-b3-h1": "oom"}
    tries = Counter()
    for _, case, cases in moments(project):
        tries[case] += 1
        assert len(cases) == 1 or all(tries[other] == 1 for other in cases)
    assert sorted(tries.values()) == [1] * 10 + [2, 2]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 30), st.booleans()), max_size=60))
def test_leases_never_overfill_a_gpu_and_everyone_is_served(steps):
    gpus, leases, asked, held = {"small": 10, "large": 20}, Leases(), {}, {}

    def note(granted):
        held.update(granted)
        for gpu, memory in gpus.items():
            tenants = [asked[client] for client in held if held[client] == gpu]
            assert len(tenants) < 2 or sum(t.memory for t in tenants) <= memory
            assert len(tenants) < 2 or not any(t.alone for t in tenants)
            assert gpu == "large" or all(t.memory <= memory for t in tenants)

    def release(client):
        del asked[client]
        held.pop(client, None)
        note(leases.release(client))

    for client, memory, alone in steps:
        if client in asked:
            release(client)
        else:
            asked[client] = LeaseRequest(gpus, memory, alone)
            note(leases.request(client, asked[client]))
    while held:
        release(next(iter(held)))
    assert asked == {}


def test_small_requests_cannot_starve_a_big_one():
    leases, gpus = Leases(), {"gpu": 10}
    assert leases.request("first", LeaseRequest(gpus, 2)) == {"first": "gpu"}
    assert (
        leases.request("big", LeaseRequest(gpus, 9)) == leases.request("later", LeaseRequest(gpus, 2)) == {}
    )
    assert leases.release("first") == {"big": "gpu"}
