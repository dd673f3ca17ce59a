"""Show how many cases run on each GPU, and which rule stops the rest. Launches nothing."""

import argparse
import shlex
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from fmha_harness.cli._scope import add_scope_options, read_scope, survey, tell, whole_project
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.kernel import open_gates
from fmha_harness.planning.changes import changes
from fmha_harness.planning.explain import explain
from fmha_harness.planning.plan import launched, make_plan
from fmha_harness.planning.planfile import PlanFile, StoredGpuPlan, write_plan
from fmha_harness.planning.render import FORMATS
from fmha_harness.planning.scope import Scope
from fmha_harness.planning.survey import PlannedCase
from fmha_harness.project import sweeps_root
from fmha_harness.results.text import command_line
from fmha_harness.wording import counted, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_scope_options(parser, default_gates="those set in the environment")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--format", type=str.lower, choices=FORMATS, help="how to print the plan (default: table)")
    add("--cases", action="store_true", help="list each case that runs: GPU, test and command, between tabs")
    add("--explain", metavar="CASE", help="each rule's verdict on one case: an id, or --explain='FLAGS'")
    add("--write", metavar="FILE", type=Path, help="save the plan, with its GPUs, gates and selection")
    add("--update", metavar="FILE", type=Path, help="save it again, with the choices that the file records")
    add("--check", metavar="FILE", type=Path, help="exit with 1, and say how, if the saved plan has changed")


def execute(args: argparse.Namespace) -> int:
    if args.check:
        return _check(args)
    default = PlanFile(args.update, sweeps_root()).scope if args.update else whole_project(open_gates())
    scope = read_scope(args, default)
    if args.explain is not None:
        print(*explain(args.explain, scope, survey), sep="\n")
    elif args.cases:
        _list_cases(scope)
    elif path := args.write or args.update:
        _write(path, scope)
    else:
        plan = make_plan(scope, survey)
        tell(plan.notices)
        print(FORMATS[args.format or "table"](plan))
    return 0


def _list_cases(scope: Scope) -> None:
    # Nothing is printed until the whole plan is known to be sound.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:

        def note(planned: PlannedCase) -> None:
            kernel = planned.question(planned.gpus[0]).context["kernel"]
            command = command_line(kernel.command(planned.decision.case), scope.cwd)
            spool.writelines(f"{gpu}\t{planned.test}\t{command}\n" for gpu in planned.gpus)

        tell(make_plan(scope, survey, note).notices)
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)


def _write(path: Path, scope: Scope) -> None:
    if any(gpu.uuid for gpu in scope.gpus.values()):
        raise HarnessError(
            "a plan file must mean the same on every machine; name the GPUs in place of `local`"
        )
    if scope.kernel and scope.cwd != scope.root:
        raise HarnessError(f"a plan file names its kernel from the project's root; run this in {scope.root}")
    plan = make_plan(scope, survey, for_file=True)
    tell(plan.notices)
    write_plan(path, plan)
    runs = sum(launched(gpu.rulings) for gpu in plan.gpus.values())
    gates = " ".join(sorted(scope.gates)) or "none set"
    print(f"Wrote {path}: {runs} cases run, over {counted(len(plan.gpus), 'GPU')}. Build gates: {gates}")


def _check(args: argparse.Namespace) -> int:
    if args.paths or args.kernel or args.waivers or args.marks is not None or args.gates is not None:
        raise HarnessError(
            "--check takes the sweeps, gates, kernel and waivers from the file; drop those options"
        )
    saved = PlanFile(args.check, sweeps_root())
    scope = replace(saved.scope, gpus=read_scope(args, saved.scope).gpus)
    if missing := [gpu for gpu in scope.gpus if gpu not in saved.gpus]:
        raise HarnessError(f"{args.check} has no plan for {missing[0]}; choose from {', '.join(saved.gpus)}")
    plan = make_plan(scope, survey, for_file=True)
    tell(plan.notices)
    lines = [
        line
        for name, gpu in plan.gpus.items()
        for line in changes(name, saved.gpus[name], StoredGpuPlan.of(gpu))
    ]
    if not lines:
        print(f"{args.check} is up to date.")
        return 0
    print(*map(printable, lines), sep="\n")
    update = shlex.join(["fmha-harness", "plan", "--update", str(args.check)])
    print(f"The plan has changed. If that is meant, run: {update}")
    return 1
