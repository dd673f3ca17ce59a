"""False alarms: a kernel that is known to be right goes through `check --backward` with many seeds."""

import argparse
import sys
from collections import Counter

from _measure import ROOT

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.devices.nvml import detect
from fmha_harness.running.runner import Runner
from fmha_harness.running.settings import Settings, read_count
from fmha_harness.search.build import TIERS, build_tier


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", nargs="?", default="torch-sdpa", help="default: torch-sdpa")
    parser.add_argument("--seeds", type=read_count, default=2, help="how many, from 0 (default: 2)")
    parser.add_argument("--tier", choices=list(TIERS), default="smoke")
    parser.add_argument("--parts", type=read_count, default=1, help="deal each seed's cases into so many")
    parser.add_argument("--part", type=read_count, default=0, help="and run this one, from 0")
    args = parser.parse_args()
    if args.part >= args.parts or not args.seeds:
        parser.error("--seeds must be above 0, and --part below --parts")
    return args


def main() -> bool:
    args, outcomes, alarms, margin = options(), Counter[str](), 0, 0.0
    with Runner(Settings(root=ROOT, kernel=args.kernel), detect()) as runner:
        kernel = runner.kernel()
        if kernel.claims is None:
            sys.exit(f"{args.kernel} is a binary; only Python kernels have gradients")

        def admits(case: FmhaArgs) -> bool:
            return runner.decide(case, (), kernel).stop is None

        for seed in range(args.seeds):
            tier = build_tier(args.tier, kernel.claims, admits, seed=seed, fixed={"backward": True})
            for case in list(filter(admits, tier))[(args.part + seed) % args.parts :: args.parts]:
                result = runner.run(case, (), kernel)
                outcomes[f"{result.outcome}{' with dropout' * bool(case.dropout_p)}"] += 1
                if result.outcome.fails:
                    alarms += 1
                    print(f"{result.outcome}: {case.id}: {result.message}")
                elif result.outcome == "passed":
                    margin = max(margin, result.metrics["margin"])
            counts = ", ".join(f"{count} {name}" for name, count in sorted(outcomes.items()))
            print(f"to seed {seed}: {counts}; worst error {margin:.2f} of its bound", flush=True)
    print(f"false alarms: {alarms}")
    return not alarms and outcomes["passed"] > 0


if __name__ == "__main__":
    sys.exit(not main())
