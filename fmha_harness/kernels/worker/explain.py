"""Diagnoses a case whose verdict has been given already, and which nothing here may change."""

from collections.abc import Sequence

from fmha_harness.calling import synchronize
from fmha_harness.diagnosis.diagnose import diagnose
from fmha_harness.kernels.case_flags import read_case
from fmha_harness.kernels.python.protocol import Explanation
from fmha_harness.kernels.worker.path_recorder import PathRecorder
from fmha_harness.oracle.interception import intercepted
from fmha_harness.oracle.subject import Subject
from fmha_harness.wording import printable


def explain(subject: Subject, flags: Sequence[str]) -> Explanation:
    case = read_case(flags)
    try:
        with intercepted(subject, PathRecorder(subject.function, watch=False)):
            diagnosis = diagnose(subject, case)
        synchronize(subject.device(case))  # an experiment may have broken the device
    except Exception as error:
        line = printable(f"no diagnosis, since the experiments ended in {error!r}"[:300])
        return Explanation({"cause": None, "lines": [line], "maps": []}, spent=True)
    return Explanation(diagnosis)
