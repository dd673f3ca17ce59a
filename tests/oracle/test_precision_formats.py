"""Formats, quantizers, recipes and policies."""

import math

import numpy as np
import pytest
import torch

from fmha_harness import CaseError, FmhaArgs, HarnessError
from fmha_harness.attention.formats import FORMATS
from fmha_harness.attention.precision import quantizers
from fmha_harness.attention.precision.policies import STEPS, in_16_bits
from fmha_harness.attention.precision.recipes import RECIPES, with_recipe

E4M3, E5M2, HIF8, INT4 = (FORMATS[name] for name in ("e4m3", "e5m2", "hif8", "int4"))


@pytest.fixture
def en_dtypes():
    return pytest.importorskip("en_dtypes", reason="en-dtypes has no wheel for this Python or platform")


def test_hifloat8_decodes_all_256_codes(en_dtypes):
    codes = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(
        HIF8.decode(torch.from_numpy(codes)), codes.view(en_dtypes.hifloat8).astype("f4")
    )


def test_hifloat8_rounds_bit_for_bit(en_dtypes):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    values = HIF8.decode(torch.arange(128, dtype=torch.uint8)).nan_to_num(posinf=49152).sort().values
    ties = (values[1:] + values[:-1]) / 2
    near = torch.cat([ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    noise = torch.randint(-(2**31), 2**31, (500_000,), generator=torch.Generator().manual_seed(0)).int()
    halves = [patterns.view(dtype).float() for dtype in (torch.float16, torch.bfloat16)]
    inputs = torch.cat([*halves, near, -near, noise.view(torch.float32)])
    with np.errstate(all="ignore"):
        wanted = inputs.numpy().astype(en_dtypes.hifloat8).view(np.uint8)
    np.testing.assert_array_equal(HIF8.codes_of(inputs), wanted)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_casts_saturate_and_keep_the_stated_error(format):
    beyond = torch.tensor([math.inf, -math.inf])
    assert format.round(beyond).tolist() == [format.largest, -format.largest]
    values = format.full_scale * torch.logspace(-9, 0, 20000) * torch.tensor([1, -1]).repeat(10000)
    relative = format.roundoff + sum(more * (values.abs() < below) for below, more in format.tapers)
    error = (format.round(values) - values).abs()
    assert (error <= (values.abs() * relative).clamp(min=format.tiny)).all()
    assert format.encode(values).nbytes * 8 == format.bits * len(values)


def test_int4_puts_the_first_value_in_the_low_bits():
    assert INT4.encode(torch.tensor([1.0, -2.0])).tolist() == [0xE1]
    with pytest.raises(HarnessError, match="must be a multiple of 2; got 3"):
        INT4.encode(torch.ones(3))


def test_current_scaling_fills_the_range():
    quantized = quantizers.current(torch.tensor([1.0, -7.0]), E5M2)
    assert quantized.data.float().tolist() == [8192, -57344]
    assert float(quantizers.current(torch.zeros(3), E4M3).scale) == 1


@pytest.mark.parametrize(
    ("algorithm", "scales"), [("max", [1, 1, 8, 8, 1]), ("most_recent", [1, 1, 8, 1, 1])]
)
def test_delayed_scaling_follows_its_history_so_a_spike_clips(algorithm, scales):
    delayed = quantizers.DelayedScaling(E4M3, history=2, margin=1, algorithm=algorithm)
    steps = [delayed(torch.tensor([value])) for value in (224.0, 1792.0, 224.0, 224.0, 224.0)]
    assert [float(step.scale) for step in steps] == scales
    assert float(steps[1].decode()) == 448


@pytest.mark.parametrize("bad", [0.0, math.inf, math.nan])
def test_an_unusable_amax_leaves_the_delayed_scale(bad):
    delayed = quantizers.DelayedScaling(E4M3, algorithm="most_recent")
    delayed.record(896)
    delayed.record(bad)
    assert delayed.scale == 2


@pytest.mark.parametrize(("rounding", "scale", "decoded"), [("ocp", 1, 448), ("nvidia", 2, 512)])
def test_the_two_mx_roundings(rounding, scale, decoded):
    values = torch.cat([torch.full((32,), 500.0), torch.zeros(32), torch.tensor([448.0])])
    quantized = quantizers.mxfp8(values, E4M3, rounding=rounding)
    assert quantized.scale.tolist() == [scale, 2.0**-127, 1]
    assert quantized.decode()[[0, 32, 64]].tolist() == [decoded, 0, 448]


def test_blocks_lie_along_the_chosen_axis():
    values = torch.ones(130, 3)
    values[129, 1] = 1000
    assert quantizers.blockwise(values, E4M3, axis=0).scale.log2().tolist() == [[-8, -8, -8], [-8, 2, -8]]
    assert float(quantizers.blockwise(values, E4M3, power_of_two=False).scale[129]) == pytest.approx(
        1000 / 448
    )


def test_hifloat8_has_a_scale_for_each_head_or_for_each_packed_sequence():
    values = torch.tensor([30.0, 15.0, 0.0, 7.5]).view(2, 2, 1, 1)
    by_head = HIF8.quantize(values, "hif8", "bhsd")
    assert by_head.scale.flatten().tolist() == [2, 1, 1, 0.5]
    assert torch.equal(by_head.decoded, values)
    assert HIF8.quantize(values, "hif8_224", "thd").scale.tolist() == pytest.approx([30 / 224, 7.5 / 224])


def test_recipes_pick_the_types_and_the_quantizer():
    picked = {name: with_recipe(FmhaArgs(recipe=name)) for name in RECIPES}
    picked = {name: (case.precision, case.output_precision, case.quantizer) for name, case in picked.items()}
    assert len(picked) == 11
    assert picked["fp16_mixed"] == ("fp16_fp32", None, None)
    assert picked["bf16_with_fp8_mixed"] == ("e4m3", "bf16", "delayed")
    assert picked["fp16_with_fp8_subchannel_scaling_mixed"] == ("e4m3", "fp16", "blockwise")
    assert picked["hif8"] == ("hif8", "bf16", "hif8")
    assert [r.name for r in RECIPES.values() if r.fp8 == "hybrid" and not r.fp8_param_gather] == [
        f"{half}_with_fp8_subchannel_scaling_mixed" for half in ("bf16", "fp16")
    ]
    with pytest.raises(CaseError, match="did you mean 'bf16_with_mxfp8_mixed'"):
        FmhaArgs(recipe="bf16_with_mxfp8")


@pytest.mark.parametrize(
    ("level", "half", "steps"),
    [
        ("OD", "bf16", "qk_matmul pv_matmul"),
        ("OD", "fp16", "qk_matmul pv_matmul fused"),
        ("O1", "bf16", "qk_matmul pv_matmul fused"),
        ("O2", "bf16", " ".join(STEPS)),
    ],
)
def test_policies(level, half, steps):
    assert [step for step in STEPS if in_16_bits(step, level, half)] == steps.split()
