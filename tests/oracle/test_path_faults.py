"""Each one-path fault is real, and is its dispatcher's alone. Whether a tier finds it is tested elsewhere."""

import pytest
import zoo_paths
import zoo_paths_unseen
from in_process import caught, failures
from zoo_paths import CORRECT

FAULTS = zoo_paths.FAULTS | zoo_paths_unseen.FAULTS


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_witness_only_by_its_own_doing(name):
    fault = FAULTS[name]
    *earlier, last = fault.witness
    earlier = [case._replace(probe="noise") for case in earlier]
    assert [case for case, _ in caught(fault.kernel(), [*earlier, last])] == [last]
    innocent = fault.kernel() if earlier else CORRECT[fault.base]()
    assert not list(failures(innocent, [last._replace(probe="noise")]))
