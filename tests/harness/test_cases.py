import copy
import pickle
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fmha_harness
from fmha_harness import CaseError, FmhaArgs, FmhcaArgs
from fmha_harness.attention import spelling

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
SIZES = st.sampled_from([1, 2, 4, 6, 64, 300, 2**31 - 1])
VALUES = {
    spelling.Switch: st.booleans(),
    spelling.Integer: SIZES,
    spelling.KvHeads: st.sampled_from([1, 2]),
    spelling.Real: st.floats(-1e30, 1e30),
    spelling.Name: st.sampled_from(["random", "shift_up"]),
    spelling.Lengths: st.lists(st.integers(0, 2), min_size=1, max_size=2),
    spelling.Window: st.tuples(st.none() | SIZES, st.none() | SIZES),
    spelling.Commands: st.sampled_from([["-s 3 -causal-mask"], ["-bf16", "-s 1"]]),
    spelling.Assignments: st.sampled_from([{"num_splits": 8}, {"a": True, "b_2": "no0"}]),
    spelling.PassThrough: st.sampled_from([["-new"], ["-new", "a b; $(x)"], ["-a", "-1", "-a"]]),
}


@st.composite
def cases(draw):
    kind = draw(st.sampled_from([FmhaArgs, FmhaArgs, FmhcaArgs]))
    fields = {}
    for name in draw(st.lists(st.sampled_from(kind._fields), max_size=12)):
        how = kind.table.spellings[name]
        choice = isinstance(how, spelling.Choice)
        fields[name] = draw(st.sampled_from(list(how.flags)) if choice else VALUES[type(how)])
    try:
        return kind(**fields)
    except CaseError:
        assume(False)


@seeded
@given(cases())
def test_a_case_survives_flags_ids_and_pickle(case):
    assert type(case).from_flags(case.to_flags()) == case
    assert pickle.loads(pickle.dumps(case)) == copy.deepcopy(case) == case
    assert re.fullmatch(r"[\w.-]+", case.id)
    digested = ("extra_flags", "after", "autotune", "assume", "skipped_probes")
    if not any(getattr(case, name, ()) for name in digested):
        assert type(case).from_id(case.id) == case


@seeded
@given(st.lists(st.sampled_from(["-s", "-d", "-h", "-gqa", "-epsilon", "-x-window", "-v", "3"]) | st.text()))
def test_any_command_line_gives_a_case_or_a_case_error(flags):
    try:
        case = FmhaArgs.from_flags(flags)
    except CaseError as error:
        assert str(error)  # noqa: PT017
    else:
        assert FmhaArgs.from_flags(case.to_flags()) == case


def test_the_positional_order_and_defaults_are_nvidias():
    assert tuple(FmhaArgs())[:10] == (256, 1, 64, 1, 1, "fp16", False, False, True, False)
    assert tuple(FmhcaArgs())[:8] == (256, 256, 1, 64, 1, 1, "fp16", False)
    case = FmhaArgs(128, 2, 32, 3, 4, "bf16", False, True, False, True)
    assert list(case._asdict().items())[:3] == [("seq_len", 128), ("min_seq_len", 2), ("head_dim", 32)]
    assert (case.batch, case.num_head, case.use_tma, case.force_non_flash_attention) == (3, 4, True, True)


def test_ids_come_from_values():
    assert FmhaArgs(batch=3, num_head=4, causal=True).id == "fp16-s256-d64-b3-h4-causal"
    assert FmhaArgs(softcap=30).id == FmhaArgs(softcap=30.0).id
    assert FmhaArgs(extra_flags=["-a", "b"]).id != FmhaArgs(extra_flags=["-a b"]).id


def test_a_case_is_immutable_and_hashable():
    case = FmhaArgs(batch=2, kv_lens=[3, 0])
    assert len({case, FmhaArgs(batch=2, kv_lens=(3, 0))}) == 1
    with pytest.raises(AttributeError):
        case.batch = 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_head": 3, "num_kv_heads": 2}, "num_kv_heads=2 must divide num_head=3"),
        ({"sliding_window_size": 8, "chunked_attention_size": 8}, "sliding_window_size=8 and chunked_att"),
        ({"seq_len": -1}, "seq_len=-1 must be at least 0"),
        ({"head_dim": 0}, "head_dim=0 must be at least 1"),
        ({"batch": 2.5}, "batch=2.5 must be a whole number"),
        ({"batch": None}, "batch=None must be a whole number"),
        ({"batch": 2**31}, "batch=2147483648 must be at most"),
        ({"precision": "fp16-fp32"}, "did you mean 'fp16_fp32'"),
        ({"chunked_attention_size": 48}, "power of two"),
        ({"epsilon": float("nan")}, "epsilon=nan must be finite"),
        ({"kv_lens": [1, 2]}, "must hold batch=1"),
        ({"kv_lens": [300]}, "above seq_len=256"),
        ({"causal": "yes"}, "causal='yes' must be True or False"),
        ({"extra_flags": ["-bf16"]}, "extra_flags holds -bf16"),
        ({"extra_flags": "-new"}, "must be a list"),
        ({"head_size": 64}, "did you mean 'head_dim'"),
    ],
)
def test_an_impossible_case_is_refused_with_the_field_and_the_reason(fields, message):
    for make in (FmhaArgs, FmhaArgs()._replace):
        with pytest.raises(CaseError, match=re.escape(message)):
            make(**fields)


def test_fields_do_not_imitate_what_the_binary_infers():
    case = FmhaArgs.from_flags(["-alibi", "-sliding-window-size", "999", "-s", "64", "-min-s", "100"])
    assert (case.causal, case.sliding_window_size, case.min_seq_len) == (False, 999, 100)
    assert (case.head_dim_v, case.seq_len_q, case.num_kv_heads) == (None, None, None)
    assert (case.batch, case.num_head, case.force_non_warp_specialization) == (128, 16, False)


def test_tma_is_rendered_before_the_force_flags():
    flags = FmhaArgs().with_flags(["-force-non-flash-attention", "-use-tma"]).to_flags()
    assert flags.index("-use-tma") < min(i for i, flag in enumerate(flags) if flag.startswith("-force"))


def test_more_queries_than_keys_need_our_own_flag():
    assert "-s-q" in FmhaArgs(seq_len_q=256).to_flags()
    assert "-x-s-q" in FmhaArgs(seq_len_q=257).to_flags()


@pytest.mark.parametrize(
    ("builder", "count"),
    [
        ("combinations_base", 6048),
        ("combinations_fp16", 2016),
        ("reduced_combinations_bf16", 432),
        ("reduced2x_combinations_fp16", 96),
        ("combinations_int8", 48),
        ("combinations_int8_interleaved", 32),
        ("combinations_e4m3", 8),
        ("combinations_small", 2),
        ("combinations_fmhca", 18),
        ("combinations_fp16_bench", 20),
        ("combinations_fp16_sd_bench", 20),
    ],
)
def test_builders_list_each_case_once(builder, count):
    built = getattr(fmha_harness, builder)()
    assert len(built) == len(set(built)) == count


def test_what_a_case_implies_is_public():
    from fmha_harness import masking, rotated_channels, sequence_groups

    case = FmhaArgs(seq_len=9, min_seq_len=9, seq_len_q=2, batch=3, sliding_window_size=4, rotary="half")
    assert sequence_groups(case) == ((3, 2, 9),)
    assert masking(case).causal
    assert masking(case).window[0] == 3
    assert rotated_channels(case) == 32
