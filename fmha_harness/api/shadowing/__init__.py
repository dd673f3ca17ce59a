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

from fmha_harness.contract.claims import Claims, declaration_names
from fmha_harness.errors import suggest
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
    and `shrink` take. `ignore` names arguments that the contract lacks, and that don't change the result.
    The `declarations` are keywords of `@kernel`, such as `level="O2"`.

    The end of the block raises too: for a failure that was caught, if a named function or no call at all was
    verified, and if a call had an argument that is not understood.
    """

    def __init__(
        self,
        *functions: Callable[..., Any] | str,
        allows: str | Iterable[str] = (),
        empty_rows: str = "zeros",
        sample: float = 1.0,
        save: str | os.PathLike[str] | None = None,
        ignore: str | Iterable[str] = (),
        **declarations: Any,
    ) -> None:
        __tracebackhide__ = True
        from fmha_harness.api.shadowing.named import NamedFunction
        from fmha_harness.api.shadowing.watcher import Options
        from fmha_harness.tensors import call, saved

        call.require(0 < call.read_number("sample", sample) <= 1, "sample", sample, "above 0 and at most 1")
        path = None if save is None else saved.require_writable(Path(save))
        claims, others = call.read_declarations(declarations)
        for name in others:
            known = ["allows", "empty_rows", "sample", "save", "ignore", *declaration_names()]
            raise call.ArgumentError(f"shadow has no option {name!r}; {suggest(name, known)}")
        declared = {name: value for name, value in vars(claims).items() if value != getattr(Claims(), name)}
        ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
        self._options = Options(
            call.read_allows(allows), call.read_empty_rows(empty_rows), sample, path, ignored, declared
        )
        self._named = [NamedFunction(function) for function in functions]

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
        watcher, seen = self._watcher, self._watcher.seen
        if kind:
            if watcher.failures and error is not watcher.failures[0]:
                warnings.warn(f"before this error, shadow had found: {watcher.failures[0]}", stacklevel=2)
            return
        if watcher.failures:
            raise AssertionError(
                f"{counted(len(watcher.failures), 'call')} failed, but the error was caught, or raised in "
                f"another thread. The first was {watcher.failures[0]}"
            ) from watcher.failures[0]
        self._require_verified()
        if seen.unchecked:
            reasons = Counter(call.reason for call in seen.unchecked).most_common(3)
            warnings.warn(
                f"shadow verified {counted(len(seen), 'call')}, but not "
                + "; ".join(f"{count} because {reason}" for reason, count in reasons),
                stacklevel=2,
            )

    def _require_verified(self) -> None:
        __tracebackhide__ = True
        from fmha_harness.tensors.call import NotVerified

        watcher, seen = self._watcher, self._watcher.seen
        why = f", because {seen.unchecked[0].reason}" if seen.unchecked else ""
        if watcher.not_understood:
            raise NotVerified(
                f"shadow does not understand a call: {watcher.not_understood[0]}. If an argument does not "
                "change the result, name it in shadow(ignore=...)"
            )
        for named in self._named:
            if not named.is_torchs_own and named not in watcher.called:
                raise NotVerified(
                    f"shadow saw no call of {named.name}, and so did not check it. "
                    "It can't see into compiled code"
                )
            if not named.is_torchs_own and named not in watcher.verified:
                raise NotVerified(f"shadow could check no call of {named.name}{why}")
        if seen.unchecked and not seen:
            raise NotVerified(f"shadow could check none of {counted(len(seen.unchecked), 'call')}{why}")
        if not seen:
            raise NotVerified(
                "shadow saw no attention call, and so checked nothing. Name the model's own function, as in "
                "shadow(attention), and run it uncompiled and in this thread"
            )
