"""Waiver files, the rule audit and `rules new`."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

CLEAN = '''\
version = 1

[[waiver]]
when = { gpu = "sm80", precision = "bf16", head_dim = [128, 256] }
action = "skip"
reason = """hangs,
[[waiver]]
precision = "fp61" in a string"""
link = "https://example.com/1"
expires = 2999-01-31

[[waiver]]
name = "long_rows"
action = "xfail"
outcome = "mismatch"
reason = "overflow"
link = "https://example.com/2"
expires = 2999-02-01

[waiver.when]
seq_len = "> 256, <= 1024"
causal = true
'''
SWEEP = """
from fmha_harness import *
CASES = grid(seq_len=[256, 512], head_dim=[64, 128], precision=["fp16", "bf16"], causal=[False, True])
test_it = Sweep(CASES)
"""
WRONG_WHEN_LONG_AND_CAUSAL = """
case "$*" in *"-s 512 "*-causal-mask*) echo 'Checks........: FAILED'; exit 1;; esac
echo 'Checks........: SUCCESS'
"""
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "letter_case": lambda text: (
        re.sub(
            r'"(bf16|skip|xfail|mismatch)"|^(action|expires)', lambda word: word[0].upper(), text, flags=re.M
        )
        .replace("sm80", "SM_80")
        .encode()
    ),
    "quoted": lambda text: re.sub(r"= (2999.*|true)", r'= "\1"', text).replace("128,", '"128",').encode(),
}


@pytest.fixture
def listing(project, quick_cli):
    """What `rules list` says of a waiver file with the given bytes."""
    for file in (project.path / "rules").glob("[a-z]*.py"):
        file.unlink()

    def run(data):
        (project.path / "w.toml").write_bytes(data)
        return quick_cli("rules", "list", "--waivers=w.toml")

    return run


def one_waiver(when, expires="2999-01-01"):
    return (
        f'[[waiver]]\nwhen = {{ {when} }}\naction = "skip"\nreason = "r"\nlink = "l"\nexpires = {expires}\n'
    )


def test_a_file_reads_the_same_however_it_was_saved(listing):
    unnamed = CLEAN.replace('name = "long_rows"', "")  # so that its conditions are listed
    clean = listing(unnamed.encode()).stdout
    assert "waiver(gpu=sm80 head_dim=128/256 precision=bf16)" in clean
    assert "waiver(seq_len=>256,<=1024 causal=true)" in clean
    for manner, save in SAVED_AS.items():
        assert save(unnamed) != unnamed.encode()
        assert listing(save(unnamed)).stdout == clean, manner


def test_waivers_skip_and_expect_failures_until_they_expire(project):
    project.executable("bin/fmha.exe", WRONG_WHEN_LONG_AND_CAUSAL)
    project.write("test_it.py", SWEEP)
    (project.path / "waivers.toml").write_bytes(SAVED_AS["letter_case"](CLEAN).replace(b"\n", b"\r\n"))
    project.pytest("test_it.py", "--mock-gpu=A100").assert_outcomes(skipped=4, xfailed=3, passed=9)
    assert "overflow (https://example.com/2)" in str([case["message"] for case in project.cases()])
    project.pytest("test_it.py", "--disable-rules").assert_outcomes(failed=4, passed=12)
    project.write("old.toml", CLEAN.replace("2999-02", "2001-02"))
    result = project.pytest("test_it.py", "--mock-gpu=sm86", "--fmha-waivers=old.toml")
    result.assert_outcomes(failed=4, passed=12)
    result.stdout.fnmatch_lines(["warning: long_rows expired on 2001-02-01 and no longer applies*"])


def test_a_kernel_matches_however_it_is_typed_and_an_idle_waiver_is_named(project):
    same = ["FMHA.EXE", "./bin/fmha.exe", r"bin\fmha.exe", "bin//*", "!= other.exe", "!=a, != b"]
    other = ["fmha", "old/bin/fmha.exe", "!= ./bin/FMHA.exe"]
    terms = [f"batch = {batch}, kernel = '{name}'" for batch, name in enumerate(same + other, 1)]
    project.write("waivers.toml", "".join(map(one_waiver, [*terms, 'seq_len = "> 512, < 64"'])))
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(batch=[*range(1, 10)]))")
    run = project.pytest("test_it.py", "--dry-run", f"--fmha-kernel={project.path}/bin/fmha.exe")
    assert [case["outcome"] for case in project.cases()] == ["skipped"] * 6 + ["dry_run"] * 3
    run.stdout.fnmatch_lines(
        ["warning: 4 waivers matched no case here: waiver(kernel=fmha batch=7), *>512,<64*"]
    )


def test_a_model_matches_the_drivers_name_for_it_and_no_other_model(project, fake_gpus):
    fake_gpus(
        "NVIDIA A100-SXM4-40GB,80,40960,GPU-a", "NVIDIA L40S,89,49152,GPU-b", "NVIDIA L4,89,24576,GPU-c"
    )
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(head_dim=[64, 128]))")
    by_model, by_range = 'gpu = ["A100", "L4"], head_dim = 64', 'gpu = ">= sm89", head_dim_v = "!= 64"'
    project.write("waivers.toml", one_waiver(by_model) + one_waiver(by_range))
    project.pytest("test_it.py", "--dry-run")
    assert [case["test"].partition("-d")[2] for case in project.cases() if case["outcome"] == "dry_run"] == [
        "64-b1-h1-L40S]",
        "128-b1-h1-A100_SXM4_40GB]",
    ]


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("precision =", "precison =", 4, "did you mean 'precision'"),
        ('"bf16"', '"bf61"', 4, "did you mean 'bf16'"),
        ('"sm80"', '"H1000"', 4, "did you mean 'H100'"),
        ("[128, 256]", "[]", 4, "empty list"),
        ('"skip"', '"skipp"', 5, "did you mean 'skip'"),
        ("2999-01-31", '"01/02/2999"', 10, "write YYYY-MM-DD"),
        ('"mismatch"', '"mismach"', 15, "did you mean 'mismatch'"),
        ('"xfail"', '"skip"', 15, 'needs action = "xfail"'),
        ('link = "https://example.com/2"', "", 12, "has no link"),
        ("expires = 2999-02", "expire = 2999-02", 18, "did you mean 'expires'"),
        ('outcome = "mismatch"', "head_dim = 64", 15, "it belongs in `when`"),
        ('"> 256,', '"> big,', 21, "must be a whole number"),
        ("causal = true", "casual = true", 22, "did you mean 'causal'"),
        ("causal = true", 'causal = "ture"', 22, "did you mean 'true'"),
        ("causal = true", 'kernel = ">= a"', 22, "only numbers and GPUs have an order"),
        ("causal = true", 'kernel = ""', 22, "give a kernel's name"),
        ("version = 1", "version = 2\nnew_thing = 1", 1, "newer release"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_its_fix(listing, old, new, line, message):
    run = listing(CLEAN.replace(old, new, 1).encode())
    assert run.returncode == 2
    assert re.search(f"w.toml:{line}: .*{re.escape(message)}", run.stderr)


def test_a_bad_file_stops_every_front_door_without_a_traceback(project):
    project.write("waivers.toml", CLEAN.replace("causal", "casual"))
    result, plan = project.pytest("-m", "debug", "--dry-run"), project.cli("plan", "-m", "debug")
    assert (result.ret, plan.returncode) == (pytest.ExitCode.USAGE_ERROR, 2)
    for output in (result.stderr.str(), plan.stderr):
        assert "waivers.toml:22: unknown field 'casual'" in output
        assert len(output.strip().splitlines()) == 1
    project.write("waivers.toml", "#" * (2 << 20))
    assert "above 1 MiB" in project.cli("rules").stderr


def test_a_reason_that_the_locale_cannot_show_is_escaped(project, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (project.path / "waivers.toml").write_bytes(CLEAN.replace("overflow", "Zoe\u0308").encode())
    assert r"Zo\xeb (https" in project.cli("rules").stdout


def test_any_value_is_read_or_refused_with_the_files_name(listing):
    @settings(derandomize=True, max_examples=100, deadline=None, database=None)
    @given(
        st.sampled_from([found.span(1) for found in re.finditer(r'= (".+?"|\[.*?\]|\{.*|[\w-]+)', CLEAN)]),
        st.sampled_from(
            ["[[1]]", "{}", "[{}]", "-1", "1.5", "inf", "true", "07:32:00", "9" * 5000, '"\\u0000"']
        )
        | st.text("<>=!, 01.-+enosm(", max_size=8).map('"{}"'.format),
    )
    def check(span, value):
        run = listing((CLEAN[: span[0]] + value + CLEAN[span[1] :]).encode())
        assert len(re.findall(r" 2999-0", run.stdout)) == 2 or run.stderr.startswith("fmha-harness: w.toml")

    check()


def test_the_audit_finds_idle_shadowed_and_expired_rules_and_untested_features(project):
    for file in (project.path / "rules").glob("[a-z]*.py"):
        file.unlink()
    project.write(
        "rules/mine.py",
        """
        from fmha_harness import Skip, XFail, first_skip, when
        def narrow_first(case): return first_skip((case.head_dim == 256 and case.causal, "no"))
        def wide(case): return first_skip((case.head_dim > 64, "no"))
        def twin(case): return first_skip((case.head_dim > 64, "no"))
        def never_heard(case): return XFail("bug") if case.head_dim == 128 else None
        def idle(case): return first_skip((case.head_dim == 7, "no"))
        def unlisted(case): return None
        def excused(case): return None
        def counts_on_the_skip(case): return [][0] if case.head_dim > 64 else ["-pad-s"]
        old_gpus = when(lambda case, gpu_compute_cap: gpu_compute_cap < 80 and case.causal, Skip("no"))
        """,
    )
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        from rules import *
        test_it = Sweep(
            grid(head_dim=[64, 128, 256], causal=[False, True]),
            rules=[narrow_first, wide, twin, never_heard, idle, counts_on_the_skip, old_gpus],
        )
        test_other = Sweep([FmhaArgs(batch=2), FmhaArgs(batch=3)])
        """,
    )
    project.write("waivers.toml", one_waiver("batch = 2", "2001-01-01") + one_waiver("batch = 9"))
    project.write("pytest.ini", "[pytest]\nfmha_audit_accept = excused")
    run = project.cli("rules", "audit", "test_it.py", "--gpu=sm75,sm80")
    table, _, features = run.stdout.partition("Accepted by fmha_audit_accept: excused")
    assert run.returncode == 1
    assert {" ".join(line.split()) for line in table.splitlines()[2:]} == {
        "narrow_first rules/mine.py:2 shadowed by wide",
        "twin rules/mine.py:4 shadowed by wide",
        "never_heard rules/mine.py:5 shadowed by wide",
        "idle rules/mine.py:6 matches nothing",
        "unlisted rules/mine.py:7 no sweep lists it",
        "waiver(batch=2) waivers.toml:1 expired on 2001-01-01: r (l)",
        "waiver(batch=9) waivers.toml:7 matches nothing",
    }
    assert {"  sm75: causal d=128 d=256", "  sm80: d=128 d=256"} <= set(features.splitlines())
    assert "softcap" in features.partition("in no sweep:")[2].splitlines()[0].split()
    project.write("waivers.toml", "")
    project.write(
        "pytest.ini", "[pytest]\nfmha_audit_accept = excused narrow_first twin never_heard idle unlisted"
    )
    assert project.cli("rules", "audit", "test_it.py", "--gpu=sm75").returncode == 0


@pytest.mark.slow
def test_rules_new_writes_a_rule_that_applies_and_a_test_that_can_fail(project):
    assert project.cli("rules", "new", "no_wide_heads").returncode == 0
    test, rule = "tests/test_rule_no_wide_heads.py", project.path / "rules/no_wide_heads.py"
    project.pytest(test).assert_outcomes(passed=3)
    explained = project.cli("plan", "-m", "debug", "--explain=fp16-s1-d2048-b1-h1", "--gpu=L4")
    assert "=> skipped by no_wide_heads" in explained.stdout
    rule.write_text(edited := rule.read_text().replace("> 1024", "> 64"))
    project.pytest(test).assert_outcomes(passed=2, failed=1)
    for name in ("no_wide_heads", "shapes", "../up", "class", "rule"):
        assert project.cli("rules", "new", name).returncode == 2
    assert rule.read_text() == edited
