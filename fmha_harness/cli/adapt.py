"""Find a function's conventions by experiment, and write a wrapper that `check` can test."""

import argparse
import shlex
import sys
import textwrap
from pathlib import Path

from fmha_harness.conventions.loading import source_file
from fmha_harness.conventions.process import AdaptRequest, KernelDied, adapt
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.names import adapter_target
from fmha_harness.replacing import replace_file
from fmha_harness.running.signals import signals_as_interrupts
from fmha_harness.wording import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kernel", metavar="KERNEL", help="file.py:function or module:function")
    add("-o", "--output", metavar="FILE", type=Path, required=True, help="the wrapper to write, a .py file")
    add("--force", action="store_true", help="replace FILE if it exists")
    add(
        "--device",
        metavar="TYPE",
        help="a device type of torch, or sim (default: the accelerator, then the CPU)",
    )
    add(
        "--timeout",
        metavar="S",
        type=float,
        default=AdaptRequest.timeout,
        help="for one call, or the kernel's import (default: %(default)s)",
    )


def execute(args: argparse.Namespace) -> int:
    request = AdaptRequest(args.kernel, Path.cwd(), args.output, args.device, args.timeout)
    _vet(request, args.force)
    try:
        with signals_as_interrupts():
            adapted = adapt(request)
    except KernelDied as error:
        print(f"fmha-harness: {printable(str(error))}", file=sys.stderr)
        return 1
    _vet(request, args.force)  # the file may have come to be meanwhile
    assert adapted.wrapper
    replace_file(args.output, [adapted.wrapper.source.encode()])
    for note in adapted.notes:
        print(textwrap.fill(note, 110, initial_indent="- ", subsequent_indent="  "))
    wrapper = shlex.quote(f"{request.file}:attention")
    print(printable(f"Wrote {request.file}. Review it, and then:\n  fmha-harness check {wrapper}"))
    if adapted.is_wrong:
        print("FAILED: the kernel gave a wrong answer, which no known convention explains; see WRONG above")
    return int(adapted.is_wrong)


def _vet(request: AdaptRequest, force: bool) -> None:
    file = request.file
    assert file
    if not adapter_target(request.kernel) and not all(request.kernel.rpartition(":")):
        raise HarnessError(
            f"{request.kernel} names no Python function; write file.py:function or module:function"
        )
    if not 0 < request.timeout < 1e6:
        raise HarnessError(
            f"--timeout must be a number of seconds above 0 and below a million; got {request.timeout:g}"
        )
    if file.suffix != ".py" or file.is_dir():
        raise HarnessError(f"-o {file} must name a Python file, such as wrapper.py")
    own = source_file(request.kernel, request.base)
    if own and own.resolve() == file.resolve():
        raise HarnessError(f"-o {file} is the kernel's own file; name another")
    if file.exists() and not force:
        raise HarnessError(f"{file} exists already; name another file, or replace it with --force")
