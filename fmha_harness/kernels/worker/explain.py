"""Diagnoses a case whose verdict has been given already, and which nothing here may change."""

from collections.abc import Sequence
from dataclasses import dataclass

from fmha_harness.kernels.worker.execute import read_case
from fmha_harness.oracle.diagnosis.diagnose import diagnose
from fmha_harness.oracle.subject import Subject, synchronize
from fmha_harness.results.diagnosis import Diagnosis


@dataclass(frozen=True)
class Explanation:
    diagnosis: Diagnosis | None
    spent: bool = False
    """The process can't be trusted with another case."""


def explain(subject: Subject, flags: Sequence[str]) -> Explanation:
    case = read_case(flags)
    try:
        diagnosis = diagnose(subject, case)
        synchronize(subject.device(case))  # an experiment may have broken the device
    except Exception as error:
        line = f"no diagnosis, since the experiments ended in {error!r}"[:300]
        return Explanation({"cause": None, "lines": [line], "maps": []}, spent=True)
    return Explanation(diagnosis)
