"""Decides whether a kernel's conventions need reading, and keeps its saved wrapper up to date."""

from __future__ import annotations

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.parts import Setting, shape
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.conventions.process import AdaptRequest, KernelDied, adapt
from fmha_harness.conventions.roles import Slot, role_of
from fmha_harness.errors import HarnessError, SetupError
from fmha_harness.kernels.python.options import SIMULATOR, RunOptions
from fmha_harness.kernels.python.warm import WarmKernel
from fmha_harness.kernels.python.wrappers import SavedWrapper, saved_wrapper, wrapper_file
from fmha_harness.replacing import replace_file
from fmha_harness.results.outcome import Outcome

_NEVER_READ = {"q_scale", "rotary_cos", "block_mask", "score_mod", "mask_mod"}
"""A wrapper would lose these, so a kernel that names one is held to the contract."""
_FEATURE_ROLES = {
    *("scale", "scale in base 2", "causal", "window", "window right", "mask", "return_lse", "grouping"),
    *("offset", "softcap", "sinks", "alibi_slopes", "bias"),
}
_PLAIN = [shape(128, 128, 2, head_dim=64), shape(1, 128, 2, head_dim=128), shape(256, 256, 1, head_dim=128)]
_FORMS: dict[str, Setting] = {"mask": {"mask_pattern": "random"}, "window": {"window": (5, 0)}}
"""Kernels take these in many forms, under the contract's own names."""
_ROUNDING_MARGIN = 30
"""An answer within so many times the bound is attention in the contract's layout."""


def request_for(name: str, base: Path, options: RunOptions, timeout: float) -> AdaptRequest:
    device = SIMULATOR if options.simulate else None
    return AdaptRequest(name, base, None, device, timeout, options.mocked.name if options.mocked else None)


def read_if_needed(kernel: WarmKernel, stamp: str) -> bool:
    """Returns whether the kernel is now called in another way. `stamp` stands for the harness's own code."""
    request = replace(
        request_for(kernel.name, kernel.base, kernel.options, kernel.host.timeout),
        variables=kernel.host.variables,
    )
    before = kernel.wrapper
    if kernel.dry_run or (before and before.digest == _digest(before, request, stamp)):
        return False
    if not kernel.unread and (not before or before.looks_like_contract):
        only_if = "features" if before else _may_differ(kernel)
        if not only_if:
            return False
        request = replace(request, only_if=only_if)
    after = save_wrapper(request, stamp, kernel.unread)
    if is_changed := (before and before.source) != (after and after.source):
        kernel.load()
    else:
        kernel.wrapper = after
    if kernel.unread:
        raise SetupError(f"the kernel {kernel.name} changed while it was being read; run this again")
    return is_changed


def save_wrapper(request: AdaptRequest, stamp: str, why: str | None) -> SavedWrapper | None:
    """None for a kernel that is to be called as it is. `why` says that it can't be."""
    file = wrapper_file(request.kernel, request.base)
    with _locked(file):  # against the other workers of this run
        saved = saved_wrapper(request.kernel, request.base)
        if saved and saved.digest == _digest(saved, request, stamp):
            return saved
        try:
            wrapper = adapt(request).wrapper
        except HarnessError as error:
            if not (request.only_if and isinstance(error, KernelDied)):
                cause = f" ({why.partition('; choose from')[0]})" if why else ""
                raise SetupError(f"{request.kernel} can't be called{cause}: {error}") from None
            wrapper = None  # the search will show what is wrong with it
        if wrapper is None:
            file.unlink(missing_ok=True)
            return None
        wrapper = msgspec.structs.replace(wrapper, digest=_digest(wrapper, request, stamp))
        replace_file(file, [msgspec.json.encode(wrapper)])
        return wrapper


def _may_differ(kernel: WarmKernel) -> Literal["", "call", "features"]:
    """In what a kernel with the contract's signature may have conventions of its own."""
    claims = kernel.claims
    if not claims or claims.is_declared or _NEVER_READ.intersection(claims.features):
        return ""
    if {"k_scale", "k_block_scales"}.intersection(claims.features):  # the formats are not in its signature
        return "features"
    if "k_new" in claims.features:
        return ""
    if any(role_of(Slot(name, required=False)) in _FEATURE_ROLES for name in claims.unknown):
        return "features"
    with kernel.trying() as launch:
        for plain in _PLAIN:
            case = _case(plain, claims)
            if not (reading := launch(case)).limit or reading.outcome is Outcome.PASSED:
                break
        else:
            return "features"
        if reading.outcome not in (Outcome.PASSED, Outcome.MISMATCH, Outcome.SANITIZER, Outcome.ERROR):
            return ""
        if not 0 <= reading.metrics.get("margin", -1) < _ROUNDING_MARGIN or reading.fault not in (
            None,
            "value",
            "bias",
        ):
            return "call"
        for name in _FORMS.keys() & claims.features:
            reading = launch(case._replace(**_FORMS[name]))
            if reading.outcome in (Outcome.CRASH, Outcome.TIMEOUT):
                break
            if not 0 <= reading.metrics.get("margin", -1) < _ROUNDING_MARGIN:
                return "features"
    return ""


def _case(plain: Setting, claims: Claims) -> FmhaArgs:
    return FmhaArgs(**plain, num_head=4, precision=claims.precisions[0], probe="noise")


def _digest(wrapper: SavedWrapper, request: AdaptRequest, stamp: str) -> str:
    digest = hashlib.sha256(ascii((stamp, request.device, request.mock_gpu)).encode())
    for file in wrapper.files:
        with suppress(OSError):
            digest.update(Path(os.fsdecode(file)).read_bytes())
    return digest.hexdigest()


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = file.with_suffix(".lock").open("w")
    except OSError as error:
        fix = "set XDG_CACHE_HOME to a folder that can"
        raise SetupError(
            f"the kernel's wrapper can't be written to {file.parent} ({error.strerror}); {fix}"
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
