"""The carried sweeps and rules decide as NVIDIA's do."""

import runpy
from pathlib import Path

import pytest

from fmha_harness import FmhaArgs, Sweep
from fmha_harness.devices.catalogue import find_device
from fmha_harness.devices.nvml import Machine
from fmha_harness.kernels.kernel import BUILD_GATES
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
    ("gpu", "gates", "count"),
    [
        ("sm70", FIVE_GATES, 360),
        ("sm72", FIVE_GATES, 544),
        ("sm75", FIVE_GATES, 496),
        ("sm86", FIVE_GATES, 1058),
        ("sm89", FIVE_GATES, 970),
        ("sm90", FIVE_GATES, 1162),
        ("sm90", ["ENABLE_SM90"], 658),
        ("sm90", [], 0),
        ("sm120", FIVE_GATES, 0),
    ],
)
def test_distinct_commands_for_each_gpu(nine_sweeps, launched, gpu, gates, count):
    assert len(set().union(*launched(nine_sweeps, gpu, gates))) == count


def test_distinct_commands_by_sweep_on_sm80(nine_sweeps, launched):
    assert [len(cases) for cases in launched(nine_sweeps, "sm80", [])] == [
        432,
        432,
        144,
        96,
        48,
        24,
        26,
        32,
        0,
    ]


@pytest.mark.parametrize(
    ("gpu", "head_dims"), [("sm100", {80}), ("sm120", {16, 32, 40, 64, 80, 128, 160, 256})]
)
def test_stock_blackwell_builds_hold_only_flash_kernels(nine_sweeps, launched, gpu, head_dims):
    cases = set().union(*launched(nine_sweeps, gpu, BUILD_GATES))
    assert {case.head_dim for case in cases} == head_dims
    assert not any(c.v1 or c.force_non_flash_attention or c.use_tma or c.precision == "int8" for c in cases)


@pytest.mark.parametrize("name", ["extended", "sliding_window", "fp16_fp32", "bench"])
def test_every_other_sweep_launches_something_on_some_gpu(launched, name):
    sweeps = sweeps_in(f"test_{name}.py")
    by_gpu = [launched(sweeps, gpu, BUILD_GATES) for gpu in ("sm89", "sm90")]
    assert all(any(cases) for cases in zip(*by_gpu, strict=True))


def test_smoke_touches_every_field_that_the_bundled_binary_has():
    cases = [entry.case for entry in sweeps_in("test_smoke.py")[0]]
    untouched = {
        f for f, default in FmhaArgs()._asdict().items() if all(getattr(c, f) == default for c in cases)
    }
    lacked = "sage_block_q sage_block_k sage_block_v skip_softmax_threshold skip_softmax_stat chunk_size"
    no_feature = "torch_device recipe quantizer kv_precision backward dropout_p "
    no_feature += "num_grouped_heads force_non_warp_specialization skip_checks mask_pattern probe extra_flags"
    assert untouched <= {*lacked.split(), *no_feature.split()}


@pytest.mark.slow
def test_a_dry_run_prints_every_command_and_needs_no_binary(project):
    result = project.pytest("-m", "fmha", "--dry-run", "--mock-gpu", "sm80", "-q")
    assert result.ret == 0
    assert len({line for line in result.outlines if line.startswith("bin/fmha.exe ")}) == 1090
    assert "passed" not in result.parseoutcomes()
    assert len({case["test"] for case in project.cases()}) == len(project.cases()) == 9592
