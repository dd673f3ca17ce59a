"""The reports, plans, waivers, saved calls, kernel tables and projects of earlier releases open whole."""

import json


def decided(cases):
    facts = ("test", "id", "outcome", "rules", "rules_device", "executed", "exit_code")
    return [(*(case[name] for name in facts), case["argv"][1:]) for case in cases]


def test_its_project_and_waivers_give_the_results_that_they_gave(released):
    released.pytest("test_batches.py", "--mock-gpu=A100", "--fmha-waivers=waived.toml")
    assert decided(released.cases()) == decided(released.cases("finished.jsonl"))
    for old, new in zip(released.lines("finished.jsonl"), released.lines(), strict=True):
        assert old.keys() <= new.keys()
        assert (old["schema"], old["type"]) == (new["schema"], new["type"])


def test_its_plan_still_describes_its_project(released):
    run = released.cli("plan", "--check", "plan.toml")
    assert (run.returncode, run.stdout) == (0, "plan.toml is up to date.\n")


def test_its_shards_merge_with_every_field(released):
    run = released.cli("merge", "shard-2.jsonl", "shard-1.jsonl", "-o", "all.jsonl")
    assert (run.returncode, run.stderr, "2 failed" in run.stdout) == (1, "", True)
    assert released.cases("all.jsonl") == released.cases("shard-1.jsonl") + released.cases("shard-2.jsonl")
    assert released.cli("compare", "finished.jsonl", "all.jsonl").returncode == 0


def test_its_reports_make_a_page_and_can_be_resumed(released):
    run = released.cli("report", "finished.jsonl", "cut-short.jsonl", "check.jsonl")
    assert (run.returncode, run.stdout.splitlines()[-1]) == (0, "Wrote report.html: 10 cases, 4 failed")
    assert "cut-short.jsonl: line 5 was cut short" in run.stderr
    diagnosis = released.cases("check.jsonl")[0]["diagnosis"]
    assert json.dumps(diagnosis["maps"][0]["rows"][0]) in (released.path / "report.html").read_text()
    resumed = released.pytest("test_batches.py", "--fmha-resume=cut-short.jsonl")
    resumed.stdout.fnmatch_lines(["fmha resume: 2 passed launches in *"])


def test_the_second_releases_project_decides_as_it_did(second_release):
    second_release.pytest("-m", "smoke or debug", "--dry-run", "--mock-gpu=A100")
    assert decided(second_release.cases()) == decided(second_release.cases("dry.jsonl"))
    run = second_release.cli("plan", "--check", "plan.toml")
    assert (run.returncode, run.stdout) == (0, "plan.toml is up to date.\n")


def test_the_second_releases_report_and_kernel_table_open(second_release):
    run = second_release.cli("report", "check.jsonl")
    assert (run.returncode, run.stdout.splitlines()[-1]) == (0, "Wrote report.html: 4 cases, 1 failed")
    assert "fp16_fp32-s2-d8-b1-h1-min2-causal" in (second_release.path / "report.html").read_text()
    options = ("--dry-run", "--mock-gpu=A100", "--kernel-table=kernels.csv")
    assert "would reach 3 of 3 rows" in second_release.cli("check", "bin/fmha.exe", *options).stdout


def test_the_second_releases_saved_call_is_replayed(second_release):
    run = second_release.cli("run", "mine.py:attention", "call.safetensors")
    assert (run.returncode, "cause: the causal mask is one key too wide" in run.stdout) == (1, True)
    assert second_release.cli("run", "torch-sdpa", "call.safetensors").returncode == 0
