"""`fmha-harness check`: its options, its verdict and its workers, on stand-ins that are shell scripts."""

import os
import pty
import signal
import subprocess
import sys
from collections import Counter

import pytest

PASSES = "echo 'Checks........: SUCCESS'"
FAILS = "echo 'Checks........: FAILED'; exit 1"
CHECK = [sys.executable, "-m", "fmha_harness", "check", "./mine"]


def verdict(run):
    return run.returncode, run.stdout.splitlines()[-1]


def acme(project, reading):
    """A program with a dialect of its own, which reads every launch as given."""
    project.write(
        "dialects/acme.py",
        f"""
        from fmha_harness.dialects import Outcome, Reading

        PROGRAMS, PRECISIONS, FIELDS = ["mine"], ["fp16"], []
        def flags(case): return [str(case.seq_len), str(case.head_dim)]
        def read(completed): return Reading({reading})
        """,
    )
    project.executable("mine", "true")


def test_a_binary_that_checks_nothing_is_not_green(project):
    project.executable("mine", "echo 'Checks........: DISABLED'")
    code, line = verdict(project.cli("check", "./mine", "-j2"))
    assert (code, line.startswith("UNVERIFIED"), "no case was verified" in line) == (1, True, True)
    code, line = verdict(project.cli("check", "./mine", "--shard=1/30"))
    assert (code, line.partition(":")[0]) == (0, "NOTHING VERIFIED")
    assert project.cli("check", "./mine", "--shard=1/30", "--min-passed=1").returncode == 1


def test_a_kernel_that_refuses_nearly_everything_is_told_so(project):
    project.executable("mine", PASSES)
    project.write(
        "rules/short.py",
        """
        from fmha_harness import Skip, rule

        @rule(kernels="*")
        def short(case):
            return Skip("too long") if case.seq_len > 64 else None
        """,
    )
    code, line = verdict(project.cli("check", "./mine", "--report=report.jsonl"))
    assert (code, line.startswith("OK: "), "but little was verified" in line) == (0, True, True)
    passed = project.lines()[-1]["outcomes"]["passed"]
    assert project.cli("check", "./mine", "--resume=report.jsonl", f"--min-passed={passed}").returncode == 0
    code, line = verdict(
        project.cli("check", "./mine", "--resume=report.jsonl", f"--min-passed={passed + 1}")
    )
    assert (code, f"only {passed} passed" in line) == (1, True)


def test_a_dry_run_needs_no_binary_and_its_shards_make_the_whole(project):
    def commands(*args):
        run = project.cli("check", "./mine", "--dry-run", "--mock-gpu=A100", *args)
        assert (run.returncode, "A100 (sm80), mocked" in run.stdout) == (0, True)
        return [line for line in run.stdout.splitlines() if line.startswith("./mine ")]

    whole = commands()
    parts = [commands(f"--shard={number}/2", f"--report={number}.jsonl") for number in (1, 2)]
    assert all(parts)
    assert sorted(parts[0] + parts[1]) == sorted(whole)
    assert project.cli("merge", "1.jsonl", "2.jsonl").returncode == 0
    assert project.cli("merge", "1.jsonl").returncode == 2
    project.write(
        "other.toml",
        """
        version = 1
        [[waiver]]
        name = "no_bf16"
        when = { precision = "bf16" }
        action = "skip"
        reason = "not yet"
        link = "https://example.com/1"
        expires = 2099-01-01
        """,
    )
    assert sum("-bf16" in line for line in whole) > 0
    assert sum("-bf16" in line for line in commands("--waivers=other.toml")) == 0


def test_workers_run_at_once_on_every_gpu_and_each_case_once(project, fake_gpus):
    fake_gpus(*(f"NVIDIA A100-SXM4-40GB,80,40960,GPU-{name}" for name in "ab"))
    # No launch ends before both GPUs have had one, so a run that is not parallel times out.
    project.executable(
        "mine",
        f"""
        touch $CUDA_VISIBLE_DEVICES; echo "$*" >> log
        until [ -e GPU-a ] && [ -e GPU-b ]; do sleep 0.02; done
        {PASSES}
        """,
    )
    run = project.cli("check", "./mine", "-j2", "-x", "--timeout=20", "--shard=1/5", "--report=report.jsonl")
    assert run.returncode == 0, run.stdout
    launched = [case for case in project.cases() if case["executed"] and not case["reused"]]
    assert {case["device_uuid"] for case in launched} == {"GPU-a", "GPU-b"}
    log = (project.path / "log").read_text().splitlines()
    first = Counter(flags for flags in log if "-range-v" not in flags)  # a long case has a second launch
    assert first == Counter(" ".join(case["argv"][1:]) for case in launched)


def test_the_closing_lines_repeat_the_shrunk_case(project):
    project.executable("mine", f'case "$*" in *-causal-mask*) {FAILS};; esac; {PASSES}')
    run = project.cli("check", "./mine", "-j2", "-x", "--report=report.jsonl")
    [shrunk] = [line["case"]["id"] for line in project.lines() if line["type"] == "shrunk"]
    [finding] = [line for line in project.lines() if line["type"] == "finding"]
    command = run.stdout.partition("rerun: ")[2].splitlines()[0]
    assert (run.returncode, finding["case"]["id"], finding["condition"]) == (1, shrunk, "only with causal")
    assert run.stdout.splitlines()[-1].startswith("FAILED: 1 finding: ")
    assert subprocess.run(command, shell=True, cwd=project.path, capture_output=True).returncode == 1


def test_failures_with_one_hint_are_one_message(project):
    acme(project, 'Outcome.MISMATCH, "off by a little", hint="declare allows=tf32"')
    run = project.cli("check", "./mine", "--no-shrink", "--report=report.jsonl")
    failed = project.lines()[-1]["outcomes"]["mismatch"]
    assert f"({failed} cases)\n   cause: declare allows=tf32" in run.stdout
    assert run.stdout.count("off by a little") == 2  # when it is first seen, and in the finding


def test_an_allowance_that_no_case_needed_is_named(project):
    acme(project, 'Outcome.PASSED, allows=["tf32", "split_scale"], needed=["split_scale"]')
    assert "needed by no case of this run: tf32\n" in project.cli("check", "./mine").stdout


def test_ctrl_c_ends_every_worker_and_gives_no_verdict(project, eventually, is_gone):
    project.executable("mine", "echo $$ >> pids; exec sleep 100")
    pids = project.write("pids", "")
    with subprocess.Popen(
        [*CHECK, "-j3"],
        cwd=project.path,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as run:
        assert eventually(lambda: len(pids.read_text().split()) == 3)
        run.send_signal(signal.SIGINT)
        assert run.communicate(timeout=30)[0].splitlines()[-1].startswith("INCOMPLETE")
    assert run.returncode == 130
    assert eventually(lambda: all(map(is_gone, pids.read_text().split())))


def test_a_terminal_gets_a_bar_and_a_kernels_words_stay_text(project, monkeypatch):
    project.executable("mine", rf"printf '[bold]x[/nothing] :smile: \033]0;title\007\377\n'; {FAILS}")
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with (
        subprocess.Popen([*CHECK, "-xv", "--no-shrink"], cwd=project.path, stdout=theirs),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        while b"FAILED: " not in shown:
            shown += screen.read(1 << 16)
    assert b"[bold]x[/nothing] :smile:" in shown
    assert b"1 failed" in shown
    assert b"\x1b]0" not in shown


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--time=5 --dry-run", "whole tier"),
        ("-j0", "from 1 to 256"),
        ("--tier=smok", "did you mean 'smoke'"),
        ("--shard=3/2", "I from 1 to N"),
    ],
)
def test_a_bad_option_names_its_fix(project, option, message):
    run = project.cli("check", "./mine", *option.split())
    assert (run.returncode, message in run.stderr) == (2, True)
