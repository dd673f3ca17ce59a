"""How well `check` sorts failures into faults, and how soon a saved failure answers."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _measure import HARNESS, ROOT, judge

from fmha_harness import check_kernel

sys.path.insert(0, str(ROOT / "tests/oracle"))
import zoo

ZOO = ROOT / "tests/oracle/zoo.py"


def findings(name):
    with tempfile.TemporaryDirectory() as root:
        started = time.perf_counter()
        found = check_kernel(f"{ZOO}:{name}", root=root).findings
    print(f"{name}, in {time.perf_counter() - started:.0f} s:", flush=True)
    for finding in found:
        print(
            f"  {finding.severity}: {finding.title} ({finding.count}); {finding.condition}; {finding.cause}"
        )
    return found


def fails(name, finding):
    flags = finding.case.argv[finding.case.argv.index("run") + 2 :]
    return subprocess.run([*HARNESS, "run", f"{ZOO}:{name}", *flags], capture_output=True).returncode == 1


def singles(names):
    ones = sum(len(findings(name)) == 1 for name in names)
    return judge(
        f"share of {len(names)} single faults that give one finding", ones / len(names), at_least=0.9
    )


def pairs(names):
    """Two findings tell the faults apart if each fault, alone in a kernel, fails the case of another one."""
    apart = 0
    for name in names:
        found, (first, second) = findings(name), zoo.PAIRS[name]
        is_apart = len(found) == 2 and any(
            fails(first, a) and fails(second, b) for a, b in (found, found[::-1])
        )
        print(f"  {'told apart' if is_apart else 'NOT TOLD APART'}", flush=True)
        apart += is_apart
    return judge(f"share of {len(names)} pairs that give two findings", apart / len(names), at_least=0.8)


def until(command, words, cwd):
    started = time.perf_counter()
    with subprocess.Popen(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as run:
        next(line for line in run.stdout if words in line)
        seconds = time.perf_counter() - started
        run.terminate()
    return seconds


def saved():
    met = []
    with tempfile.TemporaryDirectory() as root:
        kernel = Path(root, "mine.py")
        source = f"import sys\nsys.path.append({str(ZOO.parent)!r})\nfrom zoo import {{}} as attention\n"
        kernel.write_text(source.format("causal_sees_next_key"))
        (finding,) = check_kernel(f"{kernel}:attention", root=root, exitfirst=True).findings
        for name, words in (("causal_sees_next_key", "still fails"), ("two_passes", "fixed")):
            kernel.write_text(source.format(name))
            ratios = []
            for _ in range(3):
                started = time.perf_counter()
                subprocess.run(finding.case.argv, cwd=root, capture_output=True)
                one_run = time.perf_counter() - started
                ratios.append(until([*HARNESS, "check", "mine.py:attention"], words, root) / one_run)
            met.append(judge(f"time to `{words}`, over one `run`", statistics.median(ratios), at_most=2))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["singles", "pairs", "saved"], help="default: all")
    parser.add_argument("names", nargs="*", help="of the zoo's kernels (default: all)")
    args = parser.parse_args()
    parts = {
        "singles": lambda: singles(args.names or list(zoo.FAULTS)),
        "pairs": lambda: pairs(args.names or list(zoo.PAIRS)),
        "saved": saved,
    }
    results = [run() for name, run in parts.items() if args.part in (None, name)]
    sys.exit(not all(results))
