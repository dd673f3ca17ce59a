"""Binaries with flags of their own: composable_kernel's, and a user's."""

from pathlib import Path

import pytest

STANDIN = Path(__file__).parent / "standins/tile_example_fmha_fwd"
EXAMPLE = (Path(__file__).parents[2] / "docs/examples/acme.py").read_text()
LINE = "[fp16|batch|bhsd] b:1, h:1/1, s:8/8, d:64/64, v:r"


def run_cases(project, kernel, cases, *options):
    """The report's lines, in the order of `cases`, each of which is the source of some fields."""
    tests = (f"def test_{n}():\n    fmha_harness('unused', FmhaArgs({c}))\n" for n, c in enumerate(cases))
    project.write("test_cases.py", "from fmha_harness import *\n" + "".join(tests))
    project.pytest("test_cases.py", f"--fmha-kernel={kernel}", *options)
    return project.cases()


def test_cases_become_composable_kernels_flags(project):
    spellings = {
        "precision='bf16', seq_len=9, num_head=4, num_kv_heads=2": "-prec=bf16 -h=4 -h_k=2 -s=9 -s_k=9",
        "precision='fp16_fp32', head_dim=192, head_dim_v=128": "-prec=fp16 -d=192 -d_v=128",
        "seq_len_q=3, layout='separate_q_k_v', causal=True": "-s=3 -s_k=256 -mask=b",
        "batch=2, q_lens=(1, 5), kv_lens=(7, 9)": "-mode=1 -b=2 -s=1,5 -s_k=7,9",
        "seq_len=9, min_seq_len=4, fix_s=True, batch=2": "-mode=0 -b=2 -s=4 -s_k=4",
        "window=(None, 5)": "-mask=b:-1,5",
        "window=(0, 5), causal=True": "-mask=b:0,0",
        "sliding_window_size=16": "-mask=b:15,0",
        "alibi=True, scale_bmm1=0.5": "-bias=a -mask=b -scale_s=0.5",
        "softcap=30.0": "-logits_soft_cap=30.0",
        "save_softmax=True, dropout_p=0.25, seed=7, runs=3": "-lse=1 -p_drop=0.25 -seed=7 -repeat=3 -v=1",
        "layout='paged_kv', tokens_per_block=256": "-page_block_size=256",
        "use_tma=True, extra_flags=('-num_splits=4',)": "-num_splits=4",
    }
    results = run_cases(project, STANDIN, spellings, "--disable-rules")
    for result, flags in zip(results, spellings.values(), strict=True):
        assert result["outcome"] == "passed", result
        assert set(flags.split()) <= set(result["argv"])
    assert results[0]["device"] == "AMD GPU"
    assert results[0]["metrics"] == {"time_us": 125, "tflops": 3.5, "gb_per_s": 20.25}


def test_what_a_dialect_cannot_say_is_skipped_even_without_rules(project):
    reasons = {
        "sinks=True": "no flag for sinks",
        "chunk_size=16": "no flag for chunk_size",
        "precision='int8'": "no int8",
        "alibi=True, softcap=30.0": "no softcap beside a bias",
        "scale_bmm1=0.0": "scale of 0",
        "layout='paged_kv', tokens_per_block=64": "multiples of 128",
    }
    for result, reason in zip(
        run_cases(project, STANDIN, reasons, "--disable-rules"), reasons.values(), strict=True
    ):
        assert result["outcome"] == "skipped"
        assert reason in result["message"]


def test_check_and_the_projects_rules_drive_it(project, monkeypatch):
    monkeypatch.setenv("MISSING_D", "72")
    monkeypatch.setenv("WRONG_MASK", "b:0,0")
    project.write(
        "rules/my_build.py",
        """
        from fmha_harness import Skip, rule

        @rule(kernels="tile_example_*")
        def not_built(case):
            return Skip("not built") if case.head_dim == 72 else None
        """,
    )
    assert project.cli("check", STANDIN, "--report", "report.jsonl").returncode == 1
    launched = [case for case in project.cases() if case["outcome"] != "skipped"]
    assert len(launched) > 50
    assert any(word.startswith("-page_block_size") for case in launched for word in case["argv"])
    for case in launched:
        assert case["outcome"] == ("mismatch" if "-mask=b:0,0" in case["argv"] else "passed"), case


def test_its_output_and_exit_code_must_agree(project):
    endings = [
        (f"echo '{LINE}, not supported yet'; exit 254", "unsupported"),
        ("echo 'no such arg:lse'; exit 255", "unsupported"),
        (f"echo \"ignoring the 'page_block_size' option\" >&2; echo '{LINE}, valid:y'", "unsupported"),
        (f"echo '{LINE}, valid:n'", "mismatch"),
        (f"echo '{LINE}, valid:y'; exit 254", "no_verdict"),
        (f"echo '{LINE}, 1.0 ms'", "no_verdict"),
        (f"echo '{LINE}, valid:y'; kill -SEGV $$", "crash"),
        ("echo 'Error: HIP Function Failed: illegal access' >&2; exit 254", "crash"),
        ("echo 'Error: HIP Function Failed: out of memory' >&2; exit 254", "oom"),
        (f"yes | head -c 200000; echo '{LINE}, valid:n'; yes | head -c 200000; exit 254", "mismatch"),
    ]
    branches = "".join(f"*' -b={n} '*) {script};;\n" for n, (script, _) in enumerate(endings, 1))
    program = project.executable("tile_example_fmha_fwd", f'case "$*" in\n{branches}esac\n')
    results = run_cases(project, program, [f"batch={n + 1}, min_seq_len=256" for n in range(len(endings))])
    assert [result["outcome"] for result in results] == [outcome for _, outcome in endings]


def test_other_data_than_composable_kernels_default_get_a_second_launch(project):
    script = f"""
        case "$*" in *-init=tf*) echo '{LINE}, valid:y';; *) echo '{LINE}, valid:n'; exit 254;; esac
    """
    program = project.executable("tile_example_fmha_fwd", script)
    [result] = run_cases(project, program, ["extra_flags=('-init=tf',)"])
    assert (result["outcome"], "-init=tf" in result["argv"]) == ("mismatch", False)


def test_a_dialect_can_say_that_a_pass_verifies_nothing(project):
    decisive = "def decisive(case):\n    return 'its data are too small' if case.seq_len > 999 else None\n"
    project.write("dialects/acme.py", f"{EXAMPLE}\n{decisive}")
    program = project.executable("acme_attn", "echo PASS")
    results = run_cases(project, program, ["seq_len=999", "seq_len=1000"])
    assert [(result["outcome"], result["message"]) for result in results] == [
        ("passed", ""),
        ("unverified", "its data are too small"),
    ]


def test_the_manuals_dialect_is_one_file(project):
    project.write("dialects/acme.py", EXAMPLE)
    project.write("dialects/sql.py", "raise SystemExit('this file is none of ours')")
    program = project.executable(
        "acme_attn", 'case "$*" in *--causal*) echo FAIL; exit 1;; *) echo PASS;; esac'
    )
    results = run_cases(project, program, ["seq_len=9", "causal=True", "batch=4", "softcap=1.0"])
    assert [result["outcome"] for result in results] == ["passed", "mismatch", "skipped", "skipped"]
    assert results[0]["argv"][1:] == ["--type=fp16", "--shape=1x1x9x64"]
    assert "no flag for min_seq_len" in results[2]["message"]


@pytest.mark.parametrize(
    ("addition", "complaint"),
    [
        ("del read", "it defines no read"),
        ("FIELDS = ['casual']", "did you mean 'causal'?"),
        ("PRECISIONS = 16", "make it a list of strings"),
        ("def broken(:", "SyntaxError"),
        ("def flags(case): return case.sequence", "AttributeError"),
        ("def flags(case): return '--all in one'", "return a list of strings"),
        ("def read(completed): return True", "return Reading("),
    ],
)
def test_a_broken_dialect_is_named(project, addition, complaint):
    project.write("dialects/acme.py", f"{EXAMPLE}\n{addition}\n")
    result = project.cli("check", project.executable("acme_attn", "echo PASS"))
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert "dialects/acme.py" in line
    assert complaint in line


def test_two_dialects_for_one_program_are_refused(project):
    for name in ("one", "other"):
        project.write(f"dialects/{name}.py", EXAMPLE)
    result = project.cli("check", project.executable("acme_attn", "echo PASS"))
    assert result.returncode == 2
    assert "narrow PROGRAMS" in result.stderr
