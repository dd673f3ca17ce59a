"""These tests need Triton: `make test-simulator` runs them."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def gpu():
    from fmha_harness.simulator.gpu import SimulatedGpu
    from fmha_harness.simulator.model import simulated_device

    return SimulatedGpu(simulated_device(None))


@pytest.fixture
def simulated(gpu):
    """Without compiling for the model, which takes longer than all else here."""
    with gpu.running({}, as_cuda=False):
        yield
