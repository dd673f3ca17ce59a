"""Checks other people's production kernels, each in its own environment: `make field`."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

FIELD = Path(__file__).resolve().parent
BUILD = FIELD.parent / "build"
PAGE = FIELD.parent / "docs" / "field.md"
COLUMNS = ["kernel", "version", "tier", "passed", "skipped", "xfailed", "failed", "paths", "faults"]
COLUMNS += ["allowances", "lines"]
BACKWARD = "-backward"


class Trial(NamedTuple):
    """Its wrapper is `attention`, in the file of its name in kernels/, without any `-backward`."""

    name: str

    @property
    def library(self) -> str:
        return self.name.partition("-")[0]

    @property
    def wrapper(self) -> Path:
        return Path("kernels", f"{self.name.removesuffix(BACKWARD).replace('-', '_')}.py")

    @property
    def python(self) -> Path:
        return BUILD / "env" / f"field-{self.library}" / "bin" / "python"

    @property
    def report(self) -> Path:
        return BUILD / "field" / f"{self.name}.jsonl"


_NAMES = [wrapper.stem.replace("_", "-") for wrapper in FIELD.glob("kernels/[a-z]*.py")]
_NAMES = [name + BACKWARD * name.startswith("published-") for name in _NAMES] + [f"fla-parallel{BACKWARD}"]
TRIALS = {name: Trial(name) for name in sorted(_NAMES) if not name.startswith("old-")}


def check(trial: Trial, options: list[str]) -> None:
    if not trial.python.exists():
        sys.exit(f"{trial.python} is missing; run `make build/env/field-{trial.library}/installed`")
    trial.report.parent.mkdir(parents=True, exist_ok=True)
    trial.report.unlink(missing_ok=True)
    command = [str(trial.python), "-m", "fmha_harness", "check", f"{trial.wrapper}:attention", "--no-shrink"]
    command += ["--tier", "standard", "--timeout", "300", "--report", str(trial.report), *options]
    command += ["--backward"] * trial.name.endswith(BACKWARD)
    tiers = [value for option, value in pairwise(command) if option == "--tier"]
    trial.report.with_suffix(".tier").write_text(tiers[-1])
    print(f"== {trial.name}", flush=True)
    subprocess.run(command, cwd=FIELD, env={"OMP_NUM_THREADS": "1", **os.environ})


def row(trial: Trial) -> tuple[list[Any], bool]:
    """The trial's row of the table, and whether it is green."""
    text = trial.report.read_text() if trial.report.exists() else ""
    lines = [json.loads(line) for line in text.splitlines()]
    if not (lines and lines[-1].get("complete")):
        return [trial.name, "", "did not finish", *[""] * (len(COLUMNS) - 3)], False
    cases = [line for line in lines if line["type"] == "case"]
    counts = Counter(case["outcome"] for case in cases)
    green = [counts["passed"], counts["skipped"] + counts["unverified"], counts["xfailed"]]
    expected = (rule for case in cases if case["outcome"] == "xfailed" for rule in case["rules"])
    cells = [
        trial.name,
        version(trial),
        ran(trial, lines),
        *green,
        len(cases) - sum(green),
        len({case["path"] for case in cases} - {None}),
        len({rule["rule"] for rule in expected if rule["effect"] == "xfail"}),
        ", ".join(sorted({allowance for case in cases for allowance in case["allows"] or ()})),
        sum(bool(line.strip()) for line in (FIELD / trial.wrapper).read_text().splitlines()),
    ]
    return cells, sum(green) == len(cases) and counts["passed"] > 0


def ran(trial: Trial, lines: list[dict[str, Any]]) -> str:
    """The tier that the report is of, and the share of it."""
    tier = trial.report.with_suffix(".tier").read_text()
    shares = [f"{len(line['tests'])} of {line['total']}" for line in lines if line["type"] == "shard"]
    return ", ".join([tier, *shares])


def version(trial: Trial) -> str:
    """As pinned for its environment."""
    package = trial.name.removeprefix("published-").removesuffix(BACKWARD)
    pin = rf"\s{package}=" if trial.library == "published" else rf"(?m)^FIELD_{trial.library} := .*?"
    return re.findall(rf"{pin}=([\d.]+)", (FIELD / "field.mk").read_text())[0]


def table(rows: list[list[Any]], columns: list[str]) -> str:
    return tabulate(rows, columns, "github", disable_numparse=True)


def write(rows: list[list[Any]], columns: list[str], names: list[str]) -> None:
    """Into the manual's table with these columns. The other `names` keep their rows."""
    page = PAGE.read_text()
    old = re.findall(rf"(?m)^\| {columns[0]} .*\n(?:\|.*\n)+", page)[0]
    kept = [[cell.strip() for cell in line.split("|")[1:-1]] for line in old.splitlines()[2:]]
    by_name = {cells[0]: cells for cells in kept + rows}
    PAGE.write_text(page.replace(old, table([by_name[n] for n in names if n in by_name], columns) + "\n"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Options after `--` go to `check`.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(TRIALS)} (default: all)")
    parser.add_argument("--no-run", action="store_true", help="read the reports of an earlier run")
    parser.add_argument("--write", action="store_true", help="put these rows into docs/field.md")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:split])
    names = arguments.names or list(TRIALS)
    if unknown := [name for name in names if name not in TRIALS]:
        parser.error(f"no trial is named {unknown[0]}; choose from {', '.join(TRIALS)}")
    for name in () if arguments.no_run else names:
        check(TRIALS[name], sys.argv[split + 1 :])
    results = {name: row(TRIALS[name]) for name in names}
    rows = [cells for cells, _ in results.values()]
    print(table(rows, COLUMNS))
    if arguments.write:
        write(rows, COLUMNS, list(TRIALS))
    if wrong := [name for name, (_, is_green) in results.items() if not is_green]:
        print(f"Not green: {', '.join(wrong)}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
