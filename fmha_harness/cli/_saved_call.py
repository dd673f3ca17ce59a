"""`run` and `shrink`, for a call that `shadow` saved. The kernel runs in this very process."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from fmha_harness.cli._loading import with_conventions
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.resolve import is_for_oracle
from fmha_harness.kernels.worker.loader import load
from fmha_harness.wording import counted, printable

if TYPE_CHECKING:
    from fmha_harness.oracle.subject import Subject
    from fmha_harness.tensors.call import UserCall
    from fmha_harness.tensors.replay import Replayed

_SUFFIX = ".safetensors"


def is_saved_call(flags: Sequence[str]) -> bool:
    return bool(flags) and flags[0].endswith(_SUFFIX)


def run_saved(kernel: str, flags: Sequence[str], options: RunOptions) -> int:
    return int(bool(_replayed(kernel, flags, options)[2].kind))


def shrink_saved(kernel: str, flags: Sequence[str], *, budget: int, seconds: float) -> int:
    subject, call, failure = _replayed(kernel, flags, RunOptions())
    if failure.kind in ("", "unverified"):  # there is no fault to keep
        return int(bool(failure.kind))
    from fmha_harness.shrink.saved_calls import shrink, with_result
    from fmha_harness.tensors import saved

    smallest, failure, launches = shrink(subject, call, failure, budget=budget, seconds=seconds)
    if smallest is call:
        print(f"\nNo smaller call failed so, in {counted(launches, 'launch')}.")
        return 1
    names = (Path(f"{flags[0].removesuffix(_SUFFIX)}-shrunk{number or ''}{_SUFFIX}") for number in count())
    path = next(name for name in names if not name.exists())
    print(f"\nShrunk in {counted(launches, 'launch')} to:")
    _show(smallest, failure)
    try:
        saved.write(with_result(smallest, failure), path)
    except OSError as error:
        raise HarnessError(f"{path} can't be written: {error.strerror}") from None
    print(printable(f"reproduce: {shlex.join(['fmha-harness', 'run', kernel, str(path)])}"))
    return 1


def _replayed(kernel: str, flags: Sequence[str], options: RunOptions) -> tuple[Subject, UserCall, Replayed]:
    if len(flags) > 1:
        raise HarnessError(f"a saved call is a whole case; drop {printable(shlex.join(flags[1:]))[:80]}")
    if not Path(flags[0]).is_file():
        raise HarnessError(f"{printable(flags[0])} is no file; shadow(save=...) writes a failing call to one")
    if not is_for_oracle(kernel, Path.cwd()):
        raise HarnessError("a binary makes its own inputs; a saved call needs a Python kernel or a library")
    subject = with_conventions(kernel, options, lambda: load(kernel, Path.cwd(), options))
    from fmha_harness.tensors import saved
    from fmha_harness.tensors.replay import replay

    call = saved.read(Path(flags[0]))
    result = replay(subject, call)
    _show(call, result)
    return subject, call, result


def _show(call: UserCall, result: Replayed) -> None:
    features = (f"{name}={list(v.shape) if hasattr(v, 'shape') else v}" for name, v in call.features.items())
    shapes = (f"{name} {list(getattr(call, name).shape)}" for name in "qkv")
    print(printable(f"call: {call.q.dtype} {call.layout}, {', '.join([*shapes, *features])}"))
    verdict = {"": "PASSED", "unverified": "UNVERIFIED"}.get(result.kind, "FAILED")
    print(printable(f"{verdict}: {result.describe()}"), flush=True)
