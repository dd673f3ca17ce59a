"""Checks published kernels as their authors would: unchanged, with no wrapper or rule."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from typing import Any, NamedTuple

from trial import BUILD, FIELD, table, write

PYTHON = BUILD / "env" / "field-published" / "bin" / "python"
SERIOUS = ["wrong", "memory", "fragile"]
SEVERITIES = [*SERIOUS, "unguarded", "convention"]
COLUMNS = ["package", "version", "passed", *SEVERITIES]


class Published(NamedTuple):
    kernel: str
    faults: tuple[str, ...] = ()
    """Each fault that the manual lists, as a pattern that one of the findings must match."""


KERNELS = {
    "aule-attention": Published("aule.triton_flash:flash_attention_triton", ("with window", "biased output")),
    "flag-gems": Published(
        "flag_gems.ops.attention:scaled_dot_product_attention",
        ("wrong output with mask", "log2", "strided views"),
    ),
    "flash-attention-jax": Published(
        "flash_attention_jax.flash_attention:flash_attention",
        ("wrong: wrong output", "wrong shape", "an exception"),
    ),
    "flash-attention-triton": Published(
        "flash_attention_triton.flash_attention_2:flash_attention_v2", ("with bf16",)
    ),
    "gpt-oss": Published("gpt_oss.triton.attention:attention", ("wrong: .*fewer queries than keys",)),
    "memory-efficient-attention": Published(
        "memory_efficient_attention.attention_torch:efficient_dot_product_attention",
        ("more than 4,096 keys", "wrong shape"),
    ),
    "memory-efficient-attention-pytorch": Published(
        "memory_efficient_attention_pytorch.memory_efficient_attention:memory_efficient_attention",
        ("wrong: NaN",),
    ),
    "pascal-attn": Published("pascal_attn.nn:TiledAttention"),
    "ring-attention-pytorch": Published(
        "ring_attention_pytorch.ring_flash_attention:ring_flash_attn",
        ("only the first 1024 keys", "causal, and mask", "more queries than keys"),
    ),
    "x-transformers": Published("x_transformers.attend:Attend"),
}


def check(name: str, options: list[str]) -> None:
    """In an empty folder, so that no saved failure or rule has a say."""
    report = BUILD / "field" / f"{name}.jsonl"
    report.parent.mkdir(parents=True, exist_ok=True)
    report.unlink(missing_ok=True)
    print(f"== {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [str(PYTHON), "-m", "fmha_harness", "check", KERNELS[name].kernel, "--report", str(report)]
        subprocess.run([*command, *options], cwd=folder, env={"OMP_NUM_THREADS": "1", **os.environ})


def row(name: str) -> tuple[list[Any], list[str]]:
    """The kernel's row of the table, and what is not as the manual says."""
    report = BUILD / "field" / f"{name}.jsonl"
    lines = [json.loads(line) for line in report.read_text().splitlines()] if report.exists() else []
    version = re.findall(rf"\s{name}==([\d.]+)", (FIELD / "field.mk").read_text())[0]
    if not (lines and lines[-1].get("complete")):
        return [name, version, "did not finish", *[""] * len(SEVERITIES)], ["it did not finish"]
    found = [line for line in lines if line["type"] == "finding"]
    texts = [f"{f['severity']}: {f['title']}; {f['condition']}; {f['cause']}" for f in found]
    known = KERNELS[name].faults
    surprises = [f"not found: {fault}" for fault in known if not any(re.search(fault, t) for t in texts)]
    serious = (text for text in texts if text.startswith(tuple(SERIOUS)))
    surprises += [f"new: {text}" for text in serious if not any(re.search(fault, text) for fault in known)]
    counts = Counter(finding["severity"] for finding in found)
    return [
        name,
        version,
        lines[-1]["outcomes"].get("passed", 0),
        *(counts[s] for s in SEVERITIES),
    ], surprises


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(KERNELS)} (default: all)")
    parser.add_argument("--no-run", action="store_true", help="read the reports of an earlier run")
    parser.add_argument("--write", action="store_true", help="put these rows into docs/field.md")
    parser.add_argument("--max-time", metavar="S", default="300", help="for each search (default: 300)")
    arguments = parser.parse_args()
    names = arguments.names or list(KERNELS)
    if unknown := [name for name in names if name not in KERNELS]:
        parser.error(f"no package is named {unknown[0]}; choose from {', '.join(KERNELS)}")
    if not PYTHON.exists():
        sys.exit(f"{PYTHON} is missing; run `make build/env/field-published/installed`")
    for name in () if arguments.no_run else names:
        check(name, ["--max-time", arguments.max_time])
    results = {name: row(name) for name in names}
    rows = [cells for cells, _ in results.values()]
    print(table(rows, COLUMNS))
    if arguments.write:
        write(rows, COLUMNS, list(KERNELS))
    surprises = [f"{name}: {surprise}" for name, (_, some) in results.items() for surprise in some]
    print(*surprises, sep="\n")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
