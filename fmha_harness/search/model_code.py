"""What some models' code works out from their configs, written as the keys that other configs would have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from fmha_harness.search.model_config import SIZE, SWITCH, Config, Size

Keys = dict[str, Any]


def _baichuan(config: Config) -> Keys:
    """The 7B models rotate, and the 13B ones have ALiBi. Only the size tells them apart."""
    return {"alibi": config.size("hidden_size") != 4096}


def _convbert(config: Config) -> Keys:
    heads = max(config.size("heads") // (config.get("head_ratio", SIZE) or 2), 1)
    return {"num_attention_heads": heads, "head_dim": config.size("hidden_size") // heads // 2}


def _deberta(config: Config) -> Keys:
    """Each term for positions is added to the score, and the scale shrinks to match."""
    terms = config.get("pos_att_type", (str | list[str], "a list of names")) or []
    return {"scale_head_dim_times": 1 + len(terms.split("|") if isinstance(terms, str) else terms)}


def _deepseek_v4(config: Config) -> Keys:
    """Every layer has the window. The compressed entries that some see beside it are left out."""
    return {"layer_types": ["sliding_attention"]}


def _gemma4(config: Config) -> Keys:
    return {"num_global_key_value_heads": None} if config.get("attention_k_eq_v", SWITCH) is False else {}


def _gpt2(config: Config) -> Keys:
    scale = 1.0 if config.get("scale_attn_weights", SWITCH) is False else None
    if not config.get("scale_attn_by_inverse_layer_idx", SWITCH):
        return {"softmax_scale": scale}
    first, count = (
        scale or (config.size("hidden_size") / config.size("heads")) ** -0.5,
        config.size("layer_count"),
    )
    return _by_layer([{"softmax_scale": first}, {"softmax_scale": first / count}])  # and those between


def _longformer(config: Config) -> Keys:
    """The few tokens that see all keys are left out."""
    widths = config.get("attention_window", (Size | list[Size], "a width, or one for each layer")) or 512
    return _by_layer(
        [{"sliding_window": width} for width in (widths if isinstance(widths, list) else [widths])]
    )


def _mimo_v2_flash(config: Config) -> Keys:
    keys: Keys = {}
    if not config.get("swa_num_key_value_heads", SIZE):
        keys["swa_num_key_value_heads"] = 2 * config.size("kv_heads")
    if earlier := config.get("sliding_window_size", SIZE):  # which does not count the query's own key
        keys["sliding_window"] = earlier + 1
    return keys


def _mobilebert(config: Config) -> Keys:
    if config.get("use_bottleneck", SWITCH) is False:
        return {}
    return {"hidden_size": config.get("intra_bottleneck_size", SIZE) or 128}


def _modernbert_decoder(config: Config) -> Keys:
    return {"local_attention": (config.get("local_attention", SIZE) or 128) // 2}


class _NasAttention(msgspec.Struct):
    no_op: bool = False
    replace_with_linear: bool = False
    n_heads_in_group: int | None = None
    window_length: int | None = None


class _NasBlock(msgspec.Struct):
    attention: _NasAttention


def _nemotron_nas(config: Config) -> Keys:
    blocks = config.get("block_configs", (list[_NasBlock], "a list of blocks, each with its attention"))
    if not blocks:
        raise config.error("it has no block_configs, which give this model's KV heads; use the whole file")
    kept = [b.attention for b in blocks if not (b.attention.no_op or b.attention.replace_with_linear)]
    heads = config.size("heads")
    return _by_layer(
        [
            {
                "num_key_value_heads": heads // (each.n_heads_in_group or 1),
                "sliding_window": each.window_length,
            }
            for each in kept
        ]
    )


def _zamba(config: Config) -> Keys:
    """Its attention takes the hidden state beside the embedding."""
    wide = 2 * config.size("hidden_size") // config.size("heads")
    return {"head_dim": config.get("attention_head_dim", SIZE) or wide}


def _by_layer(layers: list[Keys]) -> Keys:
    kinds = ["sliding_attention" if layer.get("sliding_window") else "full_attention" for layer in layers]
    return {
        "layer_types": kinds or ["mlp"],
        "per_layer_config": {str(at): own for at, own in enumerate(layers)},
    }


DERIVED_KEYS: dict[str, Callable[[Config], Keys]] = {
    "baichuan": _baichuan,
    "convbert": _convbert,
    "deberta": _deberta,
    "deberta-v2": _deberta,
    "deepseek_v4": _deepseek_v4,
    "gemma4_text": _gemma4,
    "gemma4_unified_text": _gemma4,
    "gpt2": _gpt2,
    "gpt_bigcode": _gpt2,
    "longformer": _longformer,
    "mimo_v2_flash": _mimo_v2_flash,
    "mobilebert": _mobilebert,
    "modernbert-decoder": _modernbert_decoder,
    "nemotron-nas": _nemotron_nas,
    "zamba": _zamba,
    "zamba2": _zamba,
}
"""By model_type."""
