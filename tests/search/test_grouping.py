"""Which leads of an investigation are one finding. test_findings.py has whole runs."""

from fmha_harness import FmhaArgs, Outcome
from fmha_harness.attention.features import OWNERS
from fmha_harness.findings import traits
from fmha_harness.findings.grouping import distinct_faults
from fmha_harness.findings.leads import Failed, Lead
from fmha_harness.results.result import Result

CASE = FmhaArgs(seq_len=129, min_seq_len=129)


def lead(*needs, case=CASE, failures=1, launches=5, outcome=Outcome.MISMATCH, **more):
    fault = "value" if outcome is Outcome.MISMATCH else None
    failed = Failed(
        case,
        Result(id=case.id, outcome=outcome, argv=[], rules=[], kernel="k", device="cpu", fault=fault, **more),
    )
    return Lead(failed, list(needs), launches, members=[failed] * failures)


def found(*leads, passed=()):
    faults = distinct_faults(leads, passed)
    return [fault.finding(passed, None, set(), has_limits=False) for fault in faults]


def test_a_failure_that_was_studied_is_not_filed_under_many_that_were_not():
    partial = lead(traits.partial_tile(128, of_queries=False, of_keys=True))
    first, *_ = found(
        lead(failures=250, launches=0), partial, passed=[CASE._replace(seed=n) for n in range(9)]
    )
    assert "no multiple of 128" in first.title


def test_two_kinds_of_exception_stay_apart_though_one_keyword_settles_both():
    large = traits.head_sizes(
        "a head size above 128", lambda size: min(size, 128), traits.Kind.SIZE, (64, 128)
    )
    leads = [
        lead(
            traits.ODD_HEAD_SIZE,
            outcome=Outcome.ERROR,
            message="raised CompilationError: arange",
            line="a.py:1",
        ),
        lead(large, outcome=Outcome.ERROR, message="raised OutOfResources: shared memory", line="a.py:9"),
    ]
    assert len(found(*leads)) == 2


def test_a_feature_that_fails_under_each_mask_is_one_finding():
    softcap, causal, window = (traits.with_feature(OWNERS[name]) for name in ("softcap", "causal", "window"))
    assert len(found(lead(softcap, causal), lead(softcap, window))) == 1
    assert len(found(lead(causal), lead(window))) == 2


def test_a_declaration_that_breaks_other_cases_is_no_convention():
    top_left = lead(traits.undeclared(["top_left"]), failures=20)
    assert [finding.severity for finding in found(top_left)] == ["convention"]
    broken = lead(traits.with_feature(OWNERS["window"]), case=CASE._replace(assume=("top_left",)))
    broken.refutes = ["top_left"]
    assert [finding.severity for finding in found(top_left, broken)] == ["wrong"]
