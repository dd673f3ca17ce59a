"""Write out a project of your own: rules, sweeps and the pytest set-up."""

import argparse
import shlex
from pathlib import Path

from fmha_harness.project import write_project
from fmha_harness.wording import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="made if it is missing; no file is overwritten"
    )


def execute(args: argparse.Namespace) -> int:
    written = write_project(args.folder)
    folder = args.folder.resolve()
    print(
        f"Wrote {counted(len(written), 'file')} to {folder}."
        if written
        else f"{folder} has them all already."
    )
    print("Next:")
    print(f"  cd {shlex.quote(str(args.folder))} && fmha-harness build && pytest -m debug")
    return 0
