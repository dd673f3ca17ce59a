"""`assert_attention` on tensors as users have them."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import zoo
import zoo_kernel
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fmha_harness import FmhaArgs, HarnessError, assert_attention, kernel
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.kernels.worker.export import export
from fmha_harness.oracle.subject import Subject
from fmha_harness.shrink import standalone

torch.set_num_threads(1)
TYPES = (torch.float16, torch.bfloat16, torch.float32)


def randn(queries=48, keys=80, d=32, heads=4, kv_heads=2, batch=2, dtype=torch.float16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = ((heads, queries), (kv_heads, keys), (kv_heads, keys))
    return [torch.randn(batch, *shape, d, generator=generator).to(dtype) for shape in shapes]


def exact(q, k, v, mask=None, scale=None):
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    return sdpa(q.double(), k.double(), v.double(), mask, scale=scale, enable_gqa=True).to(q.dtype)


def failure(*args, **kwargs):
    with pytest.raises(AssertionError) as raised:
        assert_attention(*args, **kwargs)
    return str(raised.value)


def repeated_tokens(q, k, v):
    for tensor in (q, k, v):
        tensor[:, :, 1:] = tensor[:, :, 1:2].clone()
    return q, k, v


def two_tokens_with_opposite_values(q, k, v):
    """All the errors of each half of the weights have one sign, and so do their values."""
    k[:, :, 0::2], k[:, :, 1::2] = 3 * k[:, :, :1], -3 * k[:, :, :1] + k[:, :, 1:2]
    v[:, :, 0::2], v[:, :, 1::2] = 1.99, -1.99
    return q / 8, k, v


def constant_rows(q, k, v):
    return [tensor[..., :1].expand_as(tensor).contiguous() for tensor in (q, k, v)]


def outlier_channels(q, k, v):
    q[..., :2] = q[..., :2] * 2 + 20
    k[..., 1:3] = k[..., 1:3] * 3 - 60
    v[..., 5] += 300
    return q, k, v


def one_heavy_key(q, k, v):
    """The others' weights are subnormal in fp16, and each is lost in a long fp32 sum."""
    q, k, v = repeated_tokens(q, k, v)
    q[..., 0], k[..., 0], k[:, :, 0, 0], v[:, :, 0] = 8, 0, 13, 0
    return q, k, v


def huge_scores(q, k, v):
    return q * 60, k * 60, v


def tiny_values(q, k, v):
    return q * 1e-4, k * 1e3, v * 1e-5


HARD = (
    repeated_tokens,
    two_tokens_with_opposite_values,
    constant_rows,
    outlier_channels,
    one_heavy_key,
    huge_scores,
    tiny_values,
)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shape", HARD)
def test_every_freedom_of_a_correct_kernel_passes_on_hard_tensors(shape, dtype):
    q, k, v = (t.to(dtype) for t in shape(*randn(24, 300, 48, batch=1, dtype=torch.float32)))
    per_head = {"alibi_slopes": torch.tensor([0.5, 0.1, 0.01, 0]), "sinks": torch.tensor([-2.0, 0, 3, 9])}

    def margin(*arguments, **features):
        try:
            return assert_attention(*arguments, **features)
        except HarnessError:  # in 16 bits, rounding decides which of several huge scores is the largest
            assert shape is huge_scores
            assert dtype is not torch.float32
            return 0

    names = ("prescaled", "base_2", "lazy", "backwards", "two_passes")
    kernels = [zoo.CORRECT[name]() for name in names] + [zoo_kernel.dense("rounds_scaled_q", tile=7)]
    for function in kernels:
        for features in ({}, {"causal": True, "softcap": 30.0}, per_head):
            out, lse = function(q, k, v, 48**-0.5, return_lse=True, **features)
            assert margin(out, q, k, v, lse=lse, **features) <= 0.81
    assert margin(sdpa(q, k, v, enable_gqa=True), q, k, v) <= 0.81


@pytest.mark.parametrize("d", [64, 128])
def test_one_dropped_key_of_256_is_caught_and_named(d):
    for seed, key in enumerate((100, 255)):
        q, k, v = randn(8, 256, d, heads=1, kv_heads=1, batch=1, seed=seed)
        text = failure(exact(q, k, v, (torch.arange(256) != key)[None]), q, k, v)
        assert f"cause: {'the last key' if key == 255 else f'key {key} of 256'} is left out" in text


def test_the_worst_element_is_named_and_a_stray_one_gets_no_cause():
    q, k, v = randn()
    out = exact(q, k, v)
    out[1, 2, 30, 7] += 0.02
    text = failure(out, q, k, v)
    assert "1 of 12288 elements of out are wrong" in text
    assert "sequence 1, head 2, row 30 of 48 (it sees 80 of 80 keys), channel 7" in text
    assert "only in sequence 1 of 2; head 2 of 4; row 30 of 48; channel 7 of 32" in text
    assert "cause" not in text
    assert "hint" not in text
    out[0, 0, 0, 0] = math.nan
    assert "is nan, but" in failure(out, q, k, v)


@pytest.mark.parametrize(
    ("fault", "features", "words"),
    [
        ("causal_top_left", {"causal": True}, "cause: the causal mask is aligned at the top left"),
        ("kv_heads_cycled", {}, "cause: KV heads are cycled"),
        ("window_too_wide", {"window": (9, 0)}, "cause: the window is one key too wide on the left"),
        ("softcap_before_scale", {"softcap": 5.0}, "cause: the softcap is applied before the scale"),
        ("lse_in_base_2", {}, "cause: the LSE is in base 2"),
        ("padded_keys_count", {}, "cause: the padding of the last tile of keys is not masked"),
        ("empty_row_is_nan", {"mask": torch.arange(48)[:, None] > 3}, 'declare empty_rows="undefined"'),
    ],
)
def test_a_known_mistake_is_named(fault, features, words):
    q, k, v = randn()
    out, lse = zoo_kernel.dense(fault)(q, k, v, 32**-0.5, return_lse=True, **features)
    assert words in failure(out, q, k, v, lse=lse, **features)


def test_a_mistake_is_not_named_unless_it_explains_every_element():
    q, k, v = randn()
    out = exact(q, k, v, scale=0.2)
    assert "cause: the scores are scaled by about 0.2, not by 0.177" in failure(out, q, k, v)
    out[0, 0] = exact(q, k, v)[0, 0]
    assert "cause" not in failure(out, q, k, v)


def test_wider_arithmetic_fails_until_it_is_allowed():
    q, k, v = randn(d=64)
    q, k = q + 3, k + 3
    out = zoo_kernel.dense("scores_in_16_bits")(q, k, v, 0.125)
    assert 'declare allows=("narrow_scores",)' in failure(out, q, k, v)
    assert assert_attention(out, q, k, v, allows="narrow_scores") < 1
    q, k, v = randn(dtype=torch.float32)
    out = zoo_kernel.dense("tf32")(q, k, v, 32**-0.5)
    assert 'declare allows=("tf32",)' in failure(out, q, k, v)
    assert assert_attention(out, q, k, v, allows=["tf32"]) < 1


def test_the_other_layout_is_suggested():
    q, k, v = randn(48, 48, kv_heads=4)
    swapped = [t.transpose(1, 2) for t in (exact(q, k, v), q, k, v)]
    assert 'pass layout="bshd"' in failure(*swapped)
    assert assert_attention(*swapped, layout="bshd") < 1
    q, k, v = randn()
    with pytest.raises(HarnessError, match='would fit layout="bshd"'):
        assert_attention(*(t.transpose(1, 2) for t in (exact(q, k, v), q, k, v)))


@pytest.mark.parametrize(
    "shape", [(80,), (48, 80), (4, 48, 80), (2, 1, 1, 80), (2, 1, 48, 80), (1, 4, 48, 1)]
)
def test_masks_and_biases_broadcast(shape):
    q, k, v = randn()
    bias = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    mask, whole = bias > -1, (2, 4, 48, 80)
    assert assert_attention(exact(q, k, v, mask.expand(whole)), q, k, v, mask=mask) < 1
    assert "`mask` argument is not applied" in failure(exact(q, k, v), q, k, v, mask=mask)
    bias = bias.half().masked_fill(~mask, -math.inf)
    assert assert_attention(exact(q, k, v, bias.expand(whole)), q, k, v, attn_mask=bias) < 1


def test_the_least_finite_bias_leaves_the_bound_tight():
    for dtype in TYPES:
        q, k, v = randn(dtype=dtype)
        bias = torch.zeros(1, 80, dtype=dtype).masked_fill(torch.arange(80) < 40, torch.finfo(dtype).min)
        out = sdpa(q, k, v, bias, enable_gqa=True)
        assert assert_attention(out, q, k, v, bias=bias) < 1
        failure(out * 1.05, q, k, v, bias=bias)


def test_gradients_autocast_and_off_values_do_not_matter():
    q, k, v = (t.requires_grad_() for t in randn(dtype=torch.float32))
    out = sdpa(q, k, v, enable_gqa=True)
    margin = assert_attention(out, q, k, v)
    off = {"causal": False, "window": (-1, -1), "softcap": 0.0, "mask": None, "dropout_p": 0, "q_scale": 1.0}
    with torch.autocast("cpu"):
        assert assert_attention(out, q, k, v, rotary_interleaved=True, **off) == margin
    out.sum().backward()
    assert assert_attention(exact(q, k, v, scale=0.0), q, k, v, scale=0) < 1


def test_nan_at_a_hidden_key_must_not_spread():
    q, k, v = randn()
    mask = (torch.arange(80) < 70)[None]
    out = exact(q, k, v, mask)
    k[:, :, 75], v[:, :, 70:] = math.inf, math.nan
    assert assert_attention(out, q, k, v, mask=mask) < 1
    assert "NaN or infinite" in failure(exact(q, k, v, mask), q, k, v, mask=mask)


def test_a_cache_may_be_given_before_the_append():
    q, k, v = randn(3, 40)
    out = torch.cat([exact(q[b, None], k[b, None, :, :n], v[b, None, :, :n]) for b, n in enumerate((13, 40))])
    new = {name: torch.stack([t[0, :, 10:13], t[1, :, 37:]]) for name, t in (("k_new", k), ("v_new", v))}
    margin = assert_attention(out, q, k, v, kv_lens=[10, 37], **new)
    for cache in (k, v):
        cache[0, :, 10:], cache[1, :, 37:] = math.nan, math.nan
    assert assert_attention(out, q, k, v, kv_lens=torch.tensor([10, 37]), **new) == margin


def test_8_bit_inputs_are_decoded_with_their_scales():
    q, k, v = randn(keys=8, dtype=torch.float8_e4m3fn)
    by_head = torch.tensor([[0.5, 1.5], [2.0, 0.25]])
    out = exact(q.float() * 0.75, k.float() * 2, v.float() * by_head[..., None, None]).bfloat16()
    assert assert_attention(out, q, k, v, q_scale=0.75, k_scale=torch.tensor(2.0), v_scale=by_head) < 1
    failure(out, q, k, v, q_scale=0.75, k_scale=2.0)


def test_a_bound_that_zeros_would_pass_raises():
    q, k, v = randn(4, 8, dtype=torch.float32)
    bias = torch.full((8,), -1e30)
    with pytest.raises(HarnessError, match="even zeros would pass"):
        assert_attention(torch.zeros_like(q), q, k, v, bias=bias)


Q, K, V = randn(4, 8)
PACKED = {name: t.transpose(1, 2).flatten(0, 1) for name, t in {"out": Q, "q": Q, "k": K, "v": V}.items()}
PACKED |= {"layout": "thd", "cu_seqlens_q": [0, 4, 8], "cu_seqlens_kv": [0, 8, 16]}
PAGED = {name: t.transpose(1, 2) for name, t in {"out": Q, "q": Q, "k": K, "v": V}.items()}
PAGED |= {"layout": "paged", "block_table": torch.tensor([[1], [0]]), "kv_lens": [8, 3]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"casual": True}, "did you mean 'causal'"),
        ({"sofcap": None}, "did you mean 'softcap'"),
        ({"atol": 1e-3}, "no tolerance"),
        ({"causal": True, "is_causal": True}, "another name for causal"),
        ({"causal": "yes"}, "True or False"),
        ({"layout": "BHSD"}, "did you mean 'bhsd'"),
        ({"allows": "narrow_score"}, "did you mean 'narrow_scores'"),
        ({"empty_rows": "nan"}, "'zeros' or 'undefined'"),
        ({"out": (Q, None)}, "out is a tuple, but should be a torch tensor"),
        ({"out": Q.float()}, "of the type of q"),
        ({"out": Q[:, :, :3]}, r"should be of shape \[2, 4, 4, 32\]"),
        ({"q": Q.numpy()}, "a torch tensor"),
        ({"q": Q[0]}, r"\[batch, heads, seq, dim\]"),
        ({"q": Q.double()}, "float16, bfloat16 or float32"),
        ({"q": Q * math.nan}, "q holds NaN"),
        ({"q": Q[:, :, :0], "out": Q[:, :, :0]}, "nothing to check"),
        ({"k": K.bfloat16()}, "of the type of q"),
        ({"k": K.to("meta")}, "meta"),
        ({"k": K[..., :16]}, "with the dim of q"),
        ({"k": K[:1], "v": V[:1]}, "batch of 1"),
        ({"v": V[:, :, :7]}, "as k"),
        ({"v": V * math.inf}, "at a visible key"),
        ({"q": Q[:, :3], "out": Q[:, :3]}, "don't divide"),
        ({"lse": torch.zeros(2, 4)}, r"\[batch, heads, s_q\]"),
        ({"scale": math.nan}, "finite"),
        ({"mask": torch.zeros(4, 8)}, "is a `bias`"),
        ({"mask": torch.ones(4, 9).bool()}, r"broadcasts to \[2, 4, 4, 8\]"),
        ({"bias": torch.full((8,), math.nan)}, "no right answer"),
        ({"window": 4}, "2 whole numbers"),
        ({"window": (4, -1)}, "None for no limit"),
        ({"chunk_size": 2.5}, "whole number"),
        ({"sinks": torch.zeros(3)}, r"\[heads\]"),
        ({"score_mod": lambda score: score}, "score_mod <lambda> failed"),
        ({"block_mask": torch.ones(1, 1).bool()}, "needs block_size"),
        ({"tree_mask": torch.ones(4, 8).bool()}, r"\[2, 4, 4\]"),
        ({"rotary_cos": torch.ones(7, 4), "rotary_sin": torch.ones(7, 4)}, "at least 8 positions"),
        ({"k_scale": 0.5}, "not quantized"),
        ({"dropout_p": 0.1}, "dropout_p=0"),
        ({"kv_lens": [8, 9]}, "room for 8"),
        ({"k_new": K, "v_new": V, "kv_lens": [0, 0]}, r"of shape \[2, 2, 4, 32\]"),
        (PACKED | {"cu_seqlens_kv": None}, "needs cu_seqlens_kv"),
        (PACKED | {"cu_seqlens_q": [0, 4, 7]}, "number of tokens, 8"),
        (PACKED | {"max_seqlen_q": 3}, "at least 4"),
        (PAGED | {"block_table": torch.tensor([[1], [2]])}, "page 2, but k has 2"),
        (PAGED | {"kv_lens": None}, "needs kv_lens"),
    ],
)
def test_wrong_arguments_are_no_assertion_error(changes, words):
    with pytest.raises(HarnessError, match=words) as raised:
        assert_attention(**{"out": Q, "q": Q, "k": K, "v": V} | changes)
    assert not isinstance(raised.value, AssertionError)


def test_pytest_shows_the_users_line_and_none_of_ours(request):
    for out in (Q, Q[0]):
        with pytest.raises((AssertionError, HarnessError)) as raised:
            assert_attention(out, Q, K, V)
        assert [entry.path for entry in raised.traceback.filter(raised)] == [request.path]


def test_8_bit_results_that_are_zeros_or_halved_fail():
    for queries, keys, spoil in ((16, 4096, 0), (64, 64, 0.5), (16, 2048, 0.5)):
        q, k, v = randn(queries, keys, 128, 2, 2, 1, torch.float8_e4m3fn)
        out = exact(q.bfloat16(), k.bfloat16(), v.bfloat16())
        assert assert_attention(out, q, k, v) < 1
        assert "elements of out are wrong" in failure(out * spoil, q, k, v)


def test_a_long_bf16_decode_that_lost_a_tile_fails():
    q, k, v = randn(1, 8192, 128, 2, 2, 1, torch.bfloat16)
    assert "elements of out are wrong" in failure(exact(q, k[:, :, :-64], v[:, :, :-64]), q, k, v)


@pytest.mark.parametrize("tokens", [2, 7, 50])
def test_errors_add_up_where_tokens_repeat(tokens):
    q, k, v = randn(8, 3000, 48, 2, 1, 1, torch.bfloat16)
    order = torch.randint(tokens, (3000,), generator=torch.Generator().manual_seed(0))
    k, v = k[:, :, order], v[:, :, order]
    for name in ("prescaled", "base_2", "two_passes"):
        out = zoo.CORRECT[name]()(q, k, v, 48**-0.5)
        assert assert_attention(out, q, k, v) <= 1
    assert "elements of out are wrong" in failure(out * 1.1, q, k, v)


def test_a_result_of_which_too_little_is_verified_raises():
    q, k, v = randn(256, 256, dtype=torch.float32)
    bias = torch.zeros(256, 1).index_fill(0, torch.arange(200, 256), -1e30)
    with pytest.raises(HarnessError, match="in 448 of 2048 rows"):
        assert_attention(exact(q, k, v), q, k, v, bias=bias)
    with pytest.raises(HarnessError, match="no row sees a key"):
        assert_attention(q * math.nan, q, k, v, mask=torch.tensor(False)[None], empty_rows="undefined")


def test_it_takes_the_declarations_of_a_kernel():
    q, k, v = randn(4, 2000)
    v = v.abs() + 1
    out = zoo_kernel.dense("accumulates_in_16_bits", tile=16)(q, k, v / 64, 32**-0.5)
    failure(out, q, k, v / 64)
    for declared in (
        {"accumulator": "fp16"},
        {"precisions": "fp16"},
        {"on": {"cpu": {"accumulator": "fp16"}}},
    ):
        assert assert_attention(out, q, k, v / 64, **declared) < 1
    out = zoo_kernel.dense("scores_in_16_bits", "exponent_in_16_bits")(q + 3, k + 3, v, 32**-0.5)
    failure(out, q + 3, k + 3, v)
    assert assert_attention(out, q + 3, k + 3, v, level="O2") < 1
    with pytest.raises(HarnessError, match="knows no level"):
        assert_attention(out, q, k, v, level="O3")


def exported_faults(attention, case):
    """Whether the exported script finds the kernel wrong. It runs here, since a new process takes seconds."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "mine.py").touch()
        export(Subject(attention), case, "mine.py:attention", folder, folder)
        [call] = json.loads((folder / "case.json").read_text())["calls"]
        with np.load(folder / "tensors.npz") as arrays:
            return any(standalone.faults(attention, call, arrays, "cpu"))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    probe=st.sampled_from(["noise", "flat", "edges", "weights", "shift_up", "ramp", "hidden", "peaks"]),
    precision=st.sampled_from(["fp16_fp32", "bf16", "fp32"]),
    keys=st.sampled_from([3, 70, 400]),
    declared=st.sampled_from([{}, {"accumulator": "bf16"}, {"allows": "narrow_scores"}, {"allows": "tf32"}]),
)
def test_it_agrees_with_check_and_an_exported_reproducer_on_the_same_tensors(
    probe, precision, keys, declared
):
    """At each size of error, from none that counts to a gross one."""
    case = FmhaArgs(keys, keys, 16, 1, 2, precision, seq_len_q=5, causal=True, probe=probe)
    right, calls, last_right = zoo.CORRECT["prescaled"](), [], None
    for error in (2.0**-power for power in range(20, 0, -1)):

        @kernel(precisions=precision, deterministic=False, **declared)
        def attention(q, k, v, scale, causal, error=error):
            out = (right(q, k, v, scale * (1 + error), causal).float() * (1 + error / 4)).to(q.dtype)
            calls.append([tensor.clone() for tensor in (out, q, k, v)])
            return out

        calls.clear()
        by_check = execute(Subject(attention), case.to_flags(), hint=False).reading.outcome
        try:
            assert_attention(*calls[0], causal=True, **declared)
        except HarnessError:
            assert by_check == "unverified"
        except AssertionError:
            assert by_check == "mismatch"
            assert exported_faults(attention, case)
            break
        else:
            assert by_check == "passed"
        last_right = attention
    assert not (last_right and exported_faults(last_right, case))
