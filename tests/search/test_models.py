"""What `--model` makes of a name or a config.json."""

import json
import random

import pytest

from fmha_harness import FmhaArgs
from fmha_harness.errors import SetupError
from fmha_harness.search.model_code import DERIVED_KEYS
from fmha_harness.search.models import known_types, model_names, model_settings

PLAIN = {"num_attention_heads": 12, "num_key_value_heads": 4, "hidden_size": 768}
FULL = {"num_head": 12, "num_kv_heads": 4, "head_dim": 64, "causal": True}
SLIDING = FULL | {"window": (99, 0)}
BOTH_WAYS = {"num_head": 12, "num_kv_heads": 12, "head_dim": 64}
UNGROUPED = BOTH_WAYS | {"causal": True}


@pytest.fixture
def read(tmp_path):
    def read(config, tp=1):
        data = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config.json").write_bytes(data)
        return model_settings(str(tmp_path), tp, accept_assumptions=True)

    return read


def test_the_known_models_are_cases_and_cover_the_features():
    settings = [setting for name in model_names() for setting in model_settings(name, 1)]
    cases = [FmhaArgs(**setting) for setting in settings]
    assert len(model_names()) >= 15
    assert {"window", "chunk_size", "softcap", "sinks", "alibi", "head_dim_v"} <= set().union(*settings)
    assert {1, 5, 6, 7, 71, 128} <= {case.num_head // case.num_kv_heads for case in cases}


def test_mla_is_both_expanded_and_absorbed_with_one_scale():
    shared = {"num_head": 16, "scale_bmm1": pytest.approx(0.135234, rel=1e-5), "causal": True}
    assert model_settings("DeepSeek-V3.1", 8) == [
        shared | {"num_kv_heads": 16, "head_dim": 192, "head_dim_v": 128},
        shared | {"num_kv_heads": 1, "head_dim": 576, "head_dim_v": 512},
    ]


def test_a_family_brings_what_its_config_does_not_say():
    full = {"num_head": 64, "num_kv_heads": 8, "head_dim": 64, "causal": True, "sinks": True}
    assert model_settings("gpt-oss-120b", 1) == [full | {"window": (127, 0)}, full]


@pytest.mark.parametrize(("tp", "heads"), [(1, (64, 4)), (2, (32, 2)), (4, (16, 1)), (16, (4, 1))])
def test_kv_heads_are_split_and_then_copied(tp, heads):
    (setting,) = model_settings("qwen3-235b-a22b", tp)
    assert (setting["num_head"], setting["num_kv_heads"]) == heads


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (PLAIN | {"head_dim": None, "sliding_window": None}, [FULL]),
        ({"text_config": PLAIN, "vision_config": {"num_attention_heads": 2}}, [FULL]),
        ({"thinker_config": {"text_config": PLAIN}}, [FULL]),
        ({"n_heads": 12, "d_model": 768, "attn_config": {"alibi": True}}, [UNGROUPED | {"alibi": True}]),
        ({"n_head": 12, "n_embd": 768, "multi_query": True}, [FULL | {"num_kv_heads": 1}]),
        (PLAIN | {"multi_query": True, "new_decoder_architecture": True}, [FULL]),
        (PLAIN | {"sliding_window": 100}, [SLIDING]),
        (PLAIN | {"sliding_window": 100, "use_sliding_window": False}, [FULL]),
        (PLAIN | {"sliding_window": 100, "max_position_embeddings": 100}, [FULL]),
        (PLAIN | {"sliding_window": 100, "sliding_window_pattern": 6}, [SLIDING, FULL]),
        (PLAIN | {"sliding_window": 100, "max_window_layers": 2, "num_hidden_layers": 4}, [SLIDING, FULL]),
        (PLAIN | {"sliding_window": 100, "max_window_layers": 4, "num_hidden_layers": 4}, [FULL]),
        (PLAIN | {"sliding_window": 100, "layer_types": ["linear_attention", "full_attention"] * 9}, [FULL]),
        (PLAIN | {"attention_chunk_size": 50}, [FULL | {"chunk_size": 50}, FULL]),
        (PLAIN | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}, [FULL | {"softcap": 50.0}]),
        (PLAIN | {"query_pre_attn_scalar": 16}, [FULL | {"scale_bmm1": 0.25}]),
        (PLAIN | {"query_pre_attn_scalar": 64}, [FULL]),
        (
            PLAIN | {"sliding_window": 100, "hybrid_layer_pattern": [0, 1], "swa_num_key_value_heads": 6},
            [SLIDING | {"num_kv_heads": 6}, FULL],
        ),
        (
            PLAIN
            | {
                "layer_types": ["full_attention"] * 2,
                "global_head_dim": 256,
                "per_layer_config": {"01": {"head_dim": 512}},
            },
            [FULL | {"head_dim": 256}, FULL | {"head_dim": 512}],
        ),
        (
            {"model_type": "modernbert", "num_attention_heads": 12, "hidden_size": 768, "local_attention": 8},
            [BOTH_WAYS | {"window": (4, 4)}, BOTH_WAYS],
        ),
        ({"decoder_attention_heads": 12, "d_model": 768, "is_encoder_decoder": True}, [BOTH_WAYS, UNGROUPED]),
    ],
)
def test_a_config_gives_each_kind_of_layer_once(read, config, expected):
    assert read(config) == expected


BLOCKS = [{"attention": each} for each in ({"n_heads_in_group": 3}, {"no_op": True}, {"n_heads_in_group": 6})]
SINKS, ENCODER = {"sinks": True}, BOTH_WAYS | {"num_kv_heads": 4}
WINDOWED = PLAIN | {"sliding_window": 100}


@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("qwen3", PLAIN, [FULL]),
        ("my_vlm", {"text_config": PLAIN | {"model_type": "qwen2"}}, [FULL]),
        (
            "mimo_v2_flash",
            WINDOWED | {"num_key_value_heads": 2},
            [SLIDING | SINKS, FULL | {"num_kv_heads": 2}],
        ),
        (
            "deepseek_v4",
            WINDOWED | {"head_dim": 64, "layer_types": ["heavily_compressed_attention"]},
            [SLIDING | SINKS],
        ),
        ("granite_swa", WINDOWED, [SLIDING | SINKS, FULL | SINKS]),
        ("inkling2", {"text_config": WINDOWED}, [SLIDING | SINKS, FULL | SINKS]),
        ("inkling", WINDOWED, [layer | {"scale_bmm1": 1 / 64} for layer in (SLIDING, FULL)]),
        ("gemma3n", WINDOWED | {"head_dim": 64}, [layer | {"scale_bmm1": 1.0} for layer in (SLIDING, FULL)]),
        ("zamba2", PLAIN | {"kv_channels": 64}, [FULL | {"head_dim": 128, "scale_bmm1": 0.125}]),
        ("openai_privacy_filter", WINDOWED, [ENCODER | SINKS | {"window": (100, 100)}]),
        (
            "longformer",
            PLAIN | {"attention_window": [8, 8, 32]},
            [ENCODER | {"window": (n, n)} for n in (4, 16)],
        ),
        ("roformer", PLAIN, [ENCODER]),
        ("roformer", PLAIN | {"is_decoder": True}, [FULL]),
        ("deberta-v2", PLAIN | {"pos_att_type": "p2c|c2p"}, [ENCODER | {"scale_bmm1": 192**-0.5}]),
        (None, PLAIN | {"_class_name": "FluxTransformer2DModel", "attention_head_dim": 64}, [ENCODER]),
        (
            "nemotron-nas",
            PLAIN | {"num_key_value_heads": None, "block_configs": BLOCKS},
            [FULL, FULL | {"num_kv_heads": 2}],
        ),
        ("baichuan", PLAIN, [FULL | {"alibi": True}]),
        ("baichuan", PLAIN | {"hidden_size": 4096, "head_dim": 64}, [FULL]),
    ],
)
def test_a_known_type_brings_what_only_its_code_says(tmp_path, kind, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": kind}))
    assert model_settings(str(tmp_path)) == expected


def test_each_type_with_code_is_known():
    assert DERIVED_KEYS.keys() <= known_types()


@pytest.mark.parametrize(
    ("kind", "problem"),
    [("next_years", "its model_type 'next_years' is not known"), (None, "has no model_type")],
)
def test_check_refuses_to_guess_until_its_assumptions_are_accepted(project, kind, problem):
    project.write("config.json", json.dumps(WINDOWED | {"model_type": kind}))
    project.write("mine.py", "def attention(q, k, v, causal=False, window=None): ...")
    command = ("check", "mine.py:attention", "--model", "config.json", "--dry-run")
    refused = project.cli(*command)
    assert (refused.returncode, problem in refused.stderr) == (2, True)
    assert "12 heads on 4 KV heads, d = 64, dv = 64, scale d^-0.5, causal, a window of 99" in refused.stderr
    assert "no sinks" in refused.stderr
    assert project.cli(*command, "--accept-assumptions").returncode == 0


@pytest.mark.parametrize("accepted", [False, True])
def test_a_sweep_refuses_to_guess_too(project, accepted):
    project.write("config.json", json.dumps(PLAIN))
    project.write("mine.py", "def attention(q, k, v, causal=False): ...")
    tier = f"Tier(model='config.json', accept_assumptions={accepted})"
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep({tier})")
    result = project.pytest("test_it.py", "--fmha-kernel=mine.py:attention", "--collect-only")
    assert (result.ret == 0) == accepted
    assert ("would be assumed" in result.stdout.str() + result.stderr.str()) != accepted


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(read, tmp_path, encoding):
    assert read(json.dumps(PLAIN, indent=2).replace("\n", "\r\n").encode(encoding)) == [FULL]
    assert model_settings(str(tmp_path / "config.json"), accept_assumptions=True) == [FULL]


@pytest.mark.parametrize(
    ("config", "tp", "message"),
    [
        (b'{\n"a": 1,,}', 1, "not valid JSON .*line 2"),
        ([PLAIN], 1, "one JSON object"),
        ({"hidden_size": 768}, 1, "no num_attention_heads"),
        (PLAIN | {"num_key_value_heads": "four"}, 1, 'num_key_value_heads is "four", but must be a whole'),
        (PLAIN | {"num_key_value_heads": 5}, 1, "5 KV heads don't divide its 12"),
        (PLAIN | {"layer_types": ["slidng_attention"]}, 1, "did you mean 'sliding_attention'"),
        (PLAIN | {"layer_types": ["mamba"]}, 1, "none of its layers"),
        ({"model_type": "mamba2", "num_heads": 128, "head_dim": 64}, 1, "none of its layers"),
        (PLAIN | {"model_type": "nemotron-nas"}, 1, "no block_configs"),
        (PLAIN, 3, "--tp 3 can't share out .* choose from 1, 2, 4, 12$"),
        (PLAIN, 0, "--tp must be a whole number above 0"),
    ],
)
def test_a_bad_config_or_tp_is_explained(read, config, tp, message):
    with pytest.raises(SetupError, match=message):
        read(config, tp)


def test_a_bad_name_or_folder_is_explained(tmp_path):
    with pytest.raises(SetupError, match=r"did you mean 'llama-3\.1-8b'"):
        model_settings("meta-llama/Llama-3.1-8B-Instruct", 1)
    with pytest.raises(SetupError, match=r"has no config\.json"):
        model_settings(str(tmp_path), 1)


def test_any_values_give_cases_or_a_message(read):
    names = """num_attention_heads num_key_value_heads hidden_size head_dim v_head_dim kv_lora_rank model_type
    qk_nope_head_dim sliding_window attention_chunk_size layer_types per_layer_config text_config rope_scaling
    attn_logit_softcapping query_pre_attn_scalar alibi max_window_layers use_bidirectional_attention
    attention_window block_configs pos_att_type head_ratio"""
    values = [None, True, 0, -1, 1, 4, 2.5, 1e-320, 10**40, float("nan"), "8", "", [], [1], {}, {"0": 1}]
    chance, cases = random.Random(0), []
    for _ in range(400):
        try:
            kind = {"model_type": chance.choice(["llama", *DERIVED_KEYS])}
            settings = read(
                PLAIN | kind | {key: chance.choice(values) for key in chance.sample(names.split(), 2)}
            )
        except SetupError:
            continue
        cases += [FmhaArgs(**setting) for setting in settings]
    assert len(cases) > 50
