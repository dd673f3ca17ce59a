"""The pytest plugin. A project's conftest.py loads it with `pytest_plugins = ["fmha_harness.plugin"]`."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from fmha_harness.devices.nvml import Machine, detect
from fmha_harness.errors import HarnessError
from fmha_harness.filters.decision import Decision, Question
from fmha_harness.kernels.kernel import open_gates
from fmha_harness.plugin.collection import SweepCollection
from fmha_harness.plugin.controller import Controller
from fmha_harness.plugin.execution import Execution
from fmha_harness.plugin.news import Announce, WorkerNews
from fmha_harness.plugin.options import MARKERS, add_options, read_settings
from fmha_harness.plugin.planning import PLANNING
from fmha_harness.plugin.sharding import Sharding
from fmha_harness.plugin.targets import Targets
from fmha_harness.plugin.workers import NEWS
from fmha_harness.running.probing import candidate
from fmha_harness.running.runner import Runner
from fmha_harness.running.signals import signals_as_interrupts


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.option.help or config.option.markers or config.pluginmanager.has_plugin(PLANNING):
        return
    handling = ExitStack()
    handling.enter_context(signals_as_interrupts())
    config.add_cleanup(handling.close)
    worker = getattr(config, "workerinput", None)
    try:
        runner, announce = _as_worker(config, worker["fmha"]) if worker else _as_controller(config)
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None
    targets, register = Targets.of_machine(runner), config.pluginmanager.register
    register(targets, "fmha-targets")
    register(SweepCollection(config, targets), "fmha-collection")
    register(Execution(targets, announce), "fmha-execution")
    if runner.settings.shard:
        register(Sharding(runner.settings.shard, targets, announce), "fmha-sharding")
    if runner.settings.probe_skips:
        runner.listeners.append(partial(_announce_skip, announce))


def _as_controller(config: pytest.Config) -> tuple[Runner, Announce]:
    runner = Runner(read_settings(config), detect())
    config.add_cleanup(runner.close)
    controller = Controller(config, runner)
    config.pluginmanager.register(controller, "fmha-controller")
    return runner, controller.hear


def _as_worker(config: pytest.Config, given: dict[str, Any]) -> tuple[Runner, Announce]:
    """A remote worker finds its own GPUs, and ssh does not pass on the controller's build gates."""
    settings = replace(
        read_settings(config), workers=given["neighbours"], gates=open_gates() | given["gates"]
    )
    runner = Runner(
        settings, Machine.from_wire(given["machine"]) if given["machine"] else detect(), given["line"]
    )
    config.add_cleanup(runner.close)

    def announce(subject: str, body: object) -> None:
        given["line"].send((NEWS, (subject, body)))

    config.pluginmanager.register(WorkerNews(runner, announce), "fmha-news")
    return runner, announce


def _announce_skip(announce: Announce, question: Question, decision: Decision) -> None:
    if skipped := candidate(question, decision):
        announce("skipped", tuple(skipped))
