"""The front doors on a stand-in for a stock build of NVIDIA's binary, which has its own table."""

import re
import subprocess
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path
from random import Random

import pytest

from fmha_harness import FmhaArgs, HarnessError
from fmha_harness.kernels.stock.table import read_table

BUILD = Path(__file__).parent / "stock_build"
HEADER, *ROWS = (BUILD / "kernels.csv").read_text().splitlines()
EXE = "bin/fmha.exe"


class Stock:
    """A project whose only binary is the stand-in."""

    def __init__(self, project, monkeypatch):
        self._project, self._monkeypatch = project, monkeypatch
        self._log = project.path / "launches.log"
        (project.path / "bin").mkdir()
        (project.path / EXE).symlink_to(BUILD / "fmha.exe")
        monkeypatch.setenv("STOCK_LOG", str(self._log))

    def build(self, sm, rows=None, fault="1"):
        """Returns the option that mocks its GPU."""
        table = self._project.write("build.csv", "\n".join(rows or rows_of(sm)) + "\n")
        for name, value in {"STOCK_SM": sm, "STOCK_TABLE": table, "STOCK_FAULT": fault}.items():
            self._monkeypatch.setenv(name, str(value))
        return f"--mock-gpu=sm{sm}"

    def launches(self):
        """Since it was last asked: what came of each, its row, and its case."""
        lines = [line.split() for line in self._log.read_text().splitlines()]
        self._log.unlink()
        return [(fate, int(row), FmhaArgs.from_flags(flags)) for fate, row, *flags in lines]


@pytest.fixture
def stock(project, monkeypatch):
    return Stock(project, monkeypatch)


def rows_of(sm):
    return [row for row in ROWS if row.startswith(f"{sm},")]


def reproducers(output):
    return [FmhaArgs.from_flags(flags.split()) for flags in re.findall(r"reproduce: \S+ (.*)", output)]


@pytest.mark.parametrize("sm", [80, 86, 89, 90, 100, 120])
@pytest.mark.slow
def test_a_whole_build_is_green_with_no_gate_set(project, stock, sm):
    gpu = stock.build(sm)
    swept = project.pytest("-m", "debug or smoke", gpu)
    assert (swept.ret, "warning:" in swept.stdout.str()) == (0, False)
    assert project.outcomes()["test_default"] == "passed"
    assert swept.parseoutcomes()["passed"] > 20
    in_sweeps = Counter(fate for fate, _, _ in stock.launches())

    checked = project.cli("check", EXE, gpu, "-v", "--report=report.jsonl")
    assert checked.returncode == 0
    outcomes = Counter(case["outcome"] for case in project.cases())
    assert (outcomes.keys(), outcomes["passed"] >= 150) == ({"passed", "skipped"}, True)
    assert f"reached {len(rows_of(sm))} of {len(rows_of(sm))} rows" in checked.stdout
    assert re.search(rf"kernel_table: the stock table has no .*int8.* kernel for sm{sm}", checked.stdout)
    assert "cpu_budget_rule" not in checked.stdout
    launches = stock.launches()
    assert {1, 17, 129, 257} <= {case.min_seq_len for _, _, case in launches if case.fix_s}
    long = {(case.precision, case.layout) for _, _, case in launches if case.min_seq_len > 8192}
    assert long >= {(case.precision, case.layout) for fate, _, case in launches if fate != "lacked"}
    for fates in (in_sweeps, Counter(fate for fate, _, _ in launches)):
        assert "misused" not in fates
        assert (fates["specialized"] > fates.total() / 2) == (sm == 90)


@pytest.mark.parametrize("sm", [89, 90])
@pytest.mark.slow
def test_the_standard_tier_reaches_every_kernel_and_names_those_that_are_missing_or_wrong(project, stock, sm):
    rows = rows_of(sm)
    missing = next(row for row in rows if "e4m3" in row and ",bf16," in row)
    wrong = next(row for row in rows if row.startswith(f"{sm},fp16_fp32,fp16_fp32,paged_kv"))
    built = [f"{row},FAILED" if row == wrong else row for row in rows if row != missing]
    gpu = stock.build(sm, built, fault="d == 104")
    checked = project.cli("check", EXE, gpu, "-v", "--tier=standard", "--no-shrink", "--report=report.jsonl")
    assert checked.returncode == 1
    failed = [case for case in project.cases() if case["outcome"] not in ("passed", "skipped")]
    cases = [(case["outcome"], FmhaArgs.from_id(case["id"])) for case in failed]
    assert {(outcome, case.precision[:4], case.head_dim) for outcome, case in cases} == {
        ("unsupported", "e4m3", 192),
        ("mismatch", "fp16", 104),
    }
    assert failed[0]["id"] in checked.stdout
    assert "give a table of its own" in checked.stdout
    assert f"reached {len(rows) - 1} of {len(rows)} rows" in checked.stdout
    assert re.search(r"Not reached: e4m3\w* to bf16 .* d=192", checked.stdout)
    launches = stock.launches()
    assert not [case for fate, _, case in launches if fate == "misused"]
    reached = {(row, case.head_dim) for _, row, case in launches if row}
    assert len(reached) == sum(len(row.split(",")[11].split()) for row in built)


@pytest.mark.slow
def test_zeros_on_the_long_rows_of_any_one_kind_of_kernel_fail_check(project, stock):
    rows = rows_of(90)
    gpu = stock.build(90, [f"{row},ZEROS" for row in rows], fault="longest > 8192")
    checked = project.cli("check", EXE, gpu, "--cpu-budget=none", "--report=report.jsonl")
    assert checked.returncode == 1
    launches = stock.launches()
    assert "misused" not in {fate for fate, _, _ in launches}
    failed = [FmhaArgs.from_flags(c["argv"][1:]) for c in project.cases() if c["outcome"] == "mismatch"]
    assert len({row for _, row, case in launches if case in failed}) == len(rows)
    smallest = next(line for line in project.lines() if line["type"] == "shrunk")["case"]["argv"]
    assert (FmhaArgs.from_flags(smallest[1:]).min_seq_len, "-range-v" in smallest) == (8193, True)


@pytest.mark.parametrize("wrap", [[], ["--fmha-wrap=env"]], ids=["plain", "wrapped"])
def test_a_sweep_launches_again_where_zeros_would_pass_and_names_the_launch_that_failed(project, stock, wrap):
    gpu = stock.build(90, [f"{row},ZEROS" for row in rows_of(90)], fault="longest > 100")
    project.write(
        "test_it.py",
        """
        from fmha_harness import *

        def sweep(s, flags):
            case = FmhaArgs(s, s, 32, force_non_warp_specialization=False)
            return Sweep([case.with_flags(flags.split())])

        test_short = sweep(96, "")
        test_own_data = sweep(128, "")
        test_fp16 = sweep(8192, "")
        test_bf16 = sweep(4096, "-bf16")
        test_ragged = sweep(8192, "-b 2 -min-s 1")
        test_e4m3 = sweep(512, "-e4m3")
        test_small_output_scale = sweep(128, "-e4m3 -scale-bmm2 0.01")
        test_no_v = sweep(128, "-range-v 1")
        test_wide_epsilon = sweep(128, "-epsilon 0.5")
        test_huge_epsilon = sweep(128, "-epsilon 1")
        """,
    )
    project.pytest("test_it.py", gpu, *wrap)
    outcomes = project.outcomes()
    assert (outcomes.pop("test_short"), outcomes.pop("test_huge_epsilon")) == ("passed", "unverified")
    assert set(outcomes.values()) == {"mismatch"}
    assert len(stock.launches()) == 3 + 2 * 7
    for case in project.cases()[2:-1]:
        own = [EXE, *FmhaArgs.from_id(case["id"]).to_flags()]
        codes = [subprocess.run(argv, capture_output=True).returncode for argv in (own, case["argv"])]
        assert (codes, case["argv"][0] == "env") == ([0, 1], bool(wrap))
        assert "second launch" in case["output"]


@pytest.mark.slow
def test_a_rule_that_is_suggested_for_failures_of_second_launches_fits_their_cases(project, stock):
    gpu = stock.build(80, [f"{row},ZEROS" for row in rows_of(80)], fault="longest > 8192")
    cases = "grid(seq_len=[128, 256, 16384], head_dim=16, precision=['fp16', 'bf16'])"
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep({cases})")
    project.pytest("test_it.py", gpu).assert_outcomes(passed=4, failed=2)
    project.write("rules/known.py", project.cli("rules", "suggest", "report.jsonl").stdout)
    project.pytest("test_it.py", gpu).assert_outcomes(passed=4, xfailed=2)


def test_run_launches_again_too(project, stock):
    stock.build(80, [f"{row},ZEROS" for row in rows_of(80)], fault="longest > 8192")
    for case, code in (("fp16-s16384-d64-b1-h1", 1), ("-b 1 -h 1 -s 16384", 1), ("-b 1 -h 1 -s 8192", 0)):
        ran = project.cli("run", EXE, *case.split())
        assert (ran.returncode, "-range-v 2" in ran.stderr, len(stock.launches())) == (code, True, 2)
    assert "unverified: with an -epsilon" in project.cli("run", EXE, "-b", "1", "-epsilon", "2").stderr


@pytest.mark.parametrize(
    ("rule", "part"),
    [
        ("case.seq_len > 8192", "rows of more than 8192 keys"),
        (
            "case.seq_len > 8192 and case.precision == 'bf16'",
            "rows of more than 8192 keys in bf16 *, and 5 more",
        ),
        ("case.layout == 'separate_q_k_v'", "the kernels bf16 separate_q_k_v tiled d=192/128"),
    ],
    ids=["long rows", "some long rows", "a row"],
)
@pytest.mark.slow
def test_a_part_with_only_unverified_cases_is_the_verdict(project, stock, rule, part):
    project.write(
        "rules/lax.py",
        f"""
        from fmha_harness import rule

        @rule(kernels="*")
        def lax(case):
            return ["-epsilon", "1"] if {rule} else None
        """,
    )
    checked = project.cli("check", EXE, stock.build(100))
    assert checked.returncode == 1
    assert fnmatch(checked.stdout.splitlines()[-1], f"UNVERIFIED: *: no case was verified for {part}")


@pytest.mark.slow
def test_a_build_without_the_optional_gates_is_green_and_says_what_it_lacks(project, stock, monkeypatch):
    plain = [row for row in rows_of(89) if "_fp32" not in row]
    gpu = stock.build(89, plain)
    checked = project.cli("check", EXE, gpu, "-v")
    assert (checked.returncode, "Not reached" in checked.stdout) == (0, False)
    for rows, gate in ((12, "ENABLE_HMMA_FP32"), (10, "ENABLE_SM89_QMMA")):
        assert f"  kernels in {rows} rows of the table: the build was made without {gate}" in checked.stdout
    assert project.pytest("-m", "debug or smoke", gpu).ret == 0

    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(precision='fp16_fp32'))")
    project.pytest("test_it.py", gpu).assert_outcomes(skipped=1)
    stock.build(89, [*plain, rows_of(89)[-1]])  # one row of the gate's, so the others are missing
    project.pytest("test_it.py", gpu).assert_outcomes(failed=1)
    stock.build(89, plain)
    monkeypatch.setenv("ENABLE_HMMA_FP32", "1")
    project.pytest("test_it.py", gpu).assert_outcomes(failed=1)


@pytest.mark.slow
def test_a_build_without_its_gpus_gate_verifies_nothing(project, stock):
    checked = project.cli("check", EXE, stock.build(100, rows_of(90)), "--report=report.jsonl")
    assert {case["outcome"] for case in project.cases()} == {"skipped"}
    assert (checked.returncode, "the build was made without ENABLE_SM100" in checked.stdout) == (1, True)


@pytest.mark.parametrize(("sm", "added"), [(100, ",,72 "), (120, ",,64 128 ")])
@pytest.mark.slow
def test_a_build_of_an_earlier_release_is_green(project, stock, sm, added):
    gpu = stock.build(sm, [row.replace(added, ",,") for row in rows_of(sm)])
    checked = project.cli("check", EXE, gpu)
    assert (checked.returncode, "the build is of a release without" in checked.stdout) == (0, True)
    assert project.pytest("-m", "debug", gpu).ret == 0
    assert project.outcomes()["test_default"] == "passed"


def test_long_rows_are_left_out_where_the_checker_would_run_out_of_memory(project, stock, fake_gpus):
    stock.build(86)
    fake_gpus("NVIDIA GeForce RTX 3050,86,4096,GPU-a")
    checked = project.cli("check", EXE, "-v")
    assert (checked.returncode, "checker_memory_rule" in checked.stdout) == (0, True)
    assert "  rows of more than 8192 keys: no such case passed" in checked.stdout


@pytest.mark.slow
def test_a_table_of_your_own_says_what_must_run(project, stock):
    extra = "100,bf16,bf16,packed_qkv,0,0,1,0,any,any,,64"
    gpu = stock.build(100, [*rows_of(100), extra])
    project.write(
        "test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(precision=['bf16', 'fp16']))"
    )
    project.pytest("test_it.py", gpu).assert_outcomes(passed=1, skipped=1)  # outside the table, but tested
    project.write("mine.csv", "\n".join([HEADER, extra, extra.replace("bf16", "fp16")]))
    project.pytest("test_it.py", gpu, "--fmha-kernel-table=mine.csv").assert_outcomes(passed=1, failed=1)
    checked = project.cli("check", EXE, gpu, "--kernel-table=mine.csv", "--no-shrink")
    assert (checked.returncode, "reached 1 of 2 rows of mine.csv" in checked.stdout) == (1, True)


@pytest.mark.slow
def test_an_architecture_that_the_table_lacks_is_probed_with_one_notice(project, stock):
    gpu = stock.build(121, [row.replace("120", "121", 1) for row in rows_of(120) if "bf16" not in row])
    checked = project.cli("check", EXE, gpu)
    assert (checked.returncode, checked.stdout.count("each case is probed")) == (0, 1)
    assert Counter(fate for fate, _, _ in stock.launches()).keys() == {"ran", "lacked"}
    stock.build(121, rows_of(120))  # a stock build has nothing for it, and nothing is not green
    assert project.cli("check", EXE, gpu).returncode != 0
    assert project.pytest("-m", "smoke", gpu).ret == 1


def test_check_applies_the_projects_architecture_rule(project, stock):
    gpu = stock.build(100)
    path = project.path / "rules/architectures.py"
    ours = 'def architecture_rule(case):\n    return Skip("no bf16") if case.precision == "bf16" else None\n'
    path.write_text(f"{path.read_text()}\n{ours}")
    assert "architecture_rule: no bf16" in project.cli("check", EXE, gpu, "-v").stdout
    assert "bf16" not in {case.precision for _, _, case in stock.launches()}


@pytest.mark.parametrize(
    ("fault", "flags", "least"),
    [
        ("longest % 64 == 1 && longest > 64", "-s 2048 -min-s 1025 -fix-s", (96, 65, None)),
        ("longest > 200", "-s 4096", (256, 201, None)),
        ("queries > 2 && longest > 40", "-s 1024 -min-s 128 -s-q 63 -paged-kv", (64, 41, 3)),
    ],
)
def test_shrinking_reaches_odd_lengths_and_asks_only_what_the_checker_answers(
    project, stock, fault, flags, least
):
    stock.build(80, [f"{row},FAILED" for row in rows_of(80)], fault)
    shrunk = project.cli("shrink", EXE, *f"-b 3 -h 4 -sliding-window-size 500 {flags}".split())
    case = reproducers(shrunk.stdout)[-1]
    assert (case.seq_len, case.min_seq_len, case.seq_len_q, case.fix_s) == (*least, True)
    assert not [case for fate, _, case in stock.launches() if fate == "misused"]


def test_a_case_that_the_checker_cannot_answer_is_told_so(project, stock):
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep([FmhaArgs(100, 100)])")
    result = project.pytest("test_it.py", stock.build(80))
    result.stdout.fnmatch_lines(["*no softmax for s = 100*can answer*-s 128 *-min-s 100 *-fix-s*"])


def test_the_carried_table_is_the_stock_one_however_it_is_saved(tmp_path):
    lines = [line.upper().replace(",", " ; ") + ";" for line in (HEADER, *ROWS)]
    path = tmp_path / "saved.csv"
    path.write_bytes("\r\n".join(["# my build", *lines, ";;;", ""]).encode("utf-8-sig"))
    assert read_table(path).rows == read_table().rows


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEADER, "lists no kernel"),
        ("\n".join(ROWS), "t.csv:1: the header needs one column 'sm'"),
        (f"{HEADER}\n{ROWS[0].replace('80', '#REF!', 1)}", "sm can't be '#ref!'"),
        (f"{HEADER}\n\n{ROWS[0].replace('bf16', 'bf61', 1)}", "t.csv:3: type .* did you mean 'bf16'"),
        (f"{HEADER}\n{ROWS[0].replace(' ', ',')}", "only spaces go between head sizes"),
        (f"{HEADER}\n{ROWS[0].replace('80', '8.0', 1)}", "sm can't be '8.0'; write it as 90"),
        ("x" * (2 << 20), "above 1 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_table_is_a_clear_error(tmp_path, text, words):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(HarnessError, match=words):
        read_table(tmp_path / "t.csv")


def test_a_damaged_table_is_refused_or_gives_cases_that_can_be_built(tmp_path):
    draw, path, fates = Random(0), tmp_path / "t.csv", Counter()
    for _ in range(300):
        cells = draw.choice(ROWS).split(",")
        cells[draw.randrange(12)] = draw.choice([*draw.choice(ROWS).split(","), '"', "\0", "-1", "int8", "é"])
        path.write_text(f"{HEADER}\n{','.join(cells)}")
        try:
            [row] = read_table(path).rows
        except HarnessError as error:
            fates["refused"] += str(path) in str(error)
        else:
            fates["read"] += row.family.case(row.head_sizes[0]).layout == cells[3]
    assert (fates.total(), min(fates.values()) > 20) == (300, True)
