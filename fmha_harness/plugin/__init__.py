"""The pytest plugin. A project's conftest.py loads it with `pytest_plugins = ["fmha_harness.plugin"]`."""

import pytest

from fmha_harness.devices.nvml import Machine, detect
from fmha_harness.errors import HarnessError
from fmha_harness.plugin.collection import SweepCollection
from fmha_harness.plugin.controller import Controller
from fmha_harness.plugin.execution import Execution
from fmha_harness.plugin.options import MARKERS, add_options, read_settings
from fmha_harness.runner import Runner


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.option.help or config.option.markers:
        return
    worker = getattr(config, "workerinput", None)
    try:
        runner = Runner(
            read_settings(config), Machine.from_wire(worker["fmha_machine"]) if worker else detect()
        )
        config.add_cleanup(runner.close)
        config.pluginmanager.register(SweepCollection(config), "fmha-collection")
        config.pluginmanager.register(Execution(runner), "fmha-execution")
        if worker is None:
            config.pluginmanager.register(Controller(config, runner), "fmha-controller")
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None
