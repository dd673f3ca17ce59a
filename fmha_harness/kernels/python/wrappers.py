"""The wrappers through which kernels with conventions of their own are called, kept in the user's cache.

A worker uses a wrapper for as long as the kernel has the same signature. `conventions` writes it, and again
after any change to the kernel's files.
"""

from __future__ import annotations

import hashlib
import os
import sys
from pathlib import Path

import msgspec

from fmha_harness.errors import SetupError
from fmha_harness.kernels.names import absolute
from fmha_harness.version import harness_version


class UnreadKernel(SetupError):
    """It can't be called until its conventions have been read."""


class SavedWrapper(msgspec.Struct, frozen=True):
    signature: str
    source: str
    """It calls the kernel as `theirs`."""
    notes: list[str]
    """The conventions, in a few lines."""
    untested: list[str]
    """The kernel's parameters that it leaves at their defaults."""
    meant_for: list[str]
    """The keywords of `@kernel` that its parameters rule out: one with an offset has no `equal_lengths`."""
    looks_like_contract: bool
    """Whether the kernel could be called without it, so that a reproducer must ask for it."""
    files: list[bytes]
    digest: str = ""
    """Of those files, and of all else that the reading depended on."""


def wrapper_file(name: str, base: Path) -> Path:
    where, _, function = name.rpartition(":")
    place = absolute(where, base) if where.endswith(".py") else (where, base)
    key = hashlib.sha256(ascii((place, function, sys.prefix, harness_version())).encode()).hexdigest()[:32]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache / "fmha-harness" / f"{key}.json"


def saved_wrapper(name: str, base: Path) -> SavedWrapper | None:
    try:
        return msgspec.json.decode(wrapper_file(name, base).read_bytes(), type=SavedWrapper)
    except (OSError, ValueError):
        return None
