"""The process in which the experiments are made."""

from __future__ import annotations

import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from fmha_harness.attention.claims import Claims
from fmha_harness.contract.claims import declaration_of
from fmha_harness.conventions.loading import import_lines
from fmha_harness.conventions.process import Adapted, Calling, Message
from fmha_harness.devices.catalogue import find_device
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.python.options import SIMULATOR, RunOptions
from fmha_harness.kernels.python.protocol import Unusable
from fmha_harness.kernels.python.wrappers import SavedWrapper
from fmha_harness.kernels.worker.loader import (
    announcing_imports,
    load_as_written,
    loading,
    preload,
    signature_text,
)
from fmha_harness.kernels.worker.provenance import Provenance
from fmha_harness.wording import printable


def before_forks(*arguments: str) -> None:
    preload(oracle=True)


def serve(connection: socket.socket, *arguments: str) -> None:
    def send(message: Message) -> None:
        connection.sendall(msgspec.json.encode(message) + b"\n")

    fatal = msgspec.json.decode(connection.makefile("rb").readline(), type=dict[str, str])
    try:
        send(_adapted(send, fatal, *arguments))
    except HarnessError as error:
        send(Unusable(printable(str(error))))
    except Exception:
        send(
            Unusable(printable(f"adapt failed, which is no verdict on the kernel:\n{traceback.format_exc()}"))
        )


def _adapted(
    send: Callable[[Message], None],
    fatal: dict[str, str],
    *arguments: str,
) -> Adapted:
    kernel, folder, file, device, mock_gpu, only_if = arguments
    with loading(kernel):
        from fmha_harness.conventions import differences, source, study
        from fmha_harness.conventions.bench import Bench
        from fmha_harness.conventions.draft import WRONG
        from fmha_harness.conventions.entry import as_function
        from fmha_harness.conventions.first_call import answers_in_four_axes

        provenance = Provenance()
        options = RunOptions(simulate=device == SIMULATOR, mocked=find_device(mock_gpu) if mock_gpu else None)
        with announcing_imports(send):
            found, gpu = load_as_written(kernel, Path(folder), options)
            function = as_function(found)
        lines = [import_lines(kernel, Path(folder), Path(file))] if file else []
        lines += [] if function is found else ["theirs = as_function(theirs)"]
    bench = Bench(function, fatal, lambda key, case: send(Calling(key, case)), gpu)
    try:
        first, claims = study.first_attention(function, bench, device or None), _claims(found)
    except HarnessError:
        if only_if and not bench.libraries[0].startswith("jax"):  # whose functions take no tensor of torch's
            return Adapted(None)  # the search will show what is wrong with it
        raise
    if only_if and answers_in_four_axes(bench, first):  # then a wrong answer there is a fault
        return Adapted(None)
    if only_if == "call" and claims and not differences.in_the_call(first.draft, first.case, claims):
        return Adapted(None)
    draft = study.study_from(first, bench)
    if claims:
        if only_if and not differences.in_any_way(draft, first.case, claims):
            return Adapted(None)
        draft = differences.with_dropout(draft, claims)
    notes = list(map(source.one_line, study.notes(draft)))
    wrapper = SavedWrapper(
        signature=signature_text(found),
        source=source.wrapper(draft, notes, "\n".join(lines)),
        notes=list(map(source.one_line, study.brief_notes(draft))),
        untested=study.untested(draft),
        meant_for=study.meant_for(draft),
        looks_like_contract=claims is not None and not claims.read_conventions,
        files=provenance.new_files(),
    )
    return Adapted(wrapper, notes, any(convention.flag == WRONG for convention in draft.conventions.values()))


def _claims(found: Any) -> Claims | None:
    """If its signature is the contract's."""
    try:
        return declaration_of(found).claims
    except HarnessError:
        return None
