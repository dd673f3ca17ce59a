"""Put a kernel through a tier of cases, chosen to hurt, and say what was verified."""

import argparse

from fmha_harness.api.check import OPTION_HOLDERS, check_kernel
from fmha_harness.running.options import add_arguments
from fmha_harness.running.signals import signals_as_interrupts


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "function", metavar="KERNEL", help="an adapter, file.py:function, module:function, lib.so or a binary"
    )
    add_arguments(add, *OPTION_HOLDERS)


def execute(args: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(args).items() if name != "execute" and value is not None}
    with signals_as_interrupts():
        return 0 if check_kernel(verbose=True, **given) else 1
