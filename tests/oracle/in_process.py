"""A tier without the worker, so that a hundred kernels don't each pay for importing torch."""

import json
import os
from functools import cache
from pathlib import Path

import torch

from fmha_harness.cases.geometry import flops
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.limits import refusal
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.oracle.subject import Subject
from fmha_harness.search.build import TIERS, Builder

torch.set_num_threads(1)

LAST_CAUGHT = Path(__file__).with_name("last_caught.json")


@cache
def tier(name, claims, seed=0, refuses=None, **fixed):
    def ask(case):
        reason = refusal(case, claims) or (refuses and refuses(case))
        return reason or ("too large" if flops(case) >= 1e10 else None)

    builder = Builder(claims, ask, seed=seed, fixed=fixed)
    return list(
        dict.fromkeys(case for stage in TIERS[name] for case in builder.build(stage) if not ask(case))
    )


def tier_of(function, name="smoke", seed=0, **fixed):
    declaration = declaration_of(function)
    return tier(name, declaration.claims, seed, declaration.refuses, **fixed)


def failures(function, cases=None, *, hint=True):
    """The case and the answer of each that does not pass, as they come. By default, of the smoke tier."""
    subject = Subject(function)
    for case in tier_of(function) if cases is None else cases:
        answer = execute(subject, case.to_flags(), hint=hint)
        if (answer.code and answer.outcome != "skipped") or answer.outcome == "unverified":
            yield case, answer


def caught(function, cases=None, *, hint=True):
    """Those failures in which the oracle found a fault. An exception fails the test, and is no catch."""
    for case, answer in failures(function, cases, hint=hint):
        assert answer.reading.outcome != "error", answer.stderr
        if answer.reading.outcome in ("mismatch", "sanitizer"):
            yield case, answer


def first_failure(fault, function, cases):
    """The answer of a case that fails. The one that last caught the fault goes first, if it is among them.

    That only saves time. After a change to the search, `make last-caught` notes the new cases.
    """
    noted = json.loads(LAST_CAUGHT.read_text())
    cases = sorted(cases, key=lambda case: case.id != noted.get(fault))
    case, answer = next(pair for pair in failures(function, cases, hint=False) if pair[1].code)
    if os.environ.get("NOTE_LAST_CAUGHT"):
        LAST_CAUGHT.write_text(json.dumps(noted | {fault: case.id}, indent=0, sort_keys=True) + "\n")
    return answer
