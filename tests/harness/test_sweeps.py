"""The carried sweeps and rules decide as NVIDIA's do."""

import runpy
from hashlib import sha256
from pathlib import Path

import pytest

from fmha_harness import FmhaArgs, Sweep
from fmha_harness.devices.catalogue import find_device
from fmha_harness.devices.nvml import Machine
from fmha_harness.kernels.kernel import BUILD_GATES
from fmha_harness.kernels.stock.table import read_table
from fmha_harness.running.runner import Runner
from fmha_harness.running.settings import Settings

ROOT = Path(__file__).parents[2]
FIVE_GATES = BUILD_GATES[:5]


def sweeps_in(name):
    module = runpy.run_path(str(ROOT / "tests/sweeps" / name))
    return [list(sweep.entries()) for sweep in module.values() if isinstance(sweep, Sweep)]


@pytest.fixture(scope="module")
def nine_sweeps():
    return sweeps_in("test_fmha.py")


@pytest.fixture
def launched(monkeypatch):
    """The distinct cases that each sweep would launch."""

    def decide(sweeps, gpu, gates):
        for gate in BUILD_GATES:
            monkeypatch.delenv(gate, raising=False)
        for gate in gates:
            monkeypatch.setenv(gate, "1")
        runner = Runner(Settings(root=ROOT, mock=find_device(gpu), dry_run=True), Machine())
        decisions = [[runner.decide(e.case, e.rules, runner.kernel()) for e in entries] for entries in sweeps]
        assert not [d.stop for sweep in decisions for d in sweep if d.stop and d.stop.effect == "error"]
        return [{d.case for d in sweep if not d.stop} for sweep in decisions]

    return decide


@pytest.mark.parametrize(
    ("gpu", "count", "digest"),  # of the first release's commands
    [
        ("sm70", 360, "37e69e42cb66"),
        ("sm72", 544, "6899eb4cc86b"),
        ("sm75", 496, "d8520c90c427"),
        ("sm80", 1090, "6b10db0a9be6"),
        ("sm86", 1058, "e21905b9973d"),
        ("sm89", 970, "0d869eec5921"),
        ("sm90", 1162, "169dec61132b"),
    ],
)
def test_the_nine_sweeps_keep_their_commands(nine_sweeps, launched, gpu, count, digest):
    by_sweep = launched(nine_sweeps, gpu, FIVE_GATES)
    commands = sorted({" ".join([*case.to_flags(), "-v", "1"]) for cases in by_sweep for case in cases})
    assert (len(commands), sha256("\n".join(commands).encode()).hexdigest()[:12]) == (count, digest)
    assert gpu != "sm80" or list(map(len, by_sweep)) == [432, 432, 144, 96, 48, 24, 26, 32, 0]


@pytest.mark.parametrize("gpu", ["sm89", "sm90"])
def test_a_gate_holds_back_only_what_a_stock_build_lacks(nine_sweeps, launched, gpu):
    gated, opened = (set().union(*launched(nine_sweeps[2:], gpu, gates)) for gates in ([], FIVE_GATES))
    flash = {
        c for c in opened if c.precision in ("fp16", "bf16") and not (c.force_non_flash_attention or c.v1)
    }
    assert gated == flash != opened


@pytest.mark.parametrize("name", ["sliding_window", "fp16_fp32", "bench"])
def test_every_other_sweep_launches_something_on_some_gpu(launched, name):
    sweeps = sweeps_in(f"test_{name}.py")
    by_gpu = [launched(sweeps, gpu, []) for gpu in ("sm89", "sm90")]
    assert all(any(cases) for cases in zip(*by_gpu, strict=True))


@pytest.mark.parametrize("gpu", ["sm89", "sm90", "sm120"])
def test_the_extended_sweeps_select_kernels_that_a_stock_build_has(launched, gpu):
    table, cap = read_table(), find_device(gpu).compute_cap
    flash, chunks, mla, statistics, sage = launched(sweeps_in("test_extended.py"), gpu, [])

    def lacking(cases):
        return {(case.precision, case.head_dim) for case in cases if not table.find(case, cap)}

    e4m3 = {("e4m3", 72 if gpu == "sm90" else 128)}  # no d = 72 on sm90, and no softcap elsewhere
    assert lacking(flash) == e4m3
    assert bool(chunks) == (gpu == "sm90")
    assert lacking(chunks) == set()
    assert (lacking(sage) == set()) == (gpu == "sm89")
    if gpu != "sm89":
        assert lacking(mla | statistics) == ({("e4m3", 576)} if gpu == "sm90" else set())


def test_smoke_touches_every_field_that_the_bundled_binary_has():
    cases = [entry.case for entry in sweeps_in("test_smoke.py")[0]]
    untouched = {
        f for f, default in FmhaArgs()._asdict().items() if all(getattr(c, f) == default for c in cases)
    }
    spellings = FmhaArgs.table.spellings
    ours = {
        field
        for field in untouched
        if all(
            flag.startswith("-x-") for flag in spellings[field].valued_flags() | spellings[field].bare_flags()
        )
    }
    lacked = (
        "sage_block_q sage_block_k sage_block_v skip_softmax_threshold skip_softmax_stat num_grouped_heads"
    )
    assert untouched - ours == {*lacked.split(), "force_non_warp_specialization", "skip_checks"}
    assert ours.isdisjoint({"q_lens", "kv_lens", "window", "alibi_non_causal", "seed", "force_cpu"})


@pytest.mark.slow
def test_a_dry_run_prints_every_command_and_needs_no_binary(project):
    result = project.pytest("-m", "fmha", "--dry-run", "--mock-gpu", "sm80", "-q")
    assert result.ret == 0
    assert len({line for line in result.outlines if line.startswith("bin/fmha.exe ")}) == 1090
    assert "passed" not in result.parseoutcomes()
    assert len({case["test"] for case in project.cases()}) == len(project.cases()) == 9592
