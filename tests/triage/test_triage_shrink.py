"""Shrinking, on stand-in binaries and on a Python kernel."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from made_reports import result, write_report

from fmha_harness import FmhaArgs, FmhcaArgs
from fmha_harness.shrink.search import shrink

LARGE = FmhaArgs(
    3000, 3000, 128, 8, 16, "bf16", causal=True, alibi=True, num_kv_heads=4, epsilon=0.02
).to_flags()


def smallest(ran):
    return FmhaArgs.from_id(re.search(r"^case: +(\S+) on", ran.out, re.MULTILINE)[1])


def launches(binary):
    """One for each case, so without the second launches."""
    logged = binary.with_name(f"{binary.name}.log").read_text().splitlines()
    return [flags for flags in logged if "-range-v 2" not in flags and "-1s-v" not in flags]


@pytest.mark.parametrize(
    ("start", "fails", "least"),
    [
        (4099, lambda s: s > 1000, 1001),
        (4099, lambda s: s > 64 and s % 64, 65),
        (4096, lambda s: s % 128 == 0, 128),
        (4173, lambda s: s % 128 == 77, 77),
        (1023, lambda s: s % 32 == 31, 31),
        (1536, lambda s: s % 96 == 0, 96),
        (777, lambda s: s == 777, 777),
    ],
)
def test_failures_that_come_only_at_some_sizes(start, fails, least):
    case = FmhaArgs(start, start, 128, 8, 16, causal=True, sinks=True, softcap=30.0)
    found = shrink(case, lambda candidate: bool(candidate.causal and fails(candidate.seq_len)))
    assert found.case == FmhaArgs(least, least, 8, causal=True)
    assert found.finished


def test_a_ragged_batch_keeps_only_the_members_that_matter():
    case = FmhaArgs(300, batch=4, q_lens=(9, 0, 300, 70), kv_lens=(9, 5, 300, 70))
    found = shrink(case, lambda c: bool(c.q_lens and 0 in c.q_lens[:-1] and c.q_lens[-1]))
    assert (found.case.q_lens, found.case.kv_lens) == ((0, 1), (1, 1))


def test_cross_attention_shrinks_each_side():
    found = shrink(FmhcaArgs(4096, 77, batch=4), lambda c: c.seq_len_q > 100 and c.seq_len_kv > 5)
    assert (found.case.seq_len_q, found.case.seq_len_kv, found.case.batch) == (101, 6, 1)


def test_it_keeps_to_one_failure_and_to_the_terms_of_the_check(command, stand_in):
    binary = stand_in("[ $s -lt 20 ] && exit 3\n[ $s -gt 70 ] && [ $h -gt 1 ] && has -alibi && wrong")
    ran = command("shrink", binary, *LARGE)
    case = smallest(ran)
    assert ran.code == 1
    assert (case.seq_len, case.batch, case.num_head, case.alibi, case.causal) == (71, 1, 2, True, False)
    assert (case.precision, case.epsilon) == ("bf16", 0.02)
    assert f"after {len(launches(binary))} launches\nmismatch" in ran.out


def test_the_budget_is_kept(command, stand_in):
    binary = stand_in("[ $s -gt 500 ] && wrong")
    ran = command("shrink", binary, *LARGE, "--budget", "7")
    assert len(launches(binary)) == 7
    assert "a smaller case may exist" in ran.out


def test_a_failure_from_a_report_obeys_the_rules_of_the_project_and_of_its_sweep(project, command, stand_in):
    binary = stand_in("wrong")
    project.write(
        "rules/mine.py",
        """
        from fmha_harness import Skip, rule

        @rule(kernels="k.exe")
        def long_enough(case):
            return Skip("too short") if case.seq_len < 100 else None

        def wide_enough(case):
            return Skip("too narrow") if case.head_dim < 32 else None
        """,
    )
    project.write(
        "test_mine.py",
        """
        from fmha_harness import FmhaArgs, Sweep
        test_mine = Sweep([FmhaArgs(2048, head_dim=128)], rules=[lambda case: ["-b", "3"]], exe_path="k.exe")
        """,
    )
    project.pytest("test_mine.py")
    case = smallest(command("shrink", "report.jsonl", "--rule", "wide_enough"))
    assert (case.seq_len, case.head_dim, case.batch) == (100, 32, 3)
    tried = [FmhaArgs.from_flags(line.split()) for line in launches(binary)]
    assert [case for case in tried if case.seq_len < 100 or case.head_dim < 32] == []


def test_a_case_that_passes_now_is_said_to(command, stand_in):
    ran = command("shrink", stand_in(""), *LARGE)
    assert (ran.code, "does not fail now" in ran.out) == (0, True)


def test_a_report_can_not_name_a_program_to_run(project, command, stand_in, tmp_path_factory):
    inside = stand_in("wrong")
    outside = tmp_path_factory.mktemp("elsewhere") / "k.exe"
    outside.write_bytes(inside.read_bytes())
    outside.chmod(0o755)
    case = FmhaArgs(64)
    write_report(project.path / "far.jsonl", [result(case, "mismatch", kernel=str(outside))])
    ran = command("shrink", "far.jsonl")
    assert (ran.code, "name it with --kernel" in ran.err) == (2, True)
    assert command("shrink", "far.jsonl", "--kernel", "k.exe").code == 1
    argv = [str(outside), *case.to_flags()]
    write_report(project.path / "argv.jsonl", [result(case, "mismatch", kernel="k.exe", argv=argv)])
    assert command("shrink", "argv.jsonl").code == 1
    assert list(outside.parent.iterdir()) == [outside]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["green.jsonl"], "nothing to shrink"),
        (["red.jsonl", "--case", "fp16-s65-d64-b1-h1"], "did you mean 'fp16-s64-d64-b1-h1'"),
        (["k.exe"], "add the flags"),
        (["k.exe", "-s", "many"], "-s 'many'"),
        (["k.exe", "-s", "8", "--budgte", "3"], "neither an option nor a flag"),
        (["k.exe", "-s", "8", "--budget", "0"], "at least 1"),
        (["k.exe", "-s", "8", "--rule", "sm80_onyl"], "did you mean 'sm80_only'"),
        (["k.exe", "-s", "8", "--export", "out"], "is for Python kernels"),
        (["k.exe", "-s", "8", "--export", "rules"], "not an empty folder"),
        (["k.exe", "-s", "8", "-x-seed", "1"], "the rules stop this case"),
    ],
)
def test_wrong_usage_is_explained(project, command, stand_in, args, words):
    stand_in("wrong")
    write_report(project.path / "green.jsonl", [result(FmhaArgs(64))])
    write_report(project.path / "red.jsonl", [result(FmhaArgs(64), "mismatch", kernel="k.exe")])
    ran = command("shrink", *args)
    assert ran.code == 2
    assert words in ran.err


KERNEL = """
    import importlib
    import torch
    from fmha_harness import *
    from fmha_harness.cases.geometry import masking
    from neighbour import REACH

    def refuses(case: FmhaArgs):
        return masking(case).window and "no windows"

    @kernel(devices="cpu", precisions="fp32", head_dims=[16], refuses=refuses)
    def attention(q, k, v, causal=False):
        importlib.import_module(__name__)  # as torch.compile does
        queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
        scores = q @ k.repeat_interleave(group, 1).mT / 4
        if causal:
            reach = keys - queries + (REACH if keys > 16 else 0)
            scores = scores.masked_fill(torch.ones(queries, keys).tril(reach) == 0, -torch.inf)
        return scores.softmax(-1).nan_to_num() @ v.repeat_interleave(group, 1)
"""


@pytest.mark.slow
def test_from_a_failed_check_to_a_bug_report(project, command):
    project.write("src/mine.py", KERNEL)
    project.write("src/neighbour.py", "REACH = 1")
    checked = command("check", "src/mine.py:attention", "-x", "--report", "report.jsonl")
    assert checked.code == 1
    assert "-s 17 " in checked.out.partition("rerun: ")[2]
    failure = project.cases()[-1]
    assert failure["diagnosis"]["cause"] == "causal_sees_next_key"
    assert [heat["kind"] for heat in failure["diagnosis"]["maps"]] == ["error", "error", "mask"]
    assert len(project.cases()) == sum(project.lines()[-1]["outcomes"].values())

    ran = command("shrink", "report.jsonl", "--export", "bug")
    assert smallest(ran).seq_len == 17
    assert "mask: row 0 also sees key 1 " in ran.out
    assert "it shows the fault: WRONG" in ran.out
    with np.load(project.path / "bug/tensors.npz", allow_pickle=False) as arrays:
        assert arrays["call0.allowed.out"].shape == (1, 1, 17, 16)
    assert json.loads((project.path / "bug/case.json").read_text())["source"] == "mine.py"

    project.write("src/neighbour.py", "REACH = 0")
    watch = (
        "import runpy, sys\nsys.path.insert(0, 'bug')\n"
        "try: runpy.run_path('bug/repro.py', run_name='__main__')\n"
        "finally: print(sys.modules['fmha_harness'].__file__)"
    )
    mended = subprocess.run([sys.executable, "-B", "-c", watch, "src"], capture_output=True, text=True)
    assert mended.returncode == 0
    assert mended.stdout.endswith(
        f"The kernel is right.\n{project.path}/bug/kernel/fmha_harness/__init__.py\n"
    )


@pytest.mark.slow
def test_a_bug_report_that_lacks_a_file_is_not_said_to_show_the_fault(project, command):
    project.write("gain.txt", "2")
    project.write(
        "mine.py",
        """
        from pathlib import Path

        def attention(q, k, v):
            return v * int(Path(__file__).with_name("gain.txt").read_text())
        """,
    )
    ran = command("shrink", "mine.py:attention", *FmhaArgs(1).to_flags(), "--budget", "1", "--export", "bug")
    assert "warning: it fails in another way: RAISED: FileNotFoundError" in ran.out


def test_a_crash_in_an_experiment_does_not_change_the_verdict(project):
    project.write(
        "fragile.py",
        """
        import os

        def attention(q, k, v):
            if not q.any():
                os.abort()
            return v * 2
        """,
    )
    project.write("test_one.py", "from fmha_harness import *\ntest_one = Sweep([FmhaArgs(8, 8, 16)])")
    project.pytest("test_one.py", "--fmha-kernel=fragile.py:attention")
    assert [(case["outcome"], case["diagnosis"]) for case in project.cases()] == [("mismatch", None)]
