"""Reports made to order, for the tests of what reads them and for the benchmark of the page."""

import json

from fmha_harness import Outcome
from fmha_harness.results.result import Result


def result(case, outcome="passed", **fields):
    launched = outcome not in ("skipped", "dry_run")
    known = {"kernel": "bin/k.exe", "device": "cpu", "rules": [], "executed": launched} | fields
    known.setdefault("argv", [known["kernel"], *case.to_flags(), "-v", "1"])
    return Result(id=case.id, outcome=Outcome(outcome), **known)


def timing(micros, *, spread=0.01, **more):
    return {"time_us": micros, "time_min_us": micros * (1 - spread), "rounds": 20} | more


def write_report(path, results):
    """A string among the results names a test that failed outside of its cases. A pair is a whole line."""
    named = (("test", {"test": r, "status": "failed"}) if isinstance(r, str) else r for r in results)
    told = (("case", r.to_json()) if isinstance(r, Result) else r for r in named)
    lines = [("run", {}), *told, ("summary", {"complete": True})]
    path.write_text("".join(json.dumps({"schema": 1, "type": kind, **rest}) + "\n" for kind, rest in lines))
    return path
