"""The attention layers of a published model, or of any Hugging Face `config.json`, as case fields."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tomli

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import CaseError, SetupError, suggest

Setting = dict[str, Any]

_LARGEST = 16 << 20
_TEXT_MODELS = ("thinker_config", "vlm_config", "text_config", "llm_config", "language_config", "decoder")
"""Where a multimodal config keeps its language model, outermost first."""

_SIZE = Annotated[int, msgspec.Meta(gt=0, lt=2**31)], "a whole number above 0"
_COUNT = Annotated[int, msgspec.Meta(ge=0, lt=2**31)], "a whole number, 0 or more"
_WINDOW = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)], "a number of keys"
_NUMBER = Annotated[float, msgspec.Meta(ge=0, lt=1e30)], "a number, 0 or more"
_SWITCH = bool, "true or false"
_NAMES = list[str], "a list of names"
_LAYER_NUMBER = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,9}$")]  # some are padded with zeros
_BY_LAYER = dict[_LAYER_NUMBER, dict[str, Any]], "an object with an object for each layer's number"


def model_names() -> list[str]:
    return sorted(_facts()["models"])


def model_settings(name_or_path: str, tp: int = 1) -> list[Setting]:
    """The case fields of each distinct kind of attention layer on one of `tp` ranks.

    They have no lengths, layout or precision. An MLA layer gives two: as prefill runs it, and absorbed.
    """
    if type(tp) is not int or tp < 1:
        raise SetupError(f"--tp must be a whole number above 0, such as 8; got {tp!r}")
    config = _load(os.fspath(name_or_path))
    settings = _distinct([setting for layer in _layers(config) for setting in _settings(layer)])
    if not settings:
        raise config.error("none of its layers is softmax attention; choose another model")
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


def _can_shard(settings: list[Setting], ranks: int) -> bool:
    """As in serving engines: KV heads are split evenly or, if fewer than the ranks, copied evenly."""
    return all(
        s["num_head"] % ranks == 0 and (s["num_kv_heads"] % ranks == 0 or ranks % s["num_kv_heads"] == 0)
        for s in settings
    )


def _distinct(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


@cache
def _facts() -> dict[str, Any]:
    return tomli.loads(files(__package__).joinpath("models.toml").read_text("utf-8"))


@dataclass(frozen=True)
class _Config:
    """A config's values, as one kind of layer reads them."""

    source: str
    values: dict[str, Any]
    kind: str = "full"
    own_keys: tuple[str, ...] = ()
    """Set for this very layer, and so stronger than the keys for its kind."""

    def error(self, message: str) -> SetupError:
        return SetupError(f"{self.source}: {message}")

    def keys(self, name: str) -> list[str]:
        facts = _facts()
        usual = (facts["keys"] | facts["switches"] | facts["numbers"]).get(name, [name])
        own = [key for key in usual if key in self.own_keys]
        return [*own, *facts["layer_keys"].get(self.kind, {}).get(name, []), *usual]

    def get(self, name: str, form: tuple[Any, str] = (Any, "")) -> Any:
        for key in self.keys(name):
            value: Any = self.values
            for part in key.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if value is None:
                continue
            try:
                return msgspec.convert(value, form[0], strict=False)
            except msgspec.ValidationError:
                raise self.error(f"{key} is {json.dumps(value)[:60]}, but must be {form[1]}") from None
        return None

    def size(self, name: str) -> int:
        size: int | None = self.get(name, _SIZE)
        if size is None:
            key = _facts()["keys"].get(name, [name])[0]
            raise self.error(
                f"it has no {key}; give the config.json of a model with attention, or add that key"
            )
        return size


def _load(name_or_path: str) -> _Config:
    path, models = Path(os.path.expanduser(name_or_path)), _facts()["models"]
    file = path / "config.json" if os.path.isdir(path) else path
    if name_or_path and os.path.isfile(file):
        source, values = str(file), _read(file)
    elif name_or_path.lower() in models:
        source, values = name_or_path, models[name_or_path.lower()]
    elif name_or_path and os.path.isdir(path):
        raise SetupError(f"the folder {path} has no config.json; name the folder that has it, or the file")
    else:
        raise SetupError(
            f"--model {name_or_path[:200]!r} is not a known model, a config.json or a folder with one; "
            f"{suggest(path.name, model_names())}"
        )
    for key in _TEXT_MODELS:
        values = values[key] if isinstance(values.get(key), dict) else values
    families = (family for family in _facts()["families"] if values.get("model_type") in family["types"])
    implied = {key: value for family in families for key, value in family["config"].items()}
    return _Config(source, implied | values)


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


def _layers(config: _Config) -> Iterator[_Config]:
    kind_of = {name: kind for kind, names in _facts()["layer_types"].items() for name in names}
    names = config.get("layer_types", _NAMES) or []
    for name in names:
        if name not in kind_of:
            raise config.error(f"the layer type {name[:60]!r} is not known; {suggest(name, kind_of)}")
    by_layer = config.get("per_layer_config", _BY_LAYER) or {}
    own = {int(number): changes for number, changes in by_layer.items()}
    kinds = [kind_of[name] for name in names] or _implied_kinds(config)
    for kind, changes in _distinct([(kind, own.get(index, {})) for index, kind in enumerate(kinds)]):
        if kind != "none":
            yield replace(config, values=config.values | changes, kind=kind, own_keys=tuple(changes))


def _implied_kinds(config: _Config) -> list[str]:
    """For configs from before `layer_types`."""
    if not _window(config):
        return ["chunked", "full"] if config.get("chunk_size", _COUNT) else ["full"]
    full_layers = config.get("max_window_layers", _COUNT)
    if full_layers and full_layers >= (config.get("layer_count", _SIZE) or math.inf):
        return ["full"]
    return ["sliding", "full"] if full_layers or config.get("window_pattern") else ["sliding"]


def _window(config: _Config) -> int:
    """In keys, or 0. Some configs switch it off by making it longer than any sequence."""
    if config.get("use_sliding_window", _SWITCH) is False:
        return 0
    size: int = config.get("window", _WINDOW) or 0
    return size if 0 < size < (config.get("longest", _WINDOW) or math.inf) else 0


def _settings(layer: _Config) -> Iterator[Setting]:
    facts = _facts()
    features = {name: layer.get(name, _SWITCH) for name in facts["switches"]}
    features |= {name: layer.get(name, _NUMBER) for name in facts["numbers"]}
    for shape in _shapes(layer):
        for mask in _masks(layer):
            setting = {name: value for name, value in (shape | mask | features).items() if value}
            try:
                FmhaArgs(**setting)
            except CaseError as error:
                raise layer.error(f"it implies a case with no meaning: {error}") from None
            yield setting


def _masks(layer: _Config) -> Iterator[Setting]:
    both_ways = layer.get("causal", _SWITCH) is False or layer.get("use_bidirectional_attention") in (
        True,
        "all",
    )
    window = _window(layer) if layer.kind == "sliding" else 0
    chunk_size = layer.get("chunk_size", _COUNT) if layer.kind == "chunked" else None
    if both_ways or layer.get("is_encoder_decoder", _SWITCH):
        yield {"window": window and (window // 2, window // 2), "chunk_size": chunk_size}
    if not both_ways:
        yield {"causal": True, "window": window and (window - 1, 0), "chunk_size": chunk_size}


def _shapes(layer: _Config) -> Iterator[Setting]:
    heads = layer.size("heads")
    if latent := layer.get("kv_lora_rank", _COUNT):
        rotated = layer.get("qk_rope_head_dim", _COUNT) or 0
        d = layer.size("qk_nope_head_dim") + rotated
        # YaRN's temperature, which these models fold into the scale.
        stretch = max(layer.get("yarn_factor", _NUMBER) or 1, 1)
        scale = d**-0.5 * (1 + 0.1 * (layer.get("yarn_strength", _NUMBER) or 0) * math.log(stretch)) ** 2
        yield _shape(heads, heads, d, layer.size("head_dim_v"), scale)
        yield _shape(heads, 1, latent + rotated, latent, scale)
        return
    # The larger Falcons say multi_query too, and mean groups.
    shares_one = layer.get("multi_query", _SWITCH) and not layer.get("new_decoder_architecture", _SWITCH)
    kv_heads = 1 if shares_one else layer.get("kv_heads", _SIZE) or heads
    if heads % kv_heads:
        raise layer.error(f"its {kv_heads} KV heads don't divide its {heads} heads; mend one of the two")
    d = layer.get("head_dim", _SIZE) or layer.size("hidden_size") // heads
    if not d:
        raise layer.error(f"its hidden size is below its {heads} heads; mend it, or add head_dim")
    scale = layer.get("scale", _NUMBER) or (layer.get("query_pre_attn_scalar", _NUMBER) or d) ** -0.5
    yield _shape(heads, kv_heads, d, layer.get("head_dim_v", _SIZE) or d, scale)


def _shape(heads: int, kv_heads: int, d: int, dv: int, scale: float) -> Setting:
    """The usual scale is left out, so that a kernel with no `scale` parameter can run the model."""
    return {
        "num_head": heads,
        "num_kv_heads": kv_heads,
        "head_dim": d,
        "head_dim_v": None if dv == d else dv,
        "scale_bmm1": None if math.isclose(scale, d**-0.5) else scale,
    }
