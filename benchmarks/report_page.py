"""Times the HTML page of a 100,000-case report: writing it, opening it in Chromium, and filtering it."""

import os
import random
import sys
import tempfile
from itertools import islice, product
from pathlib import Path

from _measure import HARNESS, ROOT, judge, seconds

sys.path.insert(0, str(ROOT / "tests/triage"))
from chromium import browser, find_chromium
from made_reports import result, timing, write_report

from fmha_harness import FmhaArgs

CASES = 100_000
DEVICES = ("A100 (sm80)", "L40 (sm89)", "H100 (sm90)", "B200 (sm100)")


def results():
    draw = random.Random(0)
    lengths = (32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192)
    widths, precisions = (16, 32, 40, 64, 72, 80, 128, 160, 256, 512), ("fp16", "bf16", "e4m3")
    shapes = product(range(1, 8), (1, 2, 4, 8, 16), lengths, widths, precisions, (False, True), DEVICES)
    for batch, heads, length, width, precision, causal, device in islice(shapes, CASES):
        case = FmhaArgs(length, length, width, batch, heads, precision, causal=causal)
        if precision == "e4m3" and device == DEVICES[0]:
            step = {"rule": "fp8_rule", "effect": "skip", "reason": "sm80 has no fp8"}
            yield result(case, "skipped", device=device, rules=[step], message="fp8_rule: sm80 has no fp8")
        elif width > 256 and device == DEVICES[1]:
            yield result(case, "unsupported", device=device, message="Unsupported config: shared memory")
        elif width % 16 and causal:
            yield result(case, "mismatch", device=device, message="wrong values", output="a line\n" * 100)
        else:
            rate = width**0.5 * 40 * length / (length + 600) * draw.uniform(0.7, 1)
            figures = timing(100, tflops=rate) if batch == 1 and heads == 16 else {}
            yield result(case, device=device, metrics={"margin": draw.betavariate(6, 5)} | figures)


def main(folder):
    report, page = write_report(folder / "report.jsonl", results()), folder / "report.html"
    seconds([*HARNESS, "report", report, "-o", page])
    met = [judge("CPU seconds to write the page", sum(os.times()[2:4]), at_most=30)]
    met.append(judge("MB", page.stat().st_size / 1e6, at_most=20))
    if not find_chromium():
        sys.exit("Chromium is missing, so the page was not opened; put it on PATH")
    with browser() as chromium:
        tab = chromium.new_page()
        tools = tab.context.new_cdp_session(tab)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy():
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

        unfiltered = tab.locator("#shown", has_text=f"{CASES:,} of {CASES:,} cases")
        tab.goto(page.as_uri(), timeout=0)
        unfiltered.wait_for()
        met.append(judge("CPU seconds of the page's thread to open it", opened := busy(), at_most=3))
        tab.fill("#filter", "bf16 -causal")
        unfiltered.wait_for(state="detached")
        met.append(judge("and to filter it", busy() - opened, at_most=1))
    return all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
