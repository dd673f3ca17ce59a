"""The attention layers of a published model, or of any Hugging Face `config.json`, as case fields."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import CaseError, SetupError, suggest
from fmha_harness.search.model_code import DERIVED_KEYS
from fmha_harness.search.model_config import (
    BY_LAYER,
    COUNT,
    NAMES,
    NUMBER,
    SIZE,
    SWITCH,
    WINDOW,
    Config,
    model_facts,
)

Setting = dict[str, Any]

_LARGEST = 16 << 20
_TEXT_MODELS = ("thinker_config", "vlm_config", "text_config", "llm_config", "language_config", "decoder")
"""Where a multimodal config keeps its language model, outermost first."""


def model_names() -> list[str]:
    return sorted(model_facts()["models"])


def known_types() -> set[str]:
    """The values of `model_type` whose code has been compared with what is read here."""
    return {name for family in model_facts()["families"] for name in family["types"]}


def model_settings(name_or_path: str, tp: int = 1, *, accept_assumptions: bool = False) -> list[Setting]:
    """The case fields of each distinct kind of attention layer on one of `tp` ranks.

    They have no lengths, layout or precision. An MLA layer gives two: as prefill runs it, and absorbed.
    """
    if type(tp) is not int or tp < 1:
        raise SetupError(f"--tp must be a whole number above 0, such as 8; got {tp!r}")
    config, is_known = _load(os.fspath(name_or_path))
    settings = _distinct([setting for layer in _layers(config) for setting in _settings(layer)])
    if not settings:
        raise config.error("none of its layers is softmax attention; choose another model")
    if not is_known and not accept_assumptions:
        raise config.error(_assumptions(config, settings))
    if not _can_shard(settings, tp):
        counts = " or ".join(_distinct([f"{s['num_head']} on {s['num_kv_heads']}" for s in settings]))
        fitting = ", ".join(str(ranks) for ranks in range(1, 129) if _can_shard(settings, ranks))
        raise config.error(f"--tp {tp} can't share out its heads ({counts} KV heads); choose from {fitting}")
    return _distinct(
        [
            s | {"num_head": s["num_head"] // tp, "num_kv_heads": max(s["num_kv_heads"] // tp, 1)}
            for s in settings
        ]
    )


def _assumptions(config: Config, settings: list[Setting]) -> str:
    name = config.values.get("model_type")
    problem = f"its model_type {str(name)[:60]!r} is not known" if name else "it has no model_type"
    layers = "".join(f"\n  {_described(setting)}" for setting in settings)
    return (
        f"{problem}, and a model's code may have sinks, a scale or a mask that its config does not show. "
        f"From the config alone, these kinds of attention layer would be assumed:{layers}\n"
        "If they are right, add --accept-assumptions (in Python, accept_assumptions=True)"
    )


def _described(setting: Setting) -> str:
    """It names the features that are off, since those are what a config most often leaves unsaid."""
    d, scale, window = setting["head_dim"], setting.get("scale_bmm1"), setting.get("window")
    parts = [
        f"{setting['num_head']} heads on {setting['num_kv_heads']} KV heads",
        f"d = {d}",
        f"dv = {setting.get('head_dim_v', d)}",
        f"scale {scale:.6g}" if scale else "scale d^-0.5",
        "causal" if setting.get("causal") else "not causal",
        f"a window of {window[0]} keys to the left and {window[1]} to the right" if window else "no window",
        f"chunks of {setting['chunk_size']}" if "chunk_size" in setting else "no chunks",
        f"softcap {setting['softcap']:g}" if "softcap" in setting else "no softcap",
        "ALiBi" if "alibi" in setting else "no ALiBi",
        "sinks" if "sinks" in setting else "no sinks",
    ]
    return ", ".join(parts)


def _can_shard(settings: list[Setting], ranks: int) -> bool:
    """As in serving engines: KV heads are split evenly or, if fewer than the ranks, copied evenly."""
    return all(
        s["num_head"] % ranks == 0 and (s["num_kv_heads"] % ranks == 0 or ranks % s["num_kv_heads"] == 0)
        for s in settings
    )


def _distinct(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


def _load(name_or_path: str) -> tuple[Config, bool]:
    """With whether its kind of model is known."""
    path, models = Path(os.path.expanduser(name_or_path)), model_facts()["models"]
    file = path / "config.json" if os.path.isdir(path) else path
    if name_or_path and os.path.isfile(file):
        source, values, is_named = str(file), _read(file), False
    elif name_or_path.lower() in models:
        source, values, is_named = name_or_path, models[name_or_path.lower()], True
    elif name_or_path and os.path.isdir(path):
        raise SetupError(f"the folder {path} has no config.json; name the folder that has it, or the file")
    else:
        raise SetupError(
            f"--model {name_or_path[:200]!r} is not a known model, a config.json or a folder with one; "
            f"{suggest(path.name, model_names())}"
        )
    name = values.get("model_type") or values.get("_class_name")  # the latter is diffusers'
    for key in _TEXT_MODELS:
        if isinstance(values.get(key), dict):
            values = values[key]
            name = values.get("model_type") or name
    known = known_types()
    kind = next((kind for kind in (str(name), f"{name}_text") if kind in known), "")
    families = (family for family in model_facts()["families"] if kind in family["types"])
    implied = {key: value for family in families for key, value in family["config"].items()}
    config = Config(source, implied | values | {"model_type": name})
    if kind in DERIVED_KEYS:
        config = replace(config, values=config.values | DERIVED_KEYS[kind](config))
    return config, is_named or bool(kind)


def _read(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > _LARGEST:
            raise SetupError(f"{file} is above 16 MiB, the limit for a config.json; check its name")
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise SetupError(f"{file} can't be read ({error.strerror}); check its permissions") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{file} is not valid JSON ({error}); mend it, or fetch it again") from None
    if not isinstance(values, dict):
        raise SetupError(f"{file} must hold one JSON object, as a model's config.json does")
    return values


def _layers(config: Config) -> Iterator[Config]:
    kind_of = {name: kind for kind, names in model_facts()["layer_types"].items() for name in names}
    names = config.get("layer_types", NAMES) or []
    for name in names:
        if name not in kind_of:
            raise config.error(f"the layer type {name[:60]!r} is not known; {suggest(name, kind_of)}")
    by_layer = config.get("per_layer_config", BY_LAYER) or {}
    own = {int(number): changes for number, changes in by_layer.items()}
    kinds = [kind_of[name] for name in names] or _implied_kinds(config)
    for kind, changes in _distinct([(kind, own.get(index, {})) for index, kind in enumerate(kinds)]):
        if kind != "none":
            yield replace(config, values=config.values | changes, kind=kind, own_keys=tuple(changes))


def _implied_kinds(config: Config) -> list[str]:
    """For configs from before `layer_types`."""
    if not _window(config):
        return ["chunked", "full"] if config.get("chunk_size", COUNT) else ["full"]
    full_layers = config.get("max_window_layers", COUNT)
    if full_layers and full_layers >= (config.get("layer_count", SIZE) or math.inf):
        return ["full"]
    return ["sliding", "full"] if full_layers or config.get("window_pattern") else ["sliding"]


def _window(config: Config) -> int:
    """In keys, or 0. Some configs switch it off by making it longer than any sequence."""
    if config.get("use_sliding_window", SWITCH) is False:
        return 0
    size: int = config.get("window", WINDOW) or 0
    return size if 0 < size < (config.get("longest", WINDOW) or math.inf) else 0


def _settings(layer: Config) -> Iterator[Setting]:
    facts = model_facts()
    features = {name: layer.get(name, SWITCH) for name in facts["switches"]}
    features |= {name: layer.get(name, NUMBER) for name in facts["numbers"]}
    for shape in _shapes(layer):
        for mask in _masks(layer):
            setting = {name: value for name, value in (shape | mask | features).items() if value}
            try:
                FmhaArgs(**setting)
            except CaseError as error:
                raise layer.error(f"it implies a case with no meaning: {error}") from None
            yield setting


def _masks(layer: Config) -> Iterator[Setting]:
    causal = layer.get("causal", SWITCH)
    if causal is None and layer.get("is_encoder", SWITCH):
        causal = bool(layer.get("is_decoder", SWITCH))
    both_ways = causal is False or layer.get("use_bidirectional_attention") in (True, "all")
    window = _window(layer) if layer.kind == "sliding" else 0
    chunk_size = layer.get("chunk_size", COUNT) if layer.kind == "chunked" else None
    if both_ways or layer.get("is_encoder_decoder", SWITCH):
        side = window if layer.get("window_is_one_side", SWITCH) else window // 2
        yield {"window": window and (side, side), "chunk_size": chunk_size}
    if not both_ways:
        yield {"causal": True, "window": window and (window - 1, 0), "chunk_size": chunk_size}
    if layer.get("has_unmasked_decoder", SWITCH):
        yield {}


def _shapes(layer: Config) -> Iterator[Setting]:
    heads = layer.size("heads")
    if latent := layer.get("kv_lora_rank", COUNT):
        rotated = layer.get("qk_rope_head_dim", COUNT) or 0
        d = layer.size("qk_nope_head_dim") + rotated
        # YaRN's temperature, which these models fold into the scale.
        stretch = max(layer.get("yarn_factor", NUMBER) or 1, 1)
        scale = d**-0.5 * (1 + 0.1 * (layer.get("yarn_strength", NUMBER) or 0) * math.log(stretch)) ** 2
        yield _shape(heads, heads, d, layer.size("head_dim_v"), scale)
        yield _shape(heads, 1, latent + rotated, latent, scale)
        return
    # The larger Falcons say multi_query too, and mean groups.
    shares_one = layer.get("multi_query", SWITCH) and not layer.get("new_decoder_architecture", SWITCH)
    kv_heads = 1 if shares_one else layer.get("kv_heads", SIZE) or heads
    if heads % kv_heads:
        raise layer.error(f"its {kv_heads} KV heads don't divide its {heads} heads; mend one of the two")
    d = layer.get("head_dim", SIZE) or layer.size("hidden_size") // heads
    if not d:
        raise layer.error(f"its hidden size is below its {heads} heads; mend it, or add head_dim")
    divisor = layer.get("query_pre_attn_scalar", NUMBER) or d * (
        layer.get("scale_head_dim_times", NUMBER) or 1
    )
    scale = layer.get("scale", NUMBER) or divisor ** (-1 if layer.get("scale_without_root", SWITCH) else -0.5)
    yield _shape(heads, kv_heads, d, layer.get("head_dim_v", SIZE) or d, scale)


def _shape(heads: int, kv_heads: int, d: int, dv: int, scale: float) -> Setting:
    """The usual scale is left out, so that a kernel with no `scale` parameter can run the model."""
    return {
        "num_head": heads,
        "num_kv_heads": kv_heads,
        "head_dim": d,
        "head_dim_v": None if dv == d else dv,
        "scale_bmm1": None if math.isclose(scale, d**-0.5) else scale,
    }
