"""`shadow`: checks each attention call that a running model makes."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from fmha_harness.errors import HarnessError
from fmha_harness.wording import counted

if TYPE_CHECKING:
    from fmha_harness.api.shadowing.watcher import Seen


class shadow:
    """Checks attention calls inside a `with` block, and raises AssertionError at the first that is wrong.

        with shadow() as seen:
            model(tokens)
        print(max(call.margin for call in seen))

    It sees torch's scaled_dot_product_attention, transformers' attention interface, and `functions`: each a
    function of the kernel contract or of transformers' form, or its name as `module:function`.

    `sample` is the share of calls to check. `save` is a file for the failing call, which `fmha-harness run`
    and `shrink` take. A block that makes no call is an error.
    """

    def __init__(
        self,
        *functions: Callable[..., Any] | str,
        allows: str | Iterable[str] = (),
        empty_rows: str = "zeros",
        sample: float = 1.0,
        save: str | os.PathLike[str] | None = None,
    ) -> None:
        __tracebackhide__ = True
        from fmha_harness.api.shadowing.named import Named
        from fmha_harness.api.shadowing.watcher import Options
        from fmha_harness.oracle.tensors import call, saved

        call.require(0 < call.read_number("sample", sample) <= 1, "sample", sample, "above 0 and at most 1")
        path = None if save is None else saved.require_writable(Path(save))
        self._options = Options(call.read_allows(allows), call.read_empty_rows(empty_rows), sample, path)
        self._named = [Named(function) for function in functions]

    def __enter__(self) -> Seen:
        from fmha_harness.api.shadowing import huggingface, sdpa
        from fmha_harness.api.shadowing.watcher import Watcher

        self._watcher = Watcher(self._options)
        with ExitStack() as hooks:
            for watch in (*(named.watch for named in self._named), huggingface.watch, sdpa.watch):
                hooks.enter_context(watch(self._watcher))
            self._hooks = hooks.pop_all()
        return self._watcher.seen

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        self._watcher.is_open = False
        self._hooks.close()
        if kind:
            return
        seen = self._watcher.seen
        if idle := [named.name for named in self._named if not named.calls]:
            raise HarnessError(f"shadow saw no call of {', '.join(idle)}, and so did not check it")
        if not seen and not seen.unchecked:
            raise HarnessError(
                "shadow saw no attention call, and so checked nothing. Name the model's own function, as in "
                "shadow(attention), and run it uncompiled and in this thread"
            )
        if seen.unchecked:
            reasons = Counter(call.reason for call in seen.unchecked).most_common(3)
            warnings.warn(
                f"shadow verified {counted(len(seen), 'call')}, but not "
                + "; ".join(f"{count} because {reason}" for reason, count in reasons),
                stacklevel=2,
            )
