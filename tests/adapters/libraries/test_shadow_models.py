"""`shadow` on transformers' models: a published one, which is downloaded, and tiny ones of other kinds."""

import copy
import math

import pytest
import torch

from fmha_harness import shadow

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:shadow verified")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "The lighthouse keeper counted the ships each night, and wrote their names in a book that nobody read.",
    "Say:" + " the" * 22,
    " the" * 12,
)
"""In the last, all rows of V are alike, so that no fault of the weights can show."""
TYPES = (torch.float32, torch.bfloat16, torch.float16)


@pytest.fixture(scope="module")
def published():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompts = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL), prompts


@pytest.fixture(scope="module", params=TYPES, ids=str)
def model(request, published):
    return copy.deepcopy(published[0]).to(request.param)


def prefill_and_decode(model, tokens):
    model.generate(tokens, min_new_tokens=2, max_new_tokens=2, do_sample=False)


@pytest.mark.parametrize("implementation", ["sdpa", "eager", "own"])
def test_a_published_model_raises_no_false_alarm(model, published, implementation):
    model.set_attn_implementation(with_fault(None) if implementation == "own" else implementation)
    prompts = published[1][{"sdpa": slice(3), "eager": slice(2), "own": slice(1, 2)}[implementation]]
    with shadow() as seen:
        for tokens in prompts:
            prefill_and_decode(model, tokens)
    assert len(seen) == 2 * len(prompts) * model.config.num_hidden_layers
    print(f"worst margin {max(call.margin for call in seen):.2f}")


def with_fault(fault):
    """Attention in fp32, which is right but for the fault."""

    def attention(module, query, key, value, attention_mask, scaling, **kwargs):
        k, v = (t.repeat_interleave(module.num_key_value_groups, 1) for t in (key, value))
        if fault == "keys_in_8_bits":
            k = k.to(torch.float8_e4m3fn)
        scores = query.float() @ k.float().mT * scaling * (1.02 if fault == "scale_2_percent_off" else 1)
        keys = torch.arange(k.shape[2])
        distance = keys[-query.shape[2] :, None] - keys
        visible = distance >= 0
        if fault == "key_16_dropped":
            visible &= keys != 16
        if fault == "last_row_misses_its_own_key_in_decode" and query.shape[2] == 1:
            visible &= distance > 0
        if fault == "one_key_ahead_at_a_tile_edge":
            visible |= (distance == -1) & (keys == 16)
        out = scores.masked_fill(~visible, -math.inf).softmax(-1) @ v.float()
        return out.to(query.dtype).transpose(1, 2), None

    transformers.AttentionInterface.register("planted", attention)
    return "planted"


@pytest.mark.parametrize(
    "fault",
    [
        "scale_2_percent_off",
        "key_16_dropped",
        "one_key_ahead_at_a_tile_edge",
        "last_row_misses_its_own_key_in_decode",
        "keys_in_8_bits",
    ],
)
def test_a_quiet_fault_in_it_is_caught(model, published, fault):
    model.set_attn_implementation(with_fault(fault))
    for tokens in published[1][:2]:
        with pytest.raises(AssertionError, match="'planted' attention in layer") as raised, shadow() as seen:
            prefill_and_decode(model, tokens)
        print(f"call {seen[-1].number}, margin {seen[-1].margin:.3g}", *str(raised.value).splitlines()[3:])


SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
KINDS = {
    "llama": (DECODER, ("sdpa", "eager")),
    "gemma2": (DECODER | {"sliding_window": 4, "attn_logit_softcapping": 2.0}, ("eager",)),
    "gpt_oss": (
        DECODER | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
        ("eager",),
    ),
    "gpt2": (SMALL | {"scale_attn_by_inverse_layer_idx": True}, ("sdpa", "eager")),
    "bert": (SMALL | {"intermediate_size": 32}, ("sdpa", "eager")),
    "t5": (SMALL | {"d_kv": 8, "d_ff": 32}, ("sdpa", "eager")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_padded_batches_and_other_kinds_of_attention(kind):
    torch.manual_seed(0)
    fields, implementations = KINDS[kind]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **fields)).eval()
    tokens = torch.randint(64, (2, 12))
    inputs = {"input_ids": tokens, "attention_mask": (torch.arange(12) >= torch.tensor([[0], [5]])).long()}
    inputs |= {"decoder_input_ids": tokens[:, :7]} if kind == "t5" else {}
    for implementation in implementations:
        model.set_attn_implementation(implementation)
        with shadow() as seen:
            model(**inputs)
            with torch.autocast("cpu"):
                model(**inputs)
        assert {call.dtype for call in seen} == {torch.float32, torch.bfloat16}
        assert all(implementation in call.function for call in seen)


def test_a_static_cache_is_longer_than_the_prompt():
    config = transformers.AutoConfig.for_model("llama", **DECODER)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with shadow() as seen:
        model.generate(
            torch.arange(3, 9)[None], min_new_tokens=3, max_new_tokens=3, cache_implementation="static"
        )
    assert len(seen) == 6
