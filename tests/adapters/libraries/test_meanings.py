"""The contract's meanings, against implementations that others wrote."""

from importlib.util import find_spec

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fmha_harness import assert_attention

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="run `make test-adapters`")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def holds_but_not(out, q, k, v, right, wrong):
    assert assert_attention(out, q, k, v, **right) < 1
    with pytest.raises(AssertionError):
        assert_attention(out, q, k, v, **right | wrong)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_has_our_mods_and_our_blocks():
    q, k, v = noise(2, 4, 40, 16), noise(2, 2, 75, 16), noise(2, 2, 75, 8)

    def score_mod(score, b, h, i, j):
        return score * (h + 1) / 2 + (i - j) % 7 * (b + 1) / 4

    def mask_mod(b, h, i, j):
        return (i // 16 + j // 16 + h + b) % 3 > 0

    blocks = create_block_mask(mask_mod, 2, 4, 40, 75, "cpu", BLOCK_SIZE=16)
    with torch.compiler.set_stance("force_eager"):
        out = flex_attention(q, k, v, score_mod, blocks, enable_gqa=True)
    by_position = {"mask_mod": lambda b, h, i, j: mask_mod(b, h, i + 35, j)}
    holds_but_not(out, q, k, v, {"score_mod": score_mod, "mask_mod": mask_mod}, by_position)
    dense = blocks.to_dense().bool()
    given = {"score_mod": score_mod, "block_mask": dense, "block_size": 16}
    holds_but_not(out, q, k, v, given, {"block_mask": dense.flip(2)})


@pytest.mark.parametrize(
    ("family", "interleaved", "rotated"), [("llama", False, 32), ("gpt_neox", False, 8), ("glm", True, 16)]
)
def test_transformers_has_our_rotation(family, interleaved, rotated):
    model = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    q, k, v = noise(1, 2, 5, 32), noise(1, 2, 12, 32), noise(1, 2, 12, 16)
    angles = torch.arange(12.0)[:, None] * 0.7 ** torch.arange(rotated // 2)
    cos, sin = (torch.cat([table, table], -1)[None] for table in (angles.cos(), angles.sin()))
    turned_q, _ = model.apply_rotary_pos_emb(q, q, cos[:, 7:], sin[:, 7:])
    turned_k, _ = model.apply_rotary_pos_emb(k, k, cos, sin)
    out = torch.nn.functional.scaled_dot_product_attention(turned_q, turned_k, v)
    given = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    holds_but_not(out, q, k, v, given, {"rotary_interleaved": not interleaved})


def test_absorbed_mla_is_what_transformers_computes_expanded():
    """DeepSeek's layer expands a latent into each head's K and V. Absorbed, V is the start of one shared
    K."""
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

    heads, latent, rope, nope, length = 4, 32, 8, 16, 21
    sizes = {"kv_lora_rank": latent, "qk_nope_head_dim": nope, "v_head_dim": latent, "qk_rope_head_dim": rope}
    config = DeepseekV3Config(
        hidden_size=24, num_attention_heads=heads, num_key_value_heads=heads, q_lora_rank=None, **sizes
    )
    config._attn_implementation = "sdpa"
    layer, x = DeepseekV3Attention(config, 0).double().requires_grad_(False), noise(1, length, 24).double()
    expand_k = noise(heads, nope, latent).double() / 4
    expand_v = torch.eye(latent).expand(heads, -1, -1)  # so that the output is the absorbed one
    layer.kv_b_proj.weight.copy_(torch.cat([expand_k, expand_v], 1).flatten(0, 1))
    layer.o_proj = torch.nn.Identity()
    unturned = torch.ones(1, length, rope).double(), torch.zeros(1, length, rope).double()
    out = layer(x, unturned, None)[0].unflatten(2, (heads, latent)).transpose(1, 2)

    q_nope, q_rope = layer.q_proj(x).unflatten(2, (heads, -1)).transpose(1, 2).split([nope, rope], -1)
    compressed, k_rope = layer.kv_a_proj_with_mqa(x).split([latent, rope], -1)
    q = torch.cat([q_nope @ expand_k, q_rope], -1).float()
    k = torch.cat([layer.kv_a_layernorm(compressed), k_rope], -1)[:, None].float()
    assert assert_attention(out.float(), q, k, k[..., :latent], scale=layer.scaling, causal=True) < 1
    with pytest.raises(AssertionError):
        assert_attention(out.float(), q, k, k[..., -latent:], scale=layer.scaling, causal=True)


@pytest.mark.parametrize("pairs", [[], ["-x-rotary-interleaved"]])
def test_onnx_runtime_has_our_rotation_and_our_append(project, pairs):
    flags = (
        "-x-fp32 -b 3 -h 4 -gqa 2 -d 32 -s 70 -s-q 1 -x-kv-lens 70,1,9 -causal-mask -x-rotary-half -x-append"
    )
    result = project.cli("run", "onnxruntime-gqa", *flags.split(), *pairs)
    assert (result.returncode, "SUCCESS" in result.stdout) == (0, True), result.stdout + result.stderr
