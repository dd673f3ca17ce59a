"""Shows the smoke tier finding four faults that onnxruntime has since mended: `make onnxruntime-faults`.

A fault counts only by a case that isolates it: wrong on the old release, right on the new one, and right
on the old one too as soon as any one part of the fault's trigger is taken away.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from fmha_harness import FmhaArgs


class Fault(NamedTuple):
    name: str
    adapter: str
    triggers: Callable[[FmhaArgs], object]
    controls: list[dict[str, Any]]
    """Changes to the case, each of which disarms the fault."""


FAULTS = [
    Fault(
        "query heads read the wrong KV head",
        "onnxruntime",
        lambda case: 1 < (case.num_kv_heads or 1) < case.num_head,
        [{"num_kv_heads": None}, {"num_kv_heads": 1}],
    ),
    Fault(
        "softcap comes after the mask",
        "onnxruntime",
        lambda case: case.softcap and (case.causal or case.mask_pattern),
        [{"softcap": None}, {"causal": False, "mask_pattern": None}],
    ),
    Fault(
        "a fully masked row is not zero",
        "onnxruntime",
        lambda case: case.mask_pattern == "empty_rows",
        [{"mask_pattern": "random"}],
    ),
    Fault(
        "the window is one key too wide",
        "onnxruntime-gqa",
        lambda case: case.window,
        [{"window": None, "causal": True}],
    ),
]
MOST_TRIES = 4


@cache
def smoke_tier(python: str, adapter: str) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.jsonl")
        command = [python, "-m", "fmha_harness", "check", adapter, "--disable-rules", "--report", str(report)]
        ran = subprocess.run(command, capture_output=True, text=True)
        if ran.returncode not in (0, 1) or not report.exists():
            sys.exit(f"{' '.join(command)} could not run: {ran.stderr.strip()}")
        lines = map(json.loads, report.read_text().splitlines())
        return {line["id"]: line for line in lines if line["type"] == "case"}


def passes(python: str, adapter: str, case: FmhaArgs) -> bool:
    if known := smoke_tier(python, adapter).get(case.id):
        return bool(known["outcome"] == "passed")
    command = [python, "-m", "fmha_harness", "run", adapter, *case.to_flags()]
    return subprocess.run(command, capture_output=True).returncode == 0


def witness(fault: Fault, old: str, new: str) -> dict[str, Any] | None:
    results = smoke_tier(old, fault.adapter)
    wrong = [FmhaArgs.from_id(name) for name, result in results.items() if result["outcome"] == "mismatch"]
    suspects = [case for case in wrong if case.precision == "fp32" and fault.triggers(case)]
    for case in sorted(suspects, key=lambda case: len(case.to_flags()))[:MOST_TRIES]:
        controls = (case._replace(**change) for change in fault.controls)
        if passes(new, fault.adapter, case) and all(passes(old, fault.adapter, c) for c in controls):
            return results[case.id]
    return None


def release(python: str) -> str:
    source = "from importlib.metadata import version; print(version('onnxruntime'))"
    return subprocess.run([python, "-c", source], capture_output=True, text=True, check=True).stdout.strip()


def main(old: str, new: str) -> int:
    found = [(fault, witness(fault, old, new)) for fault in FAULTS]
    print(f"Wrong on onnxruntime {release(old)} and right on {release(new)}:")
    for fault, result in found:
        evidence = f"{fault.adapter} {result['id']}\n  {result['message']}" if result else "NO CASE SHOWS IT"
        print(f"\n{fault.name}\n  {evidence}")
    rows = []
    for adapter in dict.fromkeys(fault.adapter for fault in FAULTS):
        for python in (old, new):
            results = smoke_tier(python, adapter)
            fp32 = [result["outcome"] for name, result in results.items() if name.startswith("fp32-")]
            failed = len(fp32) - fp32.count("passed") - fp32.count("skipped")
            rows.append((adapter, release(python), fp32.count("passed"), failed))
    print("", tabulate(rows, ["smoke tier, fp32", "release", "passed", "failed"]), sep="\n")
    return 0 if all(result for _, result in found) else 1


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(f"usage: {sys.argv[0]} OLD_PYTHON NEW_PYTHON; or run `make onnxruntime-faults`")
    sys.exit(main(*sys.argv[1:]))
