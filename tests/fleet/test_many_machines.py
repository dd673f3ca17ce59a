"""Socket workers, lost workers, shards and the merging of their reports."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_harness import FmhaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.results.shards import Job, assign

LOGS = """
echo "$CUDA_VISIBLE_DEVICES $*" >> "$LOG"
case "$*" in *"-b "${FATAL:-0}" "*) kill -9 $PPID; sleep 5;; esac
echo 'Checks........: SUCCESS'
"""
TWICE_THE_SAME = """
from fmha_harness import *
test_first = test_second = Sweep(grid(batch=list(range(1, 13))))
"""
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
listener = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.print_ = lambda *args: None
socketserver.startserver(listener)
"""


@pytest.fixture
def log(project, monkeypatch):
    monkeypatch.setenv("LOG", str(project.path / "log"))
    project.executable("bin/fmha.exe", LOGS)
    return lambda: (project.path / "log").read_text().splitlines()


@pytest.fixture
def machine(project, log, fake_nvml_folder, tmp_path):
    """Starts a socket worker with a copy of the project and one GPU, and returns its option."""
    servers = []
    shutil.rmtree(project.path / "tests")
    project.write("tests/test_it.py", TWICE_THE_SAME)

    def start(gpu, **variables):
        folder = shutil.copytree(project.path, tmp_path / f"machine{len(servers)}")
        env = {**os.environ, "LD_LIBRARY_PATH": str(fake_nvml_folder), "FAKE_NVML_GPUS": gpu, **variables}
        del env["CUDA_VISIBLE_DEVICES"]
        servers.append(
            subprocess.Popen([sys.executable, "-c", SERVER], env=env, cwd=folder, stdout=subprocess.PIPE)
        )
        return f"--tx=socket=127.0.0.1:{int(servers[-1].stdout.readline())}//chdir={folder}"

    yield start
    for server in servers:
        server.kill()
        server.communicate()


@pytest.mark.slow
def test_two_socket_workers_use_their_own_gpus_and_repeat_nothing(project, machine, log):
    # One listing for both: a result is reused only where the kernel's environment is the same.
    gpus = "NVIDIA A100,80,40960,GPU-one;NVIDIA A100,80,40960,GPU-two"
    workers = [machine(gpus, NVIDIA_VISIBLE_DEVICES=uuid) for uuid in ("GPU-one", "GPU-two")]
    (project.path / "bin/fmha.exe").unlink()  # the controller needs neither the kernel nor a GPU
    result = project.pytest("--dist=load", *workers)
    result.assert_outcomes(passed=24)
    result.stdout.fnmatch_lines(["reused 12: *", "the workers' machines have NVIDIA A100 (sm80)*"])
    assert len(log()) == len({line.partition(" ")[2] for line in log()}) == 12
    assert {line.split()[0] for line in log()} == {case["device_uuid"] for case in project.cases()}
    assert {line.split()[0] for line in log()} == {"GPU-one", "GPU-two"}


@pytest.mark.slow
def test_unlike_machines_are_refused(project, machine):
    result = project.pytest("--dist=load", machine("A100,80,40960,GPU-one"), machine("H100,90,81920,GPU-two"))
    assert (result.ret, project.cases()) == (pytest.ExitCode.USAGE_ERROR, [])
    assert "machines must be alike" in result.stdout.str() + result.stderr.str()


@pytest.mark.slow
def test_a_machine_that_goes_away_costs_one_error_and_the_other_does_the_rest(project, machine):
    doomed = machine("A100,80,40960,GPU-one", FATAL="*")
    result = project.pytest("--dist=load", doomed, machine("A100,80,40960,GPU-two"))
    assert result.ret == 1
    assert Counter(case["outcome"] for case in project.cases()) == {"passed": 23, "error": 1}
    assert len({case["test"] for case in project.cases()}) == 24
    result.stdout.fnmatch_lines(["127.0.0.1 no longer answers, so gw0 was not replaced"])


def test_when_the_last_machine_goes_away_every_test_is_an_error(project, machine):
    result = project.pytest("--dist=load", machine("A100,80,40960,GPU-one", FATAL="*"))
    assert (result.ret, "INTERNALERROR" in result.stdout.str()) == (1, False)
    assert [case["outcome"] for case in project.cases()] == ["error"] * 24


@pytest.mark.parametrize("restarts", [0, 4])
@pytest.mark.slow
def test_the_loss_of_a_worker_loses_no_case_from_the_report(project, log, fake_gpus, monkeypatch, restarts):
    fake_gpus("A100,80,40960,GPU-one")
    monkeypatch.setenv("FATAL", "2")
    # As benchmarks, the others can't go on until the lost worker's lease has ended.
    project.write(
        "test_it.py",
        "from fmha_harness import *\ntest_it = Sweep(grid(batch=list(range(1, 41))), marks='bench')",
    )
    assert project.pytest("test_it.py", "-n2", f"--max-worker-restart={restarts}").ret == 1
    cases = {case["id"]: case for case in project.cases()}
    assert len(cases) == len(project.cases()) == 40
    lost = cases.pop("fp16-s256-d64-b2-h1")
    assert (lost["outcome"], "was lost" in lost["message"], lost["argv"][1]) == ("error", True, "-fp16")
    assert sum(case["outcome"] == "passed" for case in cases.values()) == len(log()) - 1
    assert {case["outcome"] for case in cases.values()} == ({"passed"} if restarts else {"passed", "error"})
    assert project.lines()[-1]["complete"] == bool(restarts)


SHARDED = """
import pytest
from fmha_harness import *
from rules import *
LENGTHS = [64, 2048, 3072, 4096, 32768]
test_first = test_again = Sweep(
    grid(seq_len=LENGTHS, head_dim=[32, 64, 128], batch=8, num_head=16, use_tma=[False, True]),
    rules=[avoid_oom_rule, compute_cap_specific_rule],
)

@pytest.mark.skip
def test_never_called(dryrun):
    fmha_harness("bin/fmha.exe", FmhaArgs())
"""


@pytest.mark.slow
def test_shards_are_disjoint_complete_and_balanced_and_merge_misses_nothing(
    project, log, fake_gpus, monkeypatch
):
    fake_gpus("A100,80,40960,GPU-one")
    project.write("test_it.py", SHARDED)
    reports = ["1.jsonl", "2.jsonl", "3.jsonl"]
    for number, workers in ((1, "-n0"), (2, "-n2"), (3, "-n0")):
        monkeypatch.setenv("PYTHONHASHSEED", str(number))
        run = project.pytest(
            "test_it.py", workers, f"--fmha-shard={number}/3", f"--fmha-report={number}.jsonl"
        )
        assert run.ret == 0
    assert project.cli("merge", *reports, "-o", "all.jsonl").returncode == 0
    assert len({case["test"] for case in project.cases("all.jsonl")}) == len(project.cases("all.jsonl")) == 60
    assert len(log()) == len(set(log())) == 12 + 9  # the long cases are launched twice
    launches = [[c for c in project.cases(name) if c["executed"] and not c["reused"]] for name in reports]
    work = [sum(flops(FmhaArgs.from_id(case["id"])) for case in shard) for shard in launches]
    assert max(work) < 1.15 * min(work)
    assert project.cli("merge", "all.jsonl", "--min-executed=25").returncode == 1

    def refusal(*names):
        run = project.cli("merge", *names, "-o", "all.jsonl")
        assert (run.returncode, len(project.cases("all.jsonl"))) == (2, 60)
        return run.stderr

    assert "no report is given for shard 2/3" in refusal("1.jsonl", "3.jsonl")
    assert "are shard 3/3" in refusal(*reports, "3.jsonl")
    *lines, summary = (project.path / "3.jsonl").read_text().splitlines(keepends=True)
    project.write("3.jsonl", "".join([*lines[:2], *lines[3:], summary]))
    assert f"lacks 1 of its shard's tests ({json.loads(lines[2])['test']})" in refusal(*reports)
    project.write("3.jsonl", "".join(lines))
    assert "did not finish" in refusal(*reports)
    project.pytest("test_it.py", "-k", "d64", "--fmha-shard=3/3", "--fmha-report=3.jsonl")
    assert "split the tests differently" in refusal(*reports)


def test_an_empty_shard_passes_and_a_failure_outside_any_case_fails_the_merge(project, log):
    project.write(
        "test_it.py",
        "from fmha_harness import *\ndef test_it():\n fmha_harness('bin/fmha.exe', FmhaArgs())\n 1 / 0",
    )
    codes = [
        project.pytest("test_it.py", f"--fmha-shard={n}/2", f"--fmha-report={n}.jsonl").ret for n in (1, 2)
    ]
    merged = project.cli("merge", "1.jsonl", "2.jsonl")
    assert (codes, merged.returncode, "test_it.py::test_it" in merged.stdout) == ([1, 0], 1, True)
    assert "I from 1 to N" in project.pytest("--fmha-shard=0/2").stderr.str()


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.integers(1, 10**12), min_size=1, max_size=60), st.integers(1, 9), st.randoms())
def test_a_split_ignores_order_and_is_even_to_within_one_job(costs, count, random):
    jobs = [Job(f"test{n}", f"work{n}", cost) for n, cost in enumerate(costs)]
    shards = assign(jobs, count)
    assert assign(random.sample(jobs, len(jobs)), count) == shards
    loads = [sum(job.cost for job in jobs if shards[job.test] == n) for n in range(1, count + 1)]
    assert sum(loads) == sum(costs)
    assert max(loads) - min(loads) <= max(costs)
