"""Finds publicly reported faults again in old releases, and passes the mended releases: `make field-old`.

The search is told nothing of a fault. But an old release may have several, so a failure counts only if it
isolates this one: the case has the report's trigger, still fails without the others' triggers, passes on the
mended release, and passes on the old one too as soon as any one part of the trigger is taken away.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from fmha_harness import FmhaArgs, sequence_groups

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "field.md"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", **os.environ}
MOST_TRIES = 6
NO_FAILURE = ("passed", "skipped", "unverified", "xfailed")
Line = dict[str, Any]


class Subject(NamedTuple):
    library: str
    repository: str
    kernel: str
    mended: str


class Fault(NamedTuple):
    subject: Subject
    report: str
    old: str
    name: str
    triggers: Callable[[FmhaArgs], object]
    controls: list[dict[str, Any]]
    """Changes to the case, each of which disarms the fault."""
    raises: str = ""
    """The report's own error, which needs no control."""


ONNX = Subject("onnxruntime", "microsoft/onnxruntime", "onnxruntime", "1.28.0")
JAX = Subject("jax", "jax-ml/jax", "jax", "0.8.2")
OPENVINO = Subject(
    "openvino", "openvinotoolkit/openvino", "field/kernels/openvino_sdpa.py:attention", "2025.3.0"
)
VLLM = Subject("vllm", "vllm-project/vllm", "field/kernels/old_vllm.py:attention", "0.35.0")

FAULTS = [
    Fault(
        *(ONNX, "pull/26057", "1.23.0", "Query heads read the wrong KV head"),
        lambda case: 1 < (case.num_kv_heads or 1) < case.num_head,
        [{"num_kv_heads": None}, {"num_kv_heads": 1}],
    ),
    Fault(
        *(ONNX, "pull/28379", "1.23.0", "Softcap comes after the mask"),
        lambda case: case.softcap and (case.causal or case.mask_pattern),
        [{"softcap": None}, {"causal": False, "mask_pattern": None}],
    ),
    Fault(
        *(ONNX, "pull/28958", "1.23.0", "A fully masked row is not zero"),
        lambda case: case.mask_pattern == "empty_rows",
        [{"mask_pattern": "random"}],
    ),
    Fault(
        *(ONNX._replace(kernel="onnxruntime-gqa"), "pull/25927", "1.23.0", "The window is one key too wide"),
        lambda case: case.window,
        [{"window": None, "causal": True}],
    ),
    Fault(
        ONNX._replace(kernel="field/kernels/old_onnxruntime.py:padded"),
        *("issues/28904", "1.27.0", "The causal diagonal ignores a padded cache's length"),
        lambda case: case.causal and any(1 < group.queries < group.keys for group in sequence_groups(case)),
        [{"causal": False}],
    ),
    Fault(
        ONNX._replace(kernel="field/kernels/old_onnxruntime.py:top_left"),
        *("issues/29020", "1.27.0", "A single query gets no causal mask"),
        lambda case: case.seq_len_q == 1,
        [{"seq_len_q": 2}],
    ),
    Fault(
        *(OPENVINO, "issues/31630", "2025.2.0", "A boolean mask gives NaN"),
        lambda case: case.mask_pattern,
        [{"mask_pattern": None}],
    ),
    Fault(
        *(JAX, "issues/32300", "0.8.1", "A window is ignored unless there is a mask too"),
        lambda case: case.window and not (case.causal or case.mask_pattern),
        [{"window": None}, {"mask_pattern": "random"}],
    ),
    Fault(
        *(VLLM, "pull/23424", "0.10.1.1", "Over 16 query heads to a KV head divide by zero"),
        lambda case: case.num_head > 16 * (case.num_kv_heads or case.num_head),
        [],
        "ZeroDivisionError",
    ),
    Fault(
        *(VLLM, "pull/30887", "0.13.0", "NaN in V behind the window spoils the output"),
        lambda case: case.window and case.probe == "masked_nan",
        [{"probe": "noise"}],
    ),
    Fault(
        *(VLLM, "issues/56578", "0.30.0", "Softcap gives NaN for large scores"),
        lambda case: case.softcap,
        [{"softcap": None}],
    ),
]


class Release(NamedTuple):
    subject: Subject
    version: str

    @property
    def folder(self) -> Path:
        return Path("build", "env", f"{self.subject.library}-{self.version}")

    @property
    def report(self) -> Path:
        kernel = re.sub(r"\W+", "-", Path(self.subject.kernel).name)
        return ROOT / "build" / "field-old" / f"{kernel}-{self.version}.jsonl"

    def command(self, verb: str, *options: str) -> list[str]:
        return [
            str(ROOT / self.folder / "bin/python"),
            "-m",
            "fmha_harness",
            verb,
            self.subject.kernel,
            *options,
        ]

    def install(self) -> None:
        """This script runs in .venv, so make must leave that alone."""
        command = ["make", "--silent", "--old-file=.venv/installed", str(self.folder / "installed")]
        if subprocess.run(command, cwd=ROOT).returncode:
            sys.exit(f"{self.subject.library} {self.version} did not install")

    def passes(self, case: FmhaArgs) -> bool:
        command = self.command("run", *case.to_flags())
        return subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True).returncode == 0

    def smoke(self) -> Iterator[Line]:
        """The lines of the smoke tier's report, as they come. Closing this ends the run."""
        print(f"== {self.subject.kernel} on {self.subject.library} {self.version}", flush=True)
        self.install()
        self.report.parent.mkdir(parents=True, exist_ok=True)
        self.report.unlink(missing_ok=True)
        command = self.command("check", "--no-shrink", "--timeout", "300", "--report", str(self.report))
        with self.report.with_suffix(".log").open("w") as log:
            check = subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stdout=log, stderr=log)
        try:
            seen, running = 0, True
            while running:
                time.sleep(0.5)
                running = check.poll() is None
                lines = self.report.read_text().split("\n")[:-1] if self.report.exists() else []
                yield from map(json.loads, lines[seen:])
                seen = len(lines)
        finally:
            check.send_signal(signal.SIGINT)
            check.wait()
        if check.returncode not in (0, 1):
            sys.exit(f"the check did not finish; see {log.name}")


def outcomes(mended: Release, reuse: bool) -> dict[str, str]:
    """The whole smoke tier's, by case."""
    lines = []
    if reuse and mended.report.exists():
        lines = [json.loads(line) for line in mended.report.read_text().splitlines()]
    if not (lines and lines[-1].get("complete")):
        lines = list(mended.smoke())
    return {line["id"]: line["outcome"] for line in lines if line["type"] == "case"}


def without_others(case: FmhaArgs, others: list[Fault]) -> FmhaArgs:
    """A bias goes too: no fault here needs one, and ONNX Runtime 1.23.0 raises on some."""
    for other in others:
        if other.triggers(case):
            case = case._replace(**other.controls[0])
    return case._replace(bias=FmhaArgs().bias)


def witnesses(old: Release, faults: list[Fault]) -> dict[str, tuple[int, Line]]:
    """For each fault, the first case that isolates it, and its place in the run. Stops when all have one."""
    found: dict[str, tuple[int, Line]] = {}
    tries: Counter[str] = Counter()
    mended = old._replace(version=old.subject.mended)
    mended.install()
    with closing(old.smoke()) as lines:
        cases = (line for line in lines if line["type"] == "case" and line["outcome"] != "skipped")
        for place, line in enumerate(cases, 1):
            case = FmhaArgs.from_flags(line["argv"][line["argv"].index(old.subject.kernel) + 1 :])
            if line["outcome"] in NO_FAILURE or case.after:  # a control can't disarm the earlier call
                continue
            for fault in faults:
                fits = fault.triggers(case) and fault.raises in line["message"]
                if fits and fault.name not in found and tries[fault.name] < MOST_TRIES:
                    tries[fault.name] += 1
                    alone = without_others(case, [other for other in faults if other is not fault])
                    controls = (alone._replace(**change) for change in fault.controls)
                    if not old.passes(alone) and all(map(old.passes, controls)) and mended.passes(alone):
                        found[fault.name] = place, line
                        print(f"{fault.name}\n  {line['id']}\n  {line['message']}", flush=True)
            if all(fault.name in found or tries[fault.name] == MOST_TRIES for fault in faults):
                break
    return found


def main() -> int:
    libraries = list(dict.fromkeys(fault.subject.library for fault in FAULTS))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "names", nargs="*", metavar="LIBRARY", help=f"of {', '.join(libraries)} (default: all)"
    )
    parser.add_argument("--reuse", action="store_true", help="keep finished runs of the mended releases")
    parser.add_argument("--write", action="store_true", help="put the table into docs/field.md")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in libraries]:
        parser.error(f"no library is named {unknown[0]}; choose from {', '.join(libraries)}")
    if arguments.write and arguments.names:
        parser.error("--write needs every library")
    faults = [fault for fault in FAULTS if fault.subject.library in (arguments.names or libraries)]

    rows, wrong = [], []
    for subject in dict.fromkeys(fault.subject for fault in faults):
        mended = outcomes(Release(subject, subject.mended), arguments.reuse)
        counts = Counter(outcome for outcome in mended.values() if outcome != "skipped")
        verdict = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        if not counts["passed"] or set(counts) - set(NO_FAILURE):
            wrong.append(f"{subject.kernel} fails on {subject.library} {subject.mended}")
        for version in dict.fromkeys(fault.old for fault in faults if fault.subject == subject):
            sought = [fault for fault in faults if (fault.subject, fault.old) == (subject, version)]
            found = witnesses(Release(subject, version), sought)
            for fault in sought:
                address = f"https://github.com/{subject.repository}/{fault.report}"
                place = found[fault.name][0] if fault.name in found else "NOT FOUND"
                rows.append(
                    [f"[{fault.name}]({address})", subject.library, version, place, subject.mended, verdict]
                )
            wrong += [f"no case isolates: {fault.name}" for fault in sought if fault.name not in found]

    columns = ["report", "library", "old", "found by case", "mended", "its smoke tier"]
    table = re.sub(
        r"-{4,}", "---", re.sub(" +", " ", tabulate(rows, columns, "github", disable_numparse=True))
    )
    print(table, *wrong, sep="\n")
    if arguments.write:
        PAGE.write_text(
            re.sub(r"(?m)^\| report .*\n(\|.*\n)+", lambda _: table + "\n", PAGE.read_text(), count=1)
        )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
