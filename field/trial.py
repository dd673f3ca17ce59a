"""Checks other people's production kernels, each in its own environment: `make field`."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

FIELD = Path(__file__).resolve().parent
BUILD = FIELD.parent / "build"
PAGE = FIELD.parent / "docs" / "field.md"


class Trial(NamedTuple):
    kernel: str
    environment: str
    distribution: str
    shards: int
    """The last of this many shards runs."""
    gflop: float
    """Cases with more work are skipped."""
    must_fail: bool = False

    @property
    def python(self) -> Path:
        return BUILD / "env" / f"field-{self.environment}" / "bin" / "python"


TRIALS = {
    "mlx": Trial("mlx_sdpa.py:attention", "mlx", "mlx", 24, 0.02),
    "openvino": Trial("openvino_sdpa.py:attention", "openvino", "openvino", 24, 0.02),
    "onnxruntime-padded": Trial("onnxruntime_contrib.py:padded", "onnxruntime", "onnxruntime", 24, 0.02),
    "onnxruntime-zeroed": Trial("onnxruntime_contrib.py:zeroed", "onnxruntime", "onnxruntime", 24, 0.02),
    "vllm-unified": Trial("vllm_unified.py:attention", "vllm", "vllm", 64, 0.02),
    "sglang-decode": Trial("sglang_decode.py:attention", "sglang", "sglang", 64, 0.02),
}
TRIALS["onnxruntime-zeroed-old"] = TRIALS["onnxruntime-zeroed"]._replace(
    environment="onnxruntime-old", must_fail=True
)
COLUMNS = [
    "kernel",
    "version",
    "share",
    "passed",
    "skipped",
    "failed",
    "xfailed",
    "paths",
    "faults",
    "allowances",
    "lines",
]


def report(name: str) -> Path:
    return BUILD / "field" / f"{name}.jsonl"


def check(name: str, options: list[str]) -> None:
    trial = TRIALS[name]
    if not trial.python.exists():
        sys.exit(f"{trial.python} is missing; run `make build/env/field-{trial.environment}/installed`")
    report(name).parent.mkdir(parents=True, exist_ok=True)
    report(name).unlink(missing_ok=True)
    command = [str(trial.python), "-m", "fmha_harness", "check", f"kernels/{trial.kernel}", "--no-shrink"]
    command += [
        "--shard",
        f"{trial.shards}/{trial.shards}",
        "--cpu-budget",
        str(trial.gflop),
        "--timeout",
        "300",
    ]
    print(f"== {name}", flush=True)
    subprocess.run(
        [*command, "--report", str(report(name)), *options],
        cwd=FIELD,
        env={"OMP_NUM_THREADS": "1", **os.environ},
    )


def row(name: str) -> tuple[list[Any], bool]:
    """The trial's row of the table, and whether it went as it should."""
    trial = TRIALS[name]
    lines = (
        [json.loads(line) for line in report(name).read_text().splitlines()] if report(name).exists() else []
    )
    if not lines or lines[-1]["type"] != "summary" or not lines[-1]["complete"]:
        return [name, "", "did not finish", *[""] * (len(COLUMNS) - 3)], False
    cases = [line for line in lines if line["type"] == "case"]
    counts = Counter(case["outcome"] for case in cases)
    failed = len(cases) - sum(counts[outcome] for outcome in ("passed", "skipped", "xfailed"))
    expected = (rule for case in cases if case["outcome"] == "xfailed" for rule in case["rules"])
    shares = [f"{len(line['tests'])} of {line['total']}" for line in lines if line["type"] == "shard"]
    source = (FIELD / "kernels" / trial.kernel.split(":")[0]).read_text()
    cells = [
        name,
        version(trial),
        shares[0] if shares else "all",
        *(counts["passed"], counts["skipped"], failed, counts["xfailed"]),
        len({case["path"] for case in cases} - {None}),
        len({rule["rule"] for rule in expected if rule["effect"] == "xfail"}),
        ", ".join(sorted({allowance for case in cases for allowance in case["allows"] or ()})),
        sum(bool(line.strip()) for line in source.splitlines()),
    ]
    return cells, counts["mismatch"] > 0 if trial.must_fail else failed == 0 and counts["passed"] > 0


def version(trial: Trial) -> str:
    source = f"from importlib.metadata import version; print(version({trial.distribution!r}))"
    return subprocess.check_output([trial.python, "-c", source], text=True).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Options after `--` go to `check`.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(TRIALS)} (default: all)")
    parser.add_argument("--no-run", action="store_true", help="read the reports of an earlier run")
    parser.add_argument("--write", action="store_true", help="put the table into docs/field.md")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:split])
    names = arguments.names or list(TRIALS)
    if unknown := [name for name in names if name not in TRIALS]:
        parser.error(f"no trial is named {unknown[0]}; choose from {', '.join(TRIALS)}")
    for name in () if arguments.no_run else names:
        check(name, sys.argv[split + 1 :])
    results = {name: row(name) for name in names}
    table = tabulate([cells for cells, _ in results.values()], COLUMNS, "github", disable_numparse=True)
    print(table)
    if arguments.write:
        PAGE.write_text(
            re.sub(r"(?m)^\| kernel .*\n(\|.*\n)+", lambda _: table + "\n", PAGE.read_text(), count=1)
        )
    if wrong := [name for name, (_, as_expected) in results.items() if not as_expected]:
        print(f"Not as expected: {', '.join(wrong)}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
