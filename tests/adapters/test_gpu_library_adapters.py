"""The adapters of GPU libraries, on CPU stand-ins that have those libraries' signatures and conventions."""

import importlib.util
import inspect
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from fmha_harness import FmhaArgs
from fmha_harness.errors import SetupError
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.kernels.worker.loader import load

STANDINS = Path(__file__).parent / "standins"
LIBRARIES = {"flash_attn", "flash_attn_interface", "flashinfer", "xformers"}
ADAPTERS = {"flash_attn2", "flash_attn3", "flash_attn4", "flashinfer", "torch_varlen", "xformers"}
ADAPTERS |= {"flashinfer_fmha_v2"}
CASES = {
    "plain": {"precision": "bf16"},
    "scale": {"scale_bmm1": 0.3, "softcap": 2.0, "num_kv_heads": 2},
    "causal": {"causal": True, "save_softmax": True, "q_lens": (5, 9), "kv_lens": (9, 5)},
    "empty": {"save_softmax": True, "q_lens": (2, 0, 2), "kv_lens": (0, 3, 7), "batch": 3},
    "left": {"window": (2, None)},
    "local": {"window": (2, 0)},
    "causal window": {"window": (0, 3), "causal": True},
    "right": {"window": (None, 1)},
    "alibi": {"alibi_non_causal": True},
    "causal alibi": {"alibi": True, "save_softmax": True, "q_lens": (3, 3), "kv_lens": (9, 2)},
    "local alibi": {"alibi": True, "save_softmax": True, "window": (2, 0)},
    "wide alibi": {"alibi_non_causal": True, "save_softmax": True, "window": (9, 0)},
    "chunk": {"chunk_size": 4},
    "dv": {"head_dim": 192, "head_dim_v": 128},
    "pages": {"seq_len": 515, "q_lens": (1, 2), "kv_lens": (512, 515)},
    "grouped": {"num_kv_heads": 2, "causal": True, "q_lens": (3, 3), "kv_lens": (9, 5)},
    "sinks": {"sinks": True, "save_softmax": True, "causal": True, "q_lens": (9, 9), "kv_lens": (5, 5)},
    "bias": {"bias": "hiding", "num_kv_heads": 2},
    "tree": {"tree_mask": "any", "causal": True, "q_lens": (4, 5), "kv_lens": (9, 5)},
    "append": {"append": True, "causal": True, "q_lens": (3, 3), "kv_lens": (9, 3), "num_kv_heads": 2},
    "append alibi": {"append": True, "alibi": True, "save_softmax": True, "q_lens": (3, 3)},
    "rotary": {"append": True, "rotary": "half", "causal": True, "q_lens": (3, 3), "kv_lens": (9, 3)},
    "rotary decode": {"append": True, "rotary": "full", "rotary_interleaved": True, "q_lens": (1, 1)},
    "rotary in place": {"append": True, "rotary": "full", "q_lens": (3, 3)},
    "decode": {
        "q_lens": (1, 1),
        "kv_lens": (9, 2),
        "window": (3, 1),
        "save_softmax": True,
        "num_kv_heads": 2,
    },
    "decode beside no query": {"q_lens": (1, 0), "kv_lens": (9, 5), "num_kv_heads": 2},
    "strided": {
        "probe": "strided",
        "seq_len": 140,
        "q_lens": (130, 3),
        "kv_lens": (140, 9),
        "save_softmax": True,
    },
    "long dv": {"head_dim": 192, "head_dim_v": 128, "seq_len": 70, "q_lens": (70, 3), "kv_lens": (70, 9)},
    "capped decode": {"q_lens": (1, 1), "causal": True, "scale_bmm1": 0.3, "softcap": 2.0},
}
ALIBI = {"alibi", "causal alibi", "local alibi", "wide alibi"}
APPEND = {"append", "rotary", "rotary decode"}
SOFTCAP = {"scale", "capped decode"}
WITHOUT_LSE = {"plain", "pages", "grouped"}
BANDS = WITHOUT_LSE | {"causal", "empty", "left", "local", "causal window", "right", "decode"}
BANDS |= {"decode beside no query", "strided"}
DV = {"dv", "long dv"}
FLASH2, FLASH3 = BANDS | SOFTCAP | ALIBI, BANDS | SOFTCAP | DV | {"chunk"}
TAKES = {
    "flash-attn2": FLASH2,
    "flash-attn2-varlen": FLASH2 - {"decode beside no query"},
    **dict.fromkeys(["flash-attn2-paged", "flash-attn2-kvcache"], FLASH2 | APPEND | {"append alibi"}),
    **dict.fromkeys(["flash-attn3", "flash-attn3-varlen"], FLASH3),
    **dict.fromkeys(["flash-attn3-paged", "flash-attn3-kvcache"], FLASH3 | APPEND),
    **dict.fromkeys(
        ["flash-attn4", "flash-attn4-varlen", "flash-attn4-paged"], BANDS | SOFTCAP | DV | {"sinks"}
    ),
    **dict.fromkeys(
        ["flashinfer", "flashinfer-paged"], BANDS - {"right", "decode"} | SOFTCAP | DV | {"tree"}
    ),
    "flashinfer-decode": {"decode", "capped decode"},
    **dict.fromkeys(["torch-varlen", "torch-varlen-paged"], BANDS - {"decode beside no query"}),
    "xformers": WITHOUT_LSE | DV | {"left", "local", "causal window", "right", "bias"},
    "xformers-varlen": WITHOUT_LSE | DV | {"local", "causal window"},
    "xformers-paged": WITHOUT_LSE,
}


def case(name, **others):
    usual = {"precision": "fp16_fp32", "seq_len": 9, "batch": 2, "num_head": 4, "probe": "quick"}
    return FmhaArgs(**usual | CASES[name] | others)


@pytest.fixture
def on_standin(monkeypatch):
    def subject(name):
        loaded = load(name, Path.cwd())
        assert loaded.claims.devices == ("cuda",)
        loaded.claims = replace(loaded.claims, devices=("cpu",))
        return loaded

    monkeypatch.syspath_prepend(STANDINS)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    for name in imported():
        monkeypatch.delitem(sys.modules, name)
    yield subject
    for name in imported():
        del sys.modules[name]


def imported():
    return [
        name
        for name in sys.modules
        if name.partition(".")[0] in LIBRARIES or name.removeprefix("fmha_harness.adapters.") in ADAPTERS
    ]


@pytest.mark.parametrize("adapter", TAKES)
def test_every_convention_is_translated(on_standin, monkeypatch, adapter):
    if adapter.startswith("torch-varlen"):
        varlen = pytest.importorskip("torch.nn.attention.varlen")
        if "num_splits" not in inspect.signature(varlen.varlen_attn).parameters:
            pytest.skip("the stand-in is for the operator of torch 2.13")
        operator = importlib.import_module("varlen_operator").varlen_attn
        monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", operator)
    subject = on_standin(adapter)
    assert {name for name in CASES if not subject.refusal(case(name))} == TAKES[adapter]
    for name in sorted(TAKES[adapter]):
        answer = execute(subject, case(name).to_flags())
        assert answer.code == 0, (name, answer.stdout, answer.stderr)


FMHA_V2 = [
    {"precision": "bf16"},
    {
        "causal": True,
        "scale_bmm1": 0.3,
        "save_softmax": True,
        "num_kv_heads": 2,
        "q_lens": (5, 9),
        "kv_lens": (9, 9),
    },
    {"window": (2, 0), "head_dim": 128},
    {"causal": True, "chunk_size": 4},
    {"softcap": 2.0, "head_dim": 128, "save_softmax": True},
    {"precision": "e4m3", "causal": True, "save_softmax": True},
    {"head_dim": 192, "head_dim_v": 128},
]


@pytest.mark.parametrize(
    ("adapter", "settings"),
    [
        ("flashinfer-fmha-v2", FMHA_V2[:-1]),
        ("flashinfer-fmha-v2-packed", [FMHA_V2[at] | {"save_softmax": False} for at in (0, 2, 3, 4, 5)]),
        ("flashinfer-fmha-v2-paged", [setting | {"save_softmax": False} for setting in FMHA_V2[:-1]]),
        ("flashinfer-fmha-v2-separate", [FMHA_V2[2], FMHA_V2[-1]]),
        ("flashinfer-paged", [{"kv_precision": "e4m3", "probe": "strided", "causal": True}]),
        ("flashinfer-decode", [{"kv_precision": "e4m3", "q_lens": (1, 1), "save_softmax": True}]),
        ("flashinfer-nvfp4", [{"kv_precision": "nvfp4", "num_kv_heads": 2, "causal": True}]),
        ("flash-attn3-fp8", [{"precision": "e4m3", "num_kv_heads": 2, "min_seq_len": 9, "causal": True}]),
    ],
)
def test_quantized_inputs_and_nvidias_layouts_are_translated(on_standin, adapter, settings):
    subject = on_standin(adapter)
    for setting in settings:
        answer = execute(subject, case("plain", **{"precision": "fp16_fp32"} | setting).to_flags())
        assert answer.reading.outcome == "passed", (setting, answer.stdout, answer.stderr)


@pytest.mark.parametrize(
    ("adapter", "owner", "function", "parameter", "value"),
    [
        ("flash-attn2-kvcache", "flash_attn", "flash_attn_with_kvcache", "num_splits", 7),
        ("flash-attn2-paged", "flash_attn", "flash_attn_with_kvcache", "num_splits", 7),
        ("flash-attn3-kvcache", "flash_attn_interface", "flash_attn_with_kvcache", "num_splits", 7),
        ("flash-attn3-paged", "flash_attn_interface", "flash_attn_with_kvcache", "num_splits", 7),
        ("flash-attn4-paged", "flash_attn.cute", "flash_attn_varlen_func", "num_splits", 7),
        ("flashinfer-decode", "flashinfer", "BatchDecodeWithPagedKVCacheWrapper", "use_tensor_cores", False),
    ],
)
def test_a_varied_value_reaches_the_library(
    on_standin, monkeypatch, adapter, owner, function, parameter, value
):
    standin = importlib.import_module(owner)
    monkeypatch.setattr(standin, function, spy := Mock(wraps=getattr(standin, function)))
    varied = case("capped decode", vary=((parameter, str(value)),))
    assert execute(on_standin(adapter), varied.to_flags()).code == 0
    assert {call.kwargs[parameter] for call in spy.call_args_list} == {value}


@pytest.mark.parametrize(
    ("fields", "refusing"),
    [
        ({"head_dim": 160}, {10}),
        ({"head_dim": 256}, set()),
        ({"head_dim": 20}, {8, 9, 10, 12}),
        ({"backward": True}, {8, 12}),
        ({"backward": True, "head_dim": 192, "head_dim_v": 128, "num_kv_heads": 2}, {8, 9, 12}),
    ],
)
def test_flash_attn4_has_the_limits_of_its_gpu(on_standin, monkeypatch, fields, refusing):
    subject = on_standin("flash-attn4")
    for major in (8, 9, 10, 12):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda major=major: (major, 0))
        assert bool(subject.refusal(case("plain", **fields))) == (major in refusing)


def test_flash_attn3_has_a_dv_of_its_own_only_on_sm90(on_standin, monkeypatch):
    subject = on_standin("flash-attn3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    assert "except on sm90" in subject.refusal(case("dv"))


@pytest.mark.parametrize("form", ["", "-varlen", "-paged", "-kvcache"])
def test_causal_decode_of_grouped_heads_takes_flash_attn2s_own_path(on_standin, form):
    folds = importlib.import_module("flash2_operator").FOLDS
    folds.clear()
    decode = case("capped decode", num_kv_heads=2)
    assert execute(on_standin(f"flash-attn2{form}"), decode.to_flags()).code == 0
    assert set(folds) == {True}


@pytest.mark.parametrize(("slack", "fits"), [(0, False), (1, True), (None, True)])
def test_flash_attn2_is_refused_only_the_appends_that_it_rejects(on_standin, slack, fits):
    subject = on_standin("flash-attn2-kvcache")
    small = case("capped decode", append=True, num_kv_heads=1, kv_lens=(3, 2), cache_slack=slack)
    assert (subject.refusal(small) is None) == fits
    subject.refusal = lambda case: None
    assert (execute(subject, small.to_flags()).code == 0) == fits


def test_a_call_without_queries_has_gradients(on_standin):
    training = case("plain", q_lens=(2, 0), kv_lens=(5, 7), backward=True)
    assert execute(on_standin("flash-attn2"), training.to_flags()).code == 0


@pytest.mark.parametrize("use_tensor_cores", ["True", "False"])
def test_flashinfer_decodes_from_views(on_standin, use_tensor_cores):
    views = case("decode", probe="strided", vary=(("use_tensor_cores", use_tensor_cores),))
    assert execute(on_standin("flashinfer-decode"), views.to_flags()).code == 0


MORE_QUERIES = {"q_lens": (12, 12), "kv_lens": (4, 3), "seq_len_q": 12}
LONG = {"seq_len": 400, "q_lens": (400, 3), "kv_lens": (400, 9), "tree_mask": "any"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "sizes", "wrong", "right"),
    [
        ("flash-attn2", MORE_QUERIES, [(None, 4), (1, None), (1, 9)], [(None, 2), (None, 11), (4, None)]),
        ("flash-attn2-kvcache", MORE_QUERIES | {"cache_slack": 2}, [(None, 6), (4, 6)], [(None, 5), (1, 6)]),
        ("flashinfer", LONG, [(100, None)], [(100, 0), (400, None)]),
    ],
)
def test_a_librarys_own_fault_is_expected_just_where_it_shows(
    project, monkeypatch, adapter, sizes, wrong, right
):
    project.write(
        "on_the_cpu.py",
        """
        import torch
        import fmha_harness

        declare = fmha_harness.kernel
        fmha_harness.kernel = lambda **declared: declare(**declared | {"devices": "cpu"})
        torch.cuda.get_device_capability = lambda *_: (9, 0)
        """,
    )
    library = "flashinfer" if adapter == "flashinfer" else "flash_attn"
    source = STANDINS / ("flashinfer.py" if adapter == "flashinfer" else "flash_attn/__init__.py")
    project.write(f"first/{library}.py", f"import on_the_cpu\n{source.read_text()}")
    monkeypatch.setenv("PYTHONPATH", f"{project.path / 'first'}:{project.path}:{STANDINS}")
    fields = {"precision": "fp16_fp32", "seq_len": 12, "batch": 2, "num_head": 2, "probe": "quick"} | sizes
    project.write(
        "test_windows.py",
        f"""
        from fmha_harness import FmhaArgs, Sweep

        test_all = Sweep([FmhaArgs(**{fields}, window=window) for window in {wrong + right}])
        """,
    )
    project.pytest("test_windows.py", f"--fmha-kernel={adapter}")
    found = [(case["outcome"], "xfail" in str(case["rules"])) for case in project.cases()]
    assert found == [("xfailed", True)] * len(wrong) + [("passed", False)] * len(right)


def test_a_library_with_another_convention_fails(on_standin, monkeypatch):
    subject = on_standin("flash-attn2")
    standin = importlib.import_module("flash_attn")
    honest = standin.flash_attn_func

    def exclusive_window(*args, window_size, **options):
        return honest(*args, window_size=(window_size[0] - 1, window_size[1]), **options)

    monkeypatch.setattr(standin, "flash_attn_func", exclusive_window)
    assert "FAILED" in execute(subject, case("local").to_flags()).stdout


def test_flash_attn3_is_not_asked_for_what_it_lacks(on_standin, monkeypatch):
    standin = importlib.import_module("flash_attn_interface")
    newer = standin.flash_attn_func

    def released(q, k, v, softmax_scale, causal, window_size, attention_chunk, softcap, deterministic):
        return newer(q, k, v, softmax_scale, causal, window_size=window_size, softcap=softcap)

    monkeypatch.setattr(standin, "flash_attn_func", released)
    subject = on_standin("flash-attn3")
    assert execute(subject, case("scale").to_flags()).code == 0
    assert "no return_attn_probs" in subject.refusal(case("causal"))
    assert "above d = 192" in subject.refusal(FmhaArgs(head_dim=256, backward=True))
    assert subject.refusal(FmhaArgs(head_dim=192, backward=True)) is None


def test_an_older_jax_loads_and_is_asked_for_no_lse(project):
    project.write(
        "jax.py",
        """
        import inspect, types

        def attention(query, key, value, bias, mask, *, scale, is_causal, local_window_size): ...

        def jit(function, static_argnames):
            inspect.signature(function).bind_partial(**dict.fromkeys(static_argnames))

        nn, default_backend = types.SimpleNamespace(dot_product_attention=attention), lambda: "cpu"
        """,
    )
    assert "only from 0.8.1" in project.cli("run", "jax", "-x-fp32", "-save-softmax").stderr


@pytest.mark.slow
def test_flex_knows_that_it_was_sent_to_the_cpu(project):
    project.write(
        "beside_a_gpu.py",
        """
        import torch
        from fmha_harness.adapters.torch_flex import attention

        torch.accelerator.is_available = lambda: True
        """,
    )
    run = project.cli(
        "run", "beside_a_gpu.py:attention", "-b", "1", "-s", "8", "-x-device", "cpu", "-x-backward"
    )
    assert "no backward pass on a CPU" in run.stderr


def test_without_a_gpu_the_error_says_so(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STANDINS))
    result = project.cli("check", "flash-attn4-paged")
    assert result.returncode == 2
    assert "the kernel needs cuda" in result.stderr


def test_xformers_without_mslk_says_where_that_comes_from(project, monkeypatch):
    project.write("xformers/ops/fmha/attn_bias.py", "from mslk.attention.fmha.attn_bias import *")
    project.write("mslk.py", "raise ModuleNotFoundError(name='mslk')")
    result = project.cli("check", "xformers")
    assert result.returncode == 2
    assert "install mslk from PyTorch's own index" in result.stderr


@pytest.mark.parametrize(("adapter", "package"), [("flash-attn4", "flash-attn-4"), ("xformers", "xformers")])
def test_a_missing_library_names_its_package(adapter, package):
    if importlib.util.find_spec({"flash-attn4": "flash_attn"}.get(adapter, adapter)):
        pytest.skip("it is installed")
    with pytest.raises(SetupError, match=f"is missing; run `pip install .*{package}`"):
        load(adapter, Path.cwd())
