"""A call as a safetensors file: its tensors by their names, and the rest as JSON in the metadata."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from fmha_harness.errors import HarnessError, SetupError
from fmha_harness.replacing import replace_file
from fmha_harness.tensors.call import UserCall, read_allows, read_declarations, read_empty_rows, switched_on

SUFFIX = ".safetensors"
_KEY, _SCHEMA = "fmha_harness_call", 2
_DECLARED = ("kv_scales", "padded_batches", "shared_kv")
_OF_SCHEMA_1 = {"precisions": "hif8", "kv_precisions": "int4"}
"""What `uint8` meant there."""
_OWN = ("q", "k", "v", "out", "lse")


class _Header(msgspec.Struct):
    schema: int
    layout: str
    features: dict[str, Any]
    allows: tuple[str, ...]
    empty_rows: str
    declared: dict[str, Any] = {}
    """The keywords of `@kernel` that say how its tensors are read. Schema 1 has none."""


@contextmanager
def _needing_the_library() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise SetupError("a saved call needs safetensors; run `pip install safetensors`") from None


def require_writable(path: Path) -> Path:
    """Before the model runs, so that its failure is not lost."""
    with _needing_the_library():
        import safetensors  # noqa: F401
    if path.suffix != SUFFIX or path.is_dir():
        raise HarnessError(f"save={str(path)!r} should name a file that ends in {SUFFIX}")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise HarnessError(
            f"save={str(path)!r} can't be written: {folder} is no folder that you may write in"
        )
    return path.absolute()


def write(call: UserCall, path: Path) -> None:
    from safetensors.torch import save

    if functions := [name for name, value in call.features.items() if callable(value)]:
        raise HarnessError(f"a file can't hold the function {functions[0]}")
    if call.claims.own_formats:
        raise HarnessError("a file can't hold a cache format of your own")
    tensors = {name: getattr(call, name) for name in _OWN if getattr(call, name) is not None}
    plain = {}
    for name, value in call.features.items():
        if not isinstance(value, Tensor):
            plain[name] = value
        else:  # a mask that is expanded over heads and sequences is kept once
            is_mask = value.shape[-1:] != (0,) and value.dim() == 4
            tensors[name] = value[
                tuple(slice(None) if s or not is_mask else slice(1) for s in value.stride())
            ]
    declared = {name: value for name, value in call.claims.declared if name in _DECLARED}
    declared |= {"kv_precisions": call.claims.kv_precisions}
    declared |= {"precisions": "hif8"} if "hif8" in call.claims.precisions else {}
    allows = (*call.claims.allows, *call.allows)
    header = _Header(_SCHEMA, call.layout, plain, allows, call.empty_rows, declared)
    copies = {
        name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
    text = msgspec.json.encode(header, enc_hook=int).decode()
    replace_file(path, [save(copies, {_KEY: text})])


def read(path: Path) -> UserCall:
    with _needing_the_library():
        from safetensors import SafetensorError, safe_open
    try:
        with safe_open(path, "pt") as file:
            if not (text := (file.metadata() or {}).get(_KEY)):
                raise HarnessError(f"{path} holds no attention call; shadow(save=...) writes one")
            header = msgspec.json.decode(text, type=_Header)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
    except (OSError, SafetensorError, msgspec.DecodeError) as error:
        raise HarnessError(f"{path} can't be read as a saved call: {error}") from None
    if header.schema not in (1, _SCHEMA):
        raise HarnessError(f"{path} has schema {header.schema}, not {_SCHEMA}; upgrade fmha-harness")
    own: dict[str, Any] = {name: tensors.pop(name, None) for name in _OWN}
    return UserCall(
        **own,
        layout=header.layout,
        features=switched_on(header.features | tensors),
        allows=read_allows(header.allows),
        empty_rows=read_empty_rows(header.empty_rows),
        claims=read_declarations(_OF_SCHEMA_1 if header.schema == 1 else header.declared)[0],
    )
