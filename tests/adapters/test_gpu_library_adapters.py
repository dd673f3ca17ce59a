"""The adapters of GPU libraries, on CPU stand-ins that have those libraries' signatures and conventions."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fmha_harness import FmhaArgs
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.kernels.worker.loader import load

STANDINS = Path(__file__).parent / "standins"
LIBRARIES = {"flash_attn2": "flash_attn", "flash_attn3": "flash_attn_interface", "flashinfer": "flashinfer"}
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
}
ALIBI = {name for name in CASES if "alibi" in name}
LACKS = {
    "flash-attn2": {"chunk", "dv"},
    "flash-attn3": ALIBI,
    "flashinfer": {"right", "chunk", *ALIBI},
}
VARIANTS = [
    *(
        (library, suffix)
        for library in ("flash-attn2", "flash-attn3")
        for suffix in ("", "-varlen", "-paged")
    ),
    ("flashinfer", ""),
    ("flashinfer", "-paged"),
]


def case(name):
    return FmhaArgs(**{"precision": "fp16_fp32", "seq_len": 9, "batch": 2, "num_head": 4} | CASES[name])


@pytest.fixture
def on_standin(monkeypatch):
    def subject(name):
        loaded = load(name, Path.cwd())
        assert loaded.claims.devices == ("cuda",)
        loaded.claims = replace(loaded.claims, devices=("cpu",))
        return loaded

    monkeypatch.syspath_prepend(STANDINS)
    names = [*LIBRARIES.values(), *(f"fmha_harness.adapters.{adapter}" for adapter in LIBRARIES)]
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield subject
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(("library", "suffix"), VARIANTS)
def test_every_convention_is_translated(on_standin, library, suffix):
    subject = on_standin(library + suffix)
    assert {name for name in CASES if subject.refusal(case(name))} == LACKS[library]
    for name in CASES.keys() - LACKS[library]:
        answer = execute(subject, case(name).to_flags())
        assert answer.code == 0, (name, answer.stdout, answer.stderr)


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
    result = project.cli("check", "flash-attn3-paged")
    assert result.returncode == 2
    assert "the kernel needs cuda" in result.stderr
