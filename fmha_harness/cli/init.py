"""Write out a project of your own: for a Python kernel, or with NVIDIA's rules and sweeps for a binary."""

import argparse
import shlex
from pathlib import Path

from fmha_harness.errors import HarnessError
from fmha_harness.project import write_files, write_project
from fmha_harness.templates.starter import TEST_FILE, starter_files
from fmha_harness.wording import counted


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path, nargs="?", help="made if it is missing; no file is overwritten")
    add("--kernel", help="write only a test, a rule and a CI step, for this Python kernel: my.py:attention")


def execute(args: argparse.Namespace) -> int:
    folder = args.folder or Path()
    if args.kernel is not None:
        written, steps = write_files(folder, starter_files(args.kernel, folder)), f"pytest {TEST_FILE}"
    elif args.folder:
        written, steps = write_project(folder), "fmha-harness build && pytest -m debug"
    else:
        raise HarnessError(
            "name a folder for NVIDIA's project, or a Python kernel: init --kernel my.py:attention"
        )
    place = folder.resolve()
    print(
        f"Wrote {counted(len(written), 'file')} to {place}." if written else f"{place} has them all already."
    )
    for file in written if args.kernel else ():
        print(f"  {file}")
    print(f"Next:\n  cd {shlex.quote(str(folder))} && {steps}")
    return 0
