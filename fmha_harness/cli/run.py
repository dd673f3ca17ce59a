"""Run one case as the fmha binary would. This is the reproducer of every case that the oracle checks."""

import argparse
import os
import resource
import sys
from pathlib import Path

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.kernels.binary import require_executable
from fmha_harness.kernels.names import absolute
from fmha_harness.kernels.resolve import is_for_oracle
from fmha_harness.kernels.worker.loader import load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kernel", metavar="KERNEL", help="an adapter, file.py:function, module:function or lib.so"
    )
    parser.add_argument("flags", metavar="FLAGS", nargs=argparse.REMAINDER, help="fmha's flags; -h is heads")
    parser.epilog = (
        "Example: fmha-harness run my.py:attention -bf16 -b 2 -h 4 -s 130 -d 64 -causal-mask. "
        f"The flags: {' '.join(FmhaArgs.table.flags)}"
    )
    parser.set_defaults(show_help=parser.print_help)


def execute(args: argparse.Namespace) -> int:
    """The kernel runs in this very process, where a debugger or a sanitizer can see it."""
    if not is_for_oracle(args.kernel, Path.cwd()):
        path = absolute(args.kernel, Path.cwd())
        require_executable(path)
        os.execv(path, [str(path), *args.flags])
    if args.flags in (["--help"], ["-h"]):
        args.show_help()
        return 0
    subject = load(args.kernel, Path.cwd())
    from fmha_harness.kernels.worker.execute import execute as answer_for

    answer = answer_for(subject, args.flags)
    for text, stream in ((answer.stdout, sys.stdout), (answer.stderr, sys.stderr)):
        if text:
            print(text.rstrip(), file=stream, flush=True)
    if answer.code == 1 and answer.outcome is None:
        from fmha_harness.kernels.worker.explain import explain

        found = explain(subject, args.flags)
        if found.diagnosis and not found.spent:  # beside the report, which stays the binary's
            print(*found.diagnosis["lines"], sep="\n", file=sys.stderr)
    if answer.code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    return answer.code
