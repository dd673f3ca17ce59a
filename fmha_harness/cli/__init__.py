"""The `fmha-harness` command. Each public module here is a subcommand, with `configure` and `execute`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from fmha_harness.errors import HarnessError
from fmha_harness.running.signals import Terminated
from fmha_harness.version import harness_version
from fmha_harness.wording import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise HarnessError(f"{message}\nSee `{self.prog} --help`.")


def _parser(argv: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = _Parser(prog="fmha-harness", description="A test harness for fused attention kernels.")
    parser.add_argument("--version", action="version", version=harness_version())
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    names = [info.name for info in pkgutil.iter_modules(__path__) if not info.name.startswith("_")]
    for name in [name for name in names if name in argv[:1]] or names:  # a command imports only its own
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(execute=module.execute)
        module.configure(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if nothing failed, 1 if a kernel failed, and 2 for wrong usage or set-up."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a rule's reason may not fit the locale
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = _parser(argv).parse_args(argv)
        code: int = args.execute(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (HarnessError, OSError) as error:
        print(f"fmha-harness: {printable(str(error))}", file=sys.stderr)
        return 2
    except Terminated as stop:
        with suppress(OSError):  # the terminal may be gone
            print(f"fmha-harness: {stop}", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("fmha-harness: interrupted", file=sys.stderr)
        return 130
    return code
