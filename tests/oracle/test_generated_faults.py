"""The generated faults are a yardstick: they stay the same, and each is wrong where it says."""

from hashlib import sha256

import pytest
from in_process import caught, failures
from zoo_bases import BASES
from zoo_generated import generate

FAULTS = generate()


def test_the_faults_are_those_that_were_fixed_before_the_search():
    assert sha256("\n".join(map(str, FAULTS)).encode()).hexdigest()[:16] == "646d0b9b0c0f977f"


def test_another_seed_gives_other_faults():
    assert not set(generate(10, seed=1)) & set(FAULTS)


@pytest.mark.parametrize("base", BASES)
def test_a_fault_fails_its_witness_and_its_twin_passes(base):
    fault = next(fault for fault in FAULTS if fault.base == base and fault.witness().seq_len < 100)
    assert list(caught(fault.kernel(), [fault.witness()]))
    assert not list(failures(BASES[base].kernel(), [fault.witness()]))
