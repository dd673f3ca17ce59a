"""Run one case as the fmha binary would. This is the reproducer of every case that the oracle checks."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.cli._loading import with_conventions
from fmha_harness.cli._saved_call import is_saved_call, run_saved
from fmha_harness.errors import CaseError, SetupError
from fmha_harness.kernels.binaries.foreground import run_binary
from fmha_harness.kernels.case_flags import case_flags
from fmha_harness.kernels.names import absolute
from fmha_harness.kernels.python.envelope import sealed
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.protocol import ORACLE_FAULTS, Answer, Reply, Unusable
from fmha_harness.kernels.resolve import is_for_oracle, require_python
from fmha_harness.kernels.worker.serve import load_traced
from fmha_harness.wording import printable

_ID = re.compile(r"\w+-sq?\d+-")
_DIGEST = re.compile(r"-(\w*?)[x_][0-9a-f]{8}(?=-|$)")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--reply", metavar="SEAL", help=argparse.SUPPRESS)  # how --wrap gets the result back
    RunOptions.declare(parser)
    add("kernel", metavar="KERNEL", help="an adapter, file.py:function, module:function or lib.so")
    add(
        "flags",
        metavar="CASE",
        nargs=argparse.REMAINDER,
        help="fmha's flags, where -h is heads; a case's id, and flags to add; or a call that shadow saved",
    )
    parser.epilog = (
        "Example: fmha-harness run my.py:attention -bf16 -b 2 -h 4 -s 130 -d 64 -causal-mask. "
        f"The flags: {' '.join(FmhaArgs.table.flags)}"
    )
    parser.set_defaults(show_help=parser.print_help)


def execute(args: argparse.Namespace) -> int:
    """Unless it is isolated, the kernel runs in this very process, where a debugger can see it."""
    options, args.flags = RunOptions.take_from(args.flags, args)
    require_python(args.kernel, Path.cwd(), options)
    if is_saved_call(args.flags):
        if args.isolate:
            raise CaseError("a saved call runs in this very process; drop --isolate")
        return run_saved(args.kernel, args.flags, options)
    case = _case_of(args.flags[0]) if args.flags and _ID.match(args.flags[0]) else None
    if not is_for_oracle(args.kernel, Path.cwd()):
        return run_binary(absolute(args.kernel, Path.cwd()), case, args.flags[1:] if case else args.flags)
    if args.flags in (["--help"], ["-h"]):
        args.show_help()
        return 0
    return _run(args, options, [*case_flags(case), *args.flags[1:]] if case else args.flags).code


def _run(args: argparse.Namespace, options: RunOptions, flags: Sequence[str]) -> Answer:
    stdout = os.fdopen(os.dup(1), "wb", buffering=0)  # the kernel may redirect its own

    def reply(body: Answer | Unusable, loaded: list[bytes]) -> None:
        if args.reply:
            sys.stdout.flush()
            stdout.write(sealed(args.reply, Reply(1, body, loaded)))

    with stdout:
        try:
            load = partial(load_traced, args.kernel, Path.cwd(), options, private=[stdout.fileno()])
            subject, provenance = with_conventions(args.kernel, options, load)
            from fmha_harness.kernels.worker.execute import execute as answer_for

            answer = answer_for(subject, flags, watch=args.isolate and not args.reply)
        except SetupError as error:
            reply(Unusable(printable(str(error))), [])
            raise
        reply(answer, provenance.new_files())
    for text, stream in ((answer.stdout, sys.stdout), (answer.stderr, sys.stderr)):
        if text:
            print(text.rstrip(), file=stream, flush=True)
    for warning in () if args.reply else answer.warnings:
        print(printable(f"warning: it {warning}"), file=sys.stderr)
    if answer.borrowed and args.isolate and not args.reply:
        print(f"warning: it calls torch's own attention, {answer.borrowed}", file=sys.stderr)
    if answer.reading.outcome in ORACLE_FAULTS:
        from fmha_harness.kernels.worker.execute import explain

        found = explain(subject, flags)
        if found.diagnosis and not found.spent:  # beside the report, which stays the binary's
            print(*found.diagnosis["lines"], sep="\n", file=sys.stderr)
    return answer


def _case_of(identifier: str) -> Case:
    try:
        return (FmhcaArgs if "-skv" in identifier else FmhaArgs).from_id(identifier)
    except CaseError as error:
        if digest := _DIGEST.search(identifier):
            raise CaseError(
                f"this id can't be read back: {digest[0][1:]} is a digest, which stands for more than 16 "
                "lengths, for earlier calls, or flags with a list of names; give the flags of the "
                "case's `rerun:` or `reproduce:` line, which are its `argv` in a report"
            ) from error
        raise
