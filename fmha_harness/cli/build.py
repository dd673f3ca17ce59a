"""Compile the bundled kernel into the project's bin/."""

import argparse
from pathlib import Path

from fmha_harness.bundled import build
from fmha_harness.project import current_root


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bin", metavar="DIR", type=Path, help="build into this folder")
    parser.add_argument(
        "--cuda", action=argparse.BooleanOptionalAction, help="the GPU path (default: if nvcc is found)"
    )


def execute(args: argparse.Namespace) -> int:
    build(args.bin or current_root() / "bin", cuda=args.cuda)
    return 0
