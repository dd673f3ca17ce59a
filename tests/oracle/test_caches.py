"""Quantized caches, appends, slots and dummy sequences. benchmarks/zoo_score.py gives them whole tiers."""

import dataclasses
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import zoo_caches
from in_process import failures, tier_of

from fmha_harness import CacheFormat, FmhaArgs, HarnessError, assert_attention, kernel, shadow
from fmha_harness.attention.formats import CACHE_FORMATS, FORMATS
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.limits import refusal
from fmha_harness.diagnosis.diagnose import diagnose
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.subject import Subject, intercepted
from fmha_harness.oracle.trial import Trial
from fmha_harness.tensors import saved
from fmha_harness.tensors.check import check

SHAPE = {"batch": 3, "num_head": 4, "num_kv_heads": 2, "seq_len": 75, "seq_len_q": 6, "kv_lens": (40, 75, 18)}
MORE = [
    {"append": True, "rotary": "half", "dummies": 2},
    {"append": True, "rotary": "full"},
    {"append": True, "dummies": 2},
    {"append": True},
    {},
]


def cases(function, **fixed):
    """In both 16-bit types, with as much as the kernel takes."""
    claims = declaration_of(function).claims
    d, dv = claims.head_dims[0] if claims.head_dims else (64, 64)
    cache = {"kv_precision": next(iter(claims.kv_precisions), None), "head_dim": d, "head_dim_v": dv}
    cache |= {"layout": "paged_kv", "tokens_per_block": 8} if "paged" in claims.layouts else {}
    for precision in ("fp16_fp32", "bf16"):
        offered = (
            FmhaArgs(**SHAPE | cache | more | {"probe": "noise"} | fixed, precision=precision)
            for more in MORE
        )
        yield next(case for case in offered if not refusal(case, claims))


@pytest.mark.parametrize("name", zoo_caches.CORRECT)
def test_a_correct_kernel_passes(name):
    function = zoo_caches.CORRECT[name]()
    first, second = cases(function)
    found = failures(function, [first, second._replace(probe="quick", causal=True)])
    assert [(case.id, answer.reading.message) for case, answer in found] == []


@pytest.mark.parametrize("name", zoo_caches.FAULTS)
def test_a_quiet_fault_is_caught(name):
    function = zoo_caches.FAULTS[name]()
    # A scale in bf16 is off by 0.4% at most, which shows only for some of its values.
    tried = tier_of(function) if name == "scales_in_16_bits" else cases(function)
    _, answer = next(failures(function, tried, hint=False))
    assert answer.reading.outcome in ("mismatch", "sanitizer"), answer.stderr


@pytest.mark.parametrize("name", ["token_scales", "nvfp4"])
def test_scales_follow_their_pages_past_32_bit_offsets(name):
    function = zoo_caches.CORRECT[name]()
    assert not list(failures(function, [next(cases(function, probe="far"))]))


def test_a_kernel_that_requires_tensors_of_scales_gets_only_quantized_caches():
    claims = declaration_of(
        kernel(kv_precisions="e4m3", kv_scales="head")(lambda q, k, v, k_scale, v_scale: q)
    ).claims
    assert refusal(FmhaArgs(), claims) == "it takes only a quantized cache"
    assert refusal(FmhaArgs(kv_precision="e4m3"), claims) is None


def test_beside_an_8_bit_q_the_new_keys_are_codes():
    @kernel(precisions="e4m3", kv_scales="head", padded_batches=True, layout="bshd")
    def attention(q, k, v, scale, kv_lens, k_new, v_new, slot_mapping, q_scale, k_scale, v_scale):
        out, live = torch.zeros(q.shape, dtype=torch.bfloat16), slot_mapping >= 0
        at = slot_mapping[live] // k.shape[1], slot_mapping[live] % k.shape[1]
        for cache, new in ((k, k_new), (v, v_new)):
            cache.view(torch.uint8)[at] = new.view(torch.uint8).flatten(0, 1)[live]
        for b, length in enumerate(kv_lens.tolist()):
            keys, values = (
                (x[b, :length].float() * s[:, None]).transpose(0, 1) for x, s in ((k, k_scale), (v, v_scale))
            )
            weights = (q[b].float().transpose(0, 1) @ keys.mT * (scale * q_scale)).softmax(-1)
            out[b] = (weights @ values).transpose(0, 1)
        return out

    case = FmhaArgs(**SHAPE | {"num_kv_heads": None}, precision="e4m3", dummies=2, probe="noise")
    assert not list(failures(attention, [case]))


def test_an_isolated_kernel_writes_its_scales_too(project):
    case = next(cases(zoo_caches.CORRECT["token_scales"]()))
    assert (
        project.cli("run", "--isolate", f"{zoo_caches.__file__}:token_scales", *case.to_flags()).returncode
        == 0
    )


def test_the_smoke_tier_fits_its_sizes_to_a_format_with_blocks():
    tier = tier_of(zoo_caches.CORRECT["swizzled"]())
    quantized = [case for case in tier if case.kv_precision]
    assert len(quantized) > len(tier) / 3
    assert {64, 128} <= {case.head_dim for case in quantized}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("scale_of_first_head", "every head uses head 0's `k_scale`"),
        ("nibbles_swapped", "the two codes of a byte are swapped"),
        ("swizzle_read_as_plain", "read in plain order, but nvfp4_swizzled has"),
    ],
)
def test_a_misread_cache_gets_its_cause(name, words):
    function = zoo_caches.FAULTS[name]()
    plain = {"append": False, "rotary": None, "kv_lens": None, "seq_len": 30, "min_seq_len": 30, "batch": 1}
    assert words in diagnose(Subject(function), next(cases(function, **plain)))["lines"][0]


@pytest.mark.parametrize("name", ["head_scales", "sequence_scales", "token_scales"])
def test_no_two_scales_are_alike_and_an_unquantized_cache_gets_none(name):
    function = zoo_caches.CORRECT[name]()
    case = next(cases(function, append=False))
    scales = torch.cat([call_of(function, case)[0][n].flatten() for n in ("k_scale", "v_scale")])
    scales = scales[~scales.isnan()]
    assert len(scales.unique()) == len(scales)
    assert "k_scale" not in call_of(function, case._replace(kv_precision=None))[0]


def test_the_4_bit_codes_and_their_scales_are_those_of_ml_dtypes():
    values = torch.cat([torch.arange(-32, 32) / 4, torch.randn(448, generator=torch.manual_seed(0)) * 3])
    theirs = values.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn)
    codes = FORMATS["e2m1"].encode(values)
    assert np.array_equal(torch.stack([codes % 16, codes // 16], -1).flatten().numpy(), theirs.view(np.uint8))
    assert np.array_equal(FORMATS["e2m1"].decode(codes).numpy(), theirs.astype(np.float32))

    rows = values.view(8, 64) * torch.logspace(-2, 2, 8)[:, None]
    for name, block, scale_type in (
        ("nvfp4", 16, ml_dtypes.float8_e4m3fn),
        ("mxfp4", 32, ml_dtypes.float8_e8m0fnu),
    ):
        blocks = rows.numpy().reshape(8, -1, block)
        largest = np.abs(blocks).max(-1, keepdims=True)
        scales = (largest / 6 if name == "nvfp4" else 2 ** (np.floor(np.log2(largest)) - 2)).astype(
            scale_type
        )
        steps = scales.astype(np.float32)
        wanted = (blocks / steps).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * steps
        stored = CACHE_FORMATS[name].store(rows)
        assert np.array_equal(stored.block_scales.view(torch.uint8).numpy(), scales.view(np.uint8)[..., 0])
        assert np.array_equal(CACHE_FORMATS[name].load(stored).numpy(), wanted.reshape(8, 64))


def test_deepseeks_656_bytes_are_codes_then_scales_then_rotary_channels():
    row = torch.randn(1, 576, generator=torch.manual_seed(0))
    stored = CACHE_FORMATS["fp8_ds_mla"].store(row).data.numpy()[0]
    scales = stored[512:528].view(np.float32)
    assert np.array_equal(scales, np.abs(row.numpy()[0, :512]).reshape(4, 128).max(-1) / np.float32(448))
    codes = (row.numpy()[0, :512] / scales.repeat(128)).astype(ml_dtypes.float8_e4m3fn)
    assert np.array_equal(stored[:512], codes.view(np.uint8))
    assert np.array_equal(stored[528:], row.numpy()[0, 512:].astype(ml_dtypes.bfloat16).view(np.uint8))


def call_of(function, case):
    """The arguments that the kernel gets, as they are after its call, and its output."""
    subject, seen = Subject(function), {}
    problem = subject.problem(case)
    trial = Trial(subject, problem, draw_inputs(problem, all_probes()["noise"]))

    def spy(q, k, v, **rest):
        seen.update(q=q, k=k, v=v, **rest)
        return function(q, k, v, **rest)

    with intercepted(subject, spy):
        return seen, trial.launch(trial.calls[0])


def declared(function):
    claims = declaration_of(function).claims
    formats = claims.objects.get("kv_precisions") or claims.kv_precisions
    layout = {"layout": "bshd"} if claims.layouts == ("bshd",) else {}
    return {"kv_precisions": formats, **dict(claims.declared), **layout}


@pytest.mark.parametrize("name", [name for name in zoo_caches.CORRECT if name != "unquantized_new_keys"])
def test_assert_attention_takes_the_same_call(name):
    function = zoo_caches.CORRECT[name]()
    given, out = call_of(function, next(cases(function)))
    assert 0 < assert_attention(out, **given, **declared(function)) < 1
    with pytest.raises(AssertionError, match="elements of out are wrong"):
        assert_attention(out * 1.1, **given, **declared(function))


@pytest.mark.parametrize("name", ["append_multiplies", "append_keeps_the_old_scale"])
def test_assert_attention_checks_what_an_append_quantized(name):
    function = zoo_caches.FAULTS[name]()
    given, out = call_of(function, next(cases(function)))
    with pytest.raises(AssertionError, match="values appended to the cache k are wrong"):
        assert_attention(out, **given, **declared(function))


def test_shadow_follows_an_append_into_a_quantized_cache():
    right = zoo_caches.CORRECT["token_scales"]()
    given, _ = call_of(right, next(cases(right)))
    given["k_new"] = given["k_new"] * 2
    qkv = [given.pop(name) for name in "qkv"]
    with shadow(right) as seen:
        right(*qkv, **given)
    assert 0 < seen[0].margin < 1


def test_a_saved_call_keeps_its_format(tmp_path):
    function = zoo_caches.FAULTS["nibbles_swapped"]()
    given, _ = call_of(function, next(cases(function, append=False, rotary=None)))
    qkv, file = [given.pop(name) for name in "qkv"], tmp_path / "call.safetensors"
    with pytest.raises(AssertionError) as failure, shadow(function, save=file):
        function(*qkv, **given)
    assert check(saved.read(file)).failure in str(failure.value)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("head_scales", {"k_scale": torch.ones(3)}, r'k_scale is .* \[3\], but .* \[2\]: kv_scales="head"'),
        ("head_scales", {"kv_scales": "tensor"}, 'k_scale .* pass kv_scales="head"'),
        ("head_scales", {"kv_scales": "heads"}, "kv_scales must be 'tensor' or 'head'"),
        (
            "token_scales",
            {"v_scale": 1.0},
            "v_scale is 1.0, but .* shaped as the cache without its last axis",
        ),
        ("token_scales", {"padded_batches": False}, "cu_seqlens_q is"),
        ("slots", {"padded_batches": False}, "pass padded_batches=True"),
        ("slots", {"slot_mapping": torch.arange(30)}, r"slot_mapping\[0\] is 0, but by kv_lens"),
        ("nvfp4", {"kv_precisions": ()}, "uint8.* does not tell its format; .*int4, mxfp4, nvfp4"),
        ("nvfp4", {"kv_precisions": ("nvfp4", "nvfp4_swizzled")}, "does not tell its format"),
        ("nvfp4", {"kv_precisions": "e4m3"}, "does not fit kv_precisions=e4m3"),
        ("nvfp4", {"v_block_scales": None}, r"v_block_scales is None, but .*e4m3fn tensor of shape"),
        ("mxfp4", {"k_scale": 2.0}, "k_scale is 2.0, but should be left out"),
    ],
)
def test_arguments_that_do_not_fit_are_named(name, change, words):
    function = zoo_caches.CORRECT[name]()
    given, out = call_of(function, next(cases(function)))
    with pytest.raises(HarnessError, match=words):
        assert_attention(out, **given | declared(function) | change)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "My format"}, "name must be"),
        ({"largest": math.nan}, "largest must be a number above 0"),
        ({"block_scales": False}, "encode must return one tensor"),
        ({"encode": lambda x: 1 / 0}, "code raised ZeroDivisionError"),
        ({"decode": lambda codes, scales: scales}, "decode must return a tensor of the shape"),
        ({"decode": lambda codes, scales: codes.float()}, "decode does not undo its encode"),
        ({"page_order": lambda name, page: page * 0}, "page_order must return each element"),
    ],
)
def test_a_malformed_format_is_named(change, words):
    q, cache = torch.zeros(1, 1, 4, 64).half(), torch.zeros(1, 1, 4, 64).byte()
    with pytest.raises(HarnessError, match=f"the cache format '.*' is malformed: its {words}"):
        assert_attention(q, q, cache, cache, kv_precisions=dataclasses.replace(zoo_caches.OFFSETS, **change))


def test_two_formats_need_two_names():
    format = CacheFormat(name="mine", encode=torch.Tensor.half, decode=torch.Tensor.float)
    with pytest.raises(HarnessError, match="the same name"):
        kernel(kv_precisions=[format, format])


def test_a_users_format_reaches_its_worker_and_its_reproducer(project):
    imports = f"import sys\nsys.path.append({str(Path(zoo_caches.__file__).parent)!r})\n"
    project.write("my.py", f"{imports}from zoo_caches import own_order_read_as_plain as attention")
    run = project.cli("check", "my.py:attention", "-x", "--no-shrink")
    assert run.returncode == 1
    assert "-x-kv-own offsets" in run.stdout.partition("rerun: ")[2]
