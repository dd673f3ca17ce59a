"""Smoke catches each fault that was modelled on a public bug report."""

import pytest
import zoo_reported
from in_process import first_failure, tier_of


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo_reported.FAULTS)
def test_the_smoke_tier_catches(name):
    function = zoo_reported.FAULTS[name]
    cases = tier_of(function, **({"backward": True} if name in zoo_reported.BACKWARD else {}))
    assert first_failure(name, function, cases).reading.outcome in ("mismatch", "sanitizer")
