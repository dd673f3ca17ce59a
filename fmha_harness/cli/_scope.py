"""The options by which `plan` and `rules audit` choose sweeps, GPUs and build gates."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from fmha_harness.filters.rule import RuleLike
from fmha_harness.planning.scope import Scope, read_gates, read_gpus
from fmha_harness.planning.survey import Listener, Surveyed
from fmha_harness.project import sweeps_root
from fmha_harness.wording import printable


def add_scope_options(parser: argparse.ArgumentParser, *, default_gates: str) -> None:
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="*", help="files, folders or FILE::SWEEP (default: every sweep)")
    add("-m", dest="marks", metavar="MARKS", help="only sweeps with these marks, as in pytest")
    add(
        "--gpu",
        action="append",
        help="sm80, A100, a list with commas, `local`, `accelerators`, or `all` (the default)",
    )
    add(
        "--gates",
        help=f"the open build gates: a list with commas, `all` or `none` (default: {default_gates})",
    )
    add("--kernel", help="plan for this kernel, in place of each test's own")
    add("--waivers", metavar="FILE", type=Path, help="in place of the project's waivers.toml")


def read_scope(args: argparse.Namespace, default: Scope) -> Scope:
    """What the options leave out comes from `default`."""
    return Scope(
        root=default.root,
        gpus=read_gpus(args.gpu) if args.gpu else default.gpus,
        gates=default.gates if args.gates is None else read_gates(args.gates),
        paths=[_from_root(path, default.root) for path in args.paths] or default.paths,
        marks=default.marks if args.marks is None else args.marks,
        kernel=args.kernel or default.kernel,
        cwd=Path.cwd() if args.kernel else default.cwd,
        waivers=args.waivers.absolute() if args.waivers else default.waivers,
    )


def whole_project(gates: Iterable[str]) -> Scope:
    return Scope(root=sweeps_root(), gpus=read_gpus(["all"]), gates=frozenset(gates))


def survey(scope: Scope, listener: Listener) -> Surveyed:
    from fmha_harness.plugin import planning  # the other commands start faster without pytest

    return planning.survey(scope, listener)


def sweep_rules(test: str | None, root: Path) -> RuleLike:
    """The rules of the project's sweep that a report's test came from, if it came from one."""
    if not test:
        return ()
    from fmha_harness.plugin.planning import find_sweep

    sweep = find_sweep(test, root)
    return sweep.rules if sweep else ()


def tell(notices: Iterable[str]) -> None:
    for notice in notices:
        print(f"fmha-harness: note: {printable(notice)}", file=sys.stderr)


def _from_root(path: str, root: Path) -> str:
    file, separator, test = path.partition("::")
    return os.path.relpath(file, root) + separator + test
