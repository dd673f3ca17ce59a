"""A folder that shows a Python kernel's fault without this package."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from fmha_harness.cases.args import Case
from fmha_harness.errors import SetupError
from fmha_harness.kernels.binaries.binary import start
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.processes.process import Completed, run_to_end
from fmha_harness.kernels.python.protocol import ORACLE_FAULTS
from fmha_harness.kernels.python.warm import WarmKernel
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result

_SCRIPT = "repro.py"
_START_SECONDS = 30.0
_ENDING = re.compile(r"(?:WRONG|RAISED: (?P<error>\w+)): .*")


def require_free(folder: Path) -> None:
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise SetupError(f"{folder} exists and is not an empty folder; give --export a new name")


def require_python(kernel: Kernel) -> WarmKernel:
    if not isinstance(kernel, WarmKernel) or kernel.kind != "python":
        raise SetupError(
            f"--export is for Python kernels, and {kernel} is a {kernel.kind}; drop it, and use the command "
            "that is printed"
        )
    return kernel


def write_bug_report(kernel: WarmKernel, case: Case, folder: Path, failure: Result | None = None) -> str:
    """Runs the script once, and says whether it showed `failure`, which is the result of the case."""
    with tempfile.TemporaryDirectory() as draft:
        try:
            kernel.export(case, Path(draft))
        except SetupError as error:
            raise SetupError(f"nothing was exported: {error}") from None
        if not (Path(draft) / "tensors.npz").is_file():
            raise SetupError("nothing was exported: the kernel's process ended first; try again")
        _copy_script(Path(draft))
        require_free(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for item in Path(draft).iterdir():
            shutil.move(item, folder)
    if kernel.simulated:
        return "it was not tried, since it needs a real GPU. There, a stray read or a race may go unnoticed"
    argv = [sys.executable, "-B", str(folder.absolute() / _SCRIPT)]
    ran = run_to_end(lambda: start(argv, kernel.host, ()), kernel.host.timeout + _START_SECONDS)
    if "calling the kernel" not in ran.stdout:
        last = next(reversed(ran.stderr.strip().splitlines()), "")[:300]
        return f"warning: it can't load the kernel ({last}); copy what is missing into {folder / 'kernel'}"
    if ran.returncode == 0:
        return "warning: it does not show this fault, which takes one of the oracle's further checks"
    shown, same = _shown(ran, failure)
    return f"it shows the fault: {shown}" if same else f"warning: it fails in another way: {shown}"


def _copy_script(folder: Path) -> None:
    """With the modules of ours that it imports, as a package of their own."""
    script = (files(__package__) / "standalone.py").read_text()
    (folder / "_checker").mkdir()
    (folder / "_checker/__init__.py").touch()
    for module in re.findall(r"^from (fmha_harness\S+) import", script, re.MULTILINE):
        package, _, name = module.rpartition(".")
        (folder / f"_checker/{name}.py").write_bytes((files(package) / f"{name}.py").read_bytes())
        script = script.replace(f"from {module} import", f"from _checker.{name} import")
    (folder / _SCRIPT).write_text(script)


def _shown(ran: Completed, failure: Result | None) -> tuple[str, bool]:
    """A copy that lacks one of the kernel's files fails too."""
    endings = list(_ENDING.finditer(ran.stdout))
    if ran.returncode is None:
        shown, outcomes = "the kernel hangs", [Outcome.TIMEOUT]
    elif not endings:
        shown, outcomes = "the kernel crashes", [Outcome.CRASH]
    elif endings[-1]["error"]:
        return endings[-1][0][:300], failure is None or f" {endings[-1]['error']}: " in f"{failure.message} "
    else:
        shown, outcomes = endings[-1][0][:300], [*ORACLE_FAULTS]
    return shown, failure is None or failure.outcome in outcomes
