"""Reads one value of a model's config, under whichever key `models.toml` says that it may have."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Annotated, Any

import msgspec
import tomli

from fmha_harness.errors import SetupError

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
SIZE = Size, "a whole number above 0"
COUNT = Annotated[int, msgspec.Meta(ge=0, lt=2**31)], "a whole number, 0 or more"
WINDOW = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)], "a number of keys"
NUMBER = Annotated[float, msgspec.Meta(ge=0, lt=1e30)], "a number, 0 or more"
SWITCH = bool, "true or false"
NAMES = list[str], "a list of names"
_LAYER_NUMBER = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,9}$")]  # some are padded with zeros
BY_LAYER = dict[_LAYER_NUMBER, dict[str, Any]], "an object with an object for each layer's number"


@cache
def model_facts() -> dict[str, Any]:
    return tomli.loads(files(__package__).joinpath("models.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Config:
    """A config's values, as one kind of layer reads them."""

    source: str
    values: dict[str, Any]
    kind: str = "full"
    own_keys: tuple[str, ...] = ()
    """Set for this very layer, and so stronger than the keys for its kind."""

    def error(self, message: str) -> SetupError:
        return SetupError(f"{self.source}: {message}")

    def keys(self, name: str) -> list[str]:
        facts = model_facts()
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
        size: int | None = self.get(name, SIZE)
        if size is None:
            key = model_facts()["keys"].get(name, [name])[0]
            raise self.error(
                f"it has no {key}; give the config.json of a model with attention, or add that key"
            )
        return size
