"""`shadow` around running code, and the calls that it saves."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import torch
import zoo
import zoo_8bit
import zoo_kernel
import zoo_serving
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fmha_harness import FmhaArgs, HarnessError, shadow
from fmha_harness.cli import main
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.oracle.subject import Subject

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randn(*shapes, dtype=torch.float16):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def qkv(queries=20, keys=33, dtype=torch.float16):
    return randn((2, 4, queries, 16), (2, 4, keys, 16), (2, 4, keys, 16), dtype=dtype)


def sdpa_calls():
    least = torch.finfo(torch.float16).min
    padding = torch.zeros(2, 1, 20, 33).half().masked_fill(torch.ones(20, 33).tril(-3) == 0, least)
    return [
        (qkv(), {}),
        (qkv(), {"is_causal": True, "scale": 0.3}),
        (qkv(33, 20), {"is_causal": True}),
        (qkv(1, 20), {"is_causal": True}),
        (qkv(), {"attn_mask": padding}),
        (qkv(), {"attn_mask": padding + torch.rand(4, 20, 33).half()}),
        (qkv(), {"attn_mask": torch.rand(2, 1, 20, 33) < 0.05}),
        (qkv(), {"attn_mask": torch.randn(20, 33).masked_fill(torch.rand(20, 33) < 0.9, -math.inf)}),
        (qkv(), {"attn_mask": causal_lower_right(20, 33)}),
        (qkv(), {"attn_mask": causal_upper_left(20, 33)}),
        (randn((2, 6, 9, 16), (2, 2, 12, 16), (2, 3, 12, 8)), {"enable_gqa": True}),
        (randn((1, 1, 9, 16), (2, 3, 12, 16), (2, 1, 12, 16)), {}),
        (randn((9, 16), (12, 16), (12, 16)), {}),
        (randn((3, 9, 16), (3, 12, 16), (3, 12, 16)), {"attn_mask": torch.rand(3, 1, 12) < 0.7}),
        (
            randn((2, 3, 2, 9, 16), (2, 1, 2, 12, 16), (2, 1, 2, 12, 16)),
            {"attn_mask": torch.rand(3, 1, 9, 12) < 0.7},
        ),
    ]


def test_torchs_conventions_raise_no_false_alarm_and_leave_results_alone():
    calls = sdpa_calls()
    with shadow() as seen:
        results = [sdpa(*tensors, **keywords) for tensors, keywords in calls]
    assert [call.number for call in seen] == list(range(1, len(calls) + 1))
    assert all(0 <= call.margin < 1 for call in seen)
    assert all(
        torch.equal(out, sdpa(*ts, **keywords)) for out, (ts, keywords) in zip(results, calls, strict=True)
    )


def test_a_wrong_kernel_in_torchs_place_is_caught_in_each_convention(monkeypatch):
    wrong = lambda *args, **kwargs: sdpa(*args, **kwargs).mul_(1.01)  # noqa: E731
    monkeypatch.setattr(functional, "scaled_dot_product_attention", wrong)
    for tensors, keywords in sdpa_calls()[2::4]:
        with pytest.raises(AssertionError, match="call 1, of scaled_dot_product_attention"), shadow() as seen:
            functional.scaled_dot_product_attention(*tensors, **keywords)
        assert seen[0].margin > 1
    assert functional.scaled_dot_product_attention is wrong


def test_torchs_modules_under_autocast_and_autograd():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 16, dropout=0, batch_first=True)
    with shadow() as seen:
        layer(torch.randn(2, 9, 32)).sum().backward()
        with torch.no_grad():
            layer.eval()(torch.randn(2, 9, 32), src_key_padding_mask=torch.arange(9).expand(2, 9) > 6)
        with torch.autocast("cpu"):
            sdpa(*qkv(dtype=torch.float32), torch.randn(20, 33) * 4)
    assert [call.dtype for call in seen] == [torch.float32, torch.float32, torch.bfloat16]
    assert functional.scaled_dot_product_attention is sdpa


def test_nothing_that_went_unchecked_looks_like_a_pass():
    with pytest.raises(HarnessError, match="saw no attention call"), shadow():
        torch.ones(3).sum()
    with pytest.raises(HarnessError, match="no call of attention"), shadow(zoo_kernel.dense()):
        sdpa(*qkv())
    with (
        pytest.warns(UserWarning, match="verified 1 call, but not 1 because under dropout"),
        shadow() as seen,
    ):
        _ = [sdpa(*qkv(), dropout_p=share) for share in (0.5, 0)]
    assert seen.unchecked[0].function == "scaled_dot_product_attention"
    with pytest.raises(HarnessError, match=r"could check none of 1 call, because .* under vmap"), shadow():
        torch.vmap(sdpa)(*qkv())
    with pytest.raises(ZeroDivisionError), shadow():
        _ = 1 / 0


def test_sampling_checks_the_first_call_and_a_share_of_the_rest():
    tensors = qkv(2, 3)
    with shadow(sample=0.2) as seen:
        for _ in range(60):
            sdpa(*tensors)
    assert seen[0].number == 1
    assert 4 < len(seen) < 24
    assert seen[-1].number > 40


@pytest.mark.parametrize(
    ("functions", "keywords", "words"),
    [
        ((), {"sample": 0}, "above 0"),
        ((), {"allows": "fp8"}, "not known"),
        ((), {"save": "call.pt"}, "ends in .safetensors"),
        ((), {"save": f"{__file__}/call.safetensors"}, "can't be written"),
        ((3,), {}, "a function"),
        (("no_such_module:attention",), {}, "no_such_module"),
        ((lambda q, k: q,), {}, "q, k and v"),
    ],
)
def test_wrong_options_are_refused_before_the_model_runs(functions, keywords, words):
    with pytest.raises(HarnessError, match=words):
        shadow(*functions, **keywords)


def plain(q, k, v, sm_scale=None, causal=True, *, gain=1):
    return sdpa(q, k, v, is_causal=causal, scale=sm_scale) * gain


with_gain = partial(plain, gain=1.01)


def test_a_named_function_is_seen_however_it_is_held_and_is_restored(request):
    class Layer:
        held = staticmethod(plain)

        def attend(self, q, k, v):
            return sdpa(q, k, v)

    layer, code = Layer(), plain.__code__
    with shadow(f"{__name__}:plain", layer.attend) as seen:
        layer.held(*qkv(9, 9), 0.5)
        layer.attend(*qkv())
    assert [call.function for call in seen] == ["plain", "attend"]
    with pytest.raises(AssertionError, match="top left") as raised, shadow(plain):
        plain(*qkv())
    assert {entry.path for entry in raised.traceback.filter(raised)} == {request.path}
    with pytest.raises(AssertionError, match="the contract has no gain"), shadow(with_gain):
        with_gain(*qkv(9, 9))
    assert (plain.__code__, plain.__kwdefaults__, vars(plain)) == (code, {"gain": 1}, {})


RAGGED = {"batch": 3, "seq_len": 70, "seq_len_q": 9, "q_lens": (9, 1, 4), "kv_lens": (70, 17, 33)}
DECODE = {"batch": 3, "seq_len": 70, "seq_len_q": 3, "kv_lens": (70, 17, 33)}
UNIFORM = {"batch": 2, "seq_len": 70, "min_seq_len": 70, "seq_len_q": 20}
PAGED = {"layout": "paged_kv", "tokens_per_block": 16}
EVERYTHING = {"append": True, "rotary": "half", "bias": "full", "score_mod": "by_head", "mask_mod": "prefix"}
EVERYTHING |= {"tree_mask": "any", "topk": 33, "block_size": 16, "save_softmax": True, "window": (60, 2)}
SERVED = [
    (zoo.CORRECT["varlen"], RAGGED | {"mask_pattern": "random", "sinks": True, "save_softmax": True}),
    (zoo.CORRECT["varlen"], RAGGED | {"q_lens": (9, 0, 4), "kv_lens": (70, 5, 0), "causal": True}),
    (zoo.CORRECT["paged_cache"], RAGGED | PAGED | {"mask_pattern": "empty_rows", "save_softmax": True}),
    (zoo.CORRECT["split_keys"], UNIFORM | {"chunk_size": 16, "save_softmax": True, "alibi_non_causal": True}),
    (zoo_serving.CORRECT["everything"], RAGGED | PAGED | EVERYTHING),
    (zoo_serving.CORRECT["paged_append"], DECODE | PAGED | {"append": True, "rotary": "full"}),
    (zoo_serving.CORRECT["append"], DECODE | {"append": True, "causal": True}),
    (zoo_serving.CORRECT["padded"], DECODE | {"cache_slack": 9}),
    (zoo_serving.CORRECT["longest"], RAGGED | PAGED),
    (zoo_serving.CORRECT["rotary"], UNIFORM | {"rotary": "half", "rotary_interleaved": True}),
    (zoo_serving.CORRECT["topk"], UNIFORM | {"topk": 4}),
    (zoo_serving.CORRECT["declared_score_mod"], UNIFORM),
    (zoo_serving.CORRECT["mla"], DECODE | PAGED | {"head_dim": 96, "head_dim_v": 64}),
    (zoo_serving.CORRECT["undefined"], UNIFORM | {"seq_len_q": 90, "causal": True, "save_softmax": True}),
]
QUANTIZED = [
    {"precision": "e4m3"},
    {"precision": "e4m3", "quantizer": "mxfp8"},
    {"precision": "hif8", "quantizer": "hif8"},
    {"kv_precision": "int4"},
]
SERVED += [(partial(zoo_8bit.make, "decodes_to_16_bits"), UNIFORM | fields) for fields in QUANTIZED]


def call_by_the_oracle(kernel, fields):
    """The oracle makes the arguments of any layout and feature, with poison wherever it must not matter."""
    usual = {"precision": "fp16_fp32", "num_head": 4, "num_kv_heads": 2, "head_dim": 32, "probe": "strided"}
    case = FmhaArgs(**usual | {"layout": "separate_q_k_v"} | fields)
    with warnings.catch_warnings(), shadow(kernel) as seen:
        warnings.simplefilter("error")
        return execute(Subject(kernel), case.to_flags()), seen


@pytest.mark.parametrize(("make", "fields"), SERVED)
def test_each_layout_and_feature_agrees_with_the_oracle(make, fields):
    answer, seen = call_by_the_oracle(make(), fields)
    assert answer.code == 0, answer.stdout + answer.stderr
    assert 0 < max(call.margin for call in seen) < 1


@pytest.mark.parametrize(
    ("fault", "fields", "cause"),
    [
        ("rotary_by_row", UNIFORM | {"rotary": "full"}, "a query is rotated by its row"),
        ("tree_lower_triangle", UNIFORM | {"tree_mask": "any"}, "only the lower triangle"),
        ("topk_stops_at_padding", UNIFORM | {"topk": 33}, "only up to its first -1"),
        ("blocks_of_first_head", UNIFORM | {"block_size": 16}, "`block_mask` of head 0"),
        ("score_mod_mod_gets_head_0", UNIFORM | {"score_mod": "by_head"}, "always gets head 0"),
        ("keys_end_at_max_q", RAGGED | PAGED, "elements of out are wrong"),
    ],
)
def test_faults_of_serving_kernels_are_caught(fault, fields, cause):
    with pytest.raises(AssertionError, match="the error was caught") as raised:
        call_by_the_oracle(zoo_serving.FAULTS[fault](), fields)
    assert cause in str(raised.value)


def cli(capsys, *args):
    code = main(list(map(str, args)))
    return code, "".join(capsys.readouterr())


def test_a_saved_call_is_run_and_shrunk(tmp_path, capsys):
    from safetensors.torch import load_file

    path, kernel = tmp_path / "a call.safetensors", zoo.FAULTS["window_too_wide"]()
    q, k, v = qkv(40, 50)
    mask = (torch.rand(2, 1, 40, 50) < 0.9).expand(2, 4, 40, 50)
    with pytest.raises(AssertionError, match="run KERNEL '"), shadow(kernel, save=path):
        kernel(q, k, v, 0.2, window=(7, 0), mask=mask, softcap=9.0)
    assert torch.equal(load_file(path)["k"], k)
    assert load_file(path)["mask"].shape == (2, 1, 40, 50)

    code, text = cli(capsys, "run", "zoo:window_too_wide", path)
    assert (code, "cause: the window is one key too wide" in text) == (1, True)
    assert cli(capsys, "run", "zoo:split_keys", path)[0] == 0  # which has another layout
    code, text = cli(capsys, "run", "zoo:varlen", path)
    assert (code, "no parameter of that name" in text) == (2, True)

    code, text = cli(capsys, "shrink", "zoo:window_too_wide", path)
    shrunk = tmp_path / "a call-shrunk.safetensors"
    assert (code, str(shrunk) in text) == (1, True)
    rows = {name: tensor.shape[:3].numel() for name, tensor in load_file(shrunk).items()}
    assert rows == {"q": 1, "out": 1, "k": 9, "v": 9}
    assert cli(capsys, "run", "zoo:window_too_wide", shrunk)[0] == 1
    assert cli(capsys, "shrink", "zoo:prescaled", shrunk)[0] == 0

    shrunk.write_bytes(shrunk.read_bytes()[:-9])
    for file, words in ((shrunk, "can't be read"), (tmp_path / "none.safetensors", "is no file")):
        code, text = cli(capsys, "run", "zoo:prescaled", file)
        assert (code, words in text) == (2, True)


def test_a_saved_paged_call_stays_paged_as_it_shrinks(tmp_path, capsys):
    from safetensors.torch import load_file

    path, kernel = tmp_path / "paged.safetensors", zoo.FAULTS["assumes_pages_in_order"]()
    q, k, v = randn((5, 4, 16), (8, 4, 2, 16), (8, 4, 2, 16))
    table, lengths = torch.tensor([[5, 1, 7, 0], [2, 6, 3, 0]]), torch.tensor([14, 11])
    with pytest.raises(AssertionError), shadow(kernel, save=path):
        kernel(q, k, v, 0.25, torch.tensor([0, 2, 5]), block_table=table, kv_lens=lengths)
    assert cli(capsys, "run", "zoo:paged_cache", path)[0] == 0
    assert cli(capsys, "shrink", "zoo:assumes_pages_in_order", path)[0] == 1
    shrunk = load_file(tmp_path / "paged-shrunk.safetensors")
    assert shrunk["block_table"].shape in ((1, 2), (1, 3))
    assert shrunk["q"].shape == (1, 1, 1, 16)


def quarter(q, k, v, scale=0.25):
    return sdpa(q, k, v, scale=scale)


def test_a_failure_that_is_caught_or_in_another_thread_is_raised_at_the_end():
    def wrong(q, k, v):
        return sdpa(q, k, v, scale=0.5)

    with pytest.raises(AssertionError, match="1 call failed"), shadow(wrong), suppress(Exception):
        wrong(*qkv())
    with pytest.raises(AssertionError, match="1 call failed"), shadow(wrong), ThreadPoolExecutor() as pool:
        pool.submit(wrong, *qkv())


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.float, torch.Tensor.numpy, lambda out: out[0], lambda out: None]
)
def test_a_malformed_output_is_a_failure(spoil, monkeypatch):
    def attention(q, k, v):
        return spoil(sdpa(q, k, v))

    with pytest.raises(AssertionError, match=r"call 1, of attention: .* but should be"), shadow(attention):
        attention(*qkv())
    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention)
    with pytest.raises(AssertionError, match=r"call 1, of .* but should be"), shadow():
        functional.scaled_dot_product_attention(*qkv())


def test_a_changed_input_is_a_failure_but_an_output_or_a_workspace_is_not():
    def halves(q, k, v):
        return sdpa(q.mul_(0.5), k, v)

    def in_place(q, k, v, out, workspace=None):
        workspace.zero_()
        return out.copy_(sdpa(q, k, v))

    with pytest.raises(AssertionError, match=r"changed \d+ elements of its input q"), shadow(halves):
        halves(*qkv())
    q, k, v = qkv()
    with shadow(in_place, ignore="workspace") as seen:
        in_place(q, k, v, q, torch.ones(3))
    assert len(seen) == 1


def test_a_buffer_that_is_not_filled_is_a_failure():
    def attention(q, k, v, out=None):
        return sdpa(q, k, v)

    q, k, v = qkv()
    with pytest.raises(AssertionError, match="left another in `out`"), shadow(attention):
        attention(q, k, v, out=torch.zeros_like(q))


def test_a_call_that_raises_and_is_caught_is_reported_as_unchecked():
    def attention(q, k, v, causal=False):
        if causal:
            raise NotImplementedError
        return sdpa(q, k, v)

    def model():
        attention(*qkv())
        with suppress(NotImplementedError):
            attention(*qkv(), causal=True)

    with pytest.warns(UserWarning, match="not 1 because it raised NotImplementedError"), shadow(attention):
        model()


def test_an_argument_that_is_not_understood_is_an_error_until_it_is_ignored():
    def attention(q, k, v, num_splits=1, **others):
        return sdpa(q, k, v)

    with shadow(attention):
        attention(*qkv(), num_splits=1)
    for given in ({"num_splits": 4}, {"temperature": 2.0}):
        with pytest.raises(HarnessError, match=f"was given {next(iter(given))}"), shadow(attention):
            attention(*qkv(), **given)
        with shadow(attention, ignore=given):
            attention(*qkv(), **given)
    with pytest.raises(AssertionError, match="window is not applied"), shadow(attention):
        attention(*qkv(), window_size=(3, 0))


def test_each_named_function_must_be_checked():
    compiled = torch.compile(lambda q, k, v: quarter(q, k, v) + 1, backend="eager")
    with pytest.raises(HarnessError, match="no call of quarter"), shadow(quarter):
        _ = compiled(*qkv()), sdpa(*qkv())
    with pytest.raises(HarnessError, match="could check no call of quarter, because"), shadow(quarter):
        _ = quarter(*qkv(dtype=torch.float64)), sdpa(*qkv())
    with shadow(quarter, sample=0.001) as seen:
        _ = sdpa(*qkv()), quarter(*qkv()), quarter(*qkv())
    assert [call.number for call in seen] == [1, 2]


def test_transformers_form_with_a_pair_for_a_window_and_rounded_sinks():
    def attention(module, query, key, value, attention_mask, sliding_window=None, s_aux=None, **others):
        ahead = torch.arange(20) - torch.arange(20)[:, None]
        scores = (query.float() @ key.float().mT / 4).masked_fill((ahead < -3) | (ahead > 2), -math.inf)
        sinks = s_aux.to(module).float().view(1, 4, 1, 1).expand(2, 4, 20, 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        return (weights @ value.float()).to(query.dtype).transpose(1, 2), None

    given = {"sliding_window": (3, 2), "s_aux": torch.full((4,), 9.03), "is_causal": False, "use_cache": True}
    with shadow(attention) as seen:
        for sinks_type in (torch.bfloat16, torch.float32):
            attention(sinks_type, *qkv(20, 20, torch.bfloat16), None, **given)
    assert len(seen) == 2
    with pytest.raises(HarnessError, match="was given local_size"), shadow(attention):
        attention(torch.float32, *qkv(20, 20), None, local_size=7, **given)


def test_declarations_hold_for_every_call():
    def narrow(q, k, v):
        return (q @ k.mT * 0.25).softmax(-1) @ v

    q, k, v = qkv()
    with pytest.raises(AssertionError), shadow(narrow):
        narrow(q + 3, k + 3, v)
    with shadow(narrow, level="O2"):
        narrow(q + 3, k + 3, v)
    with pytest.raises(HarnessError, match="did you mean 'level'"):
        shadow(levels="O2")
