"""`--fmha-shard`: keeps one shard of the selected tests."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress

import pytest

from fmha_harness.errors import SetupError
from fmha_harness.plugin.collection import SweepItem
from fmha_harness.plugin.kernel_tests import case_parameter
from fmha_harness.plugin.news import Announce
from fmha_harness.plugin.targets import Targets
from fmha_harness.results.shards import Job, Shard, assign, split_digest
from fmha_harness.running.estimates import cost

_NO_LAUNCH = 1


class Sharding:
    def __init__(self, shard: Shard, targets: Targets, announce: Announce) -> None:
        self._shard = shard
        self._targets = targets
        self._announce = announce

    @pytest.hookimpl(wrapper=True)  # after -m, -k and every other plugin have chosen
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        shards, number = assign(map(self._job, items), self._shard.of), self._shard.number
        config.hook.pytest_deselected(items=[item for item in items if shards[item.nodeid] != number])
        items[:] = [item for item in items if shards[item.nodeid] == number]
        split = {"split": split_digest(shards), "total": len(shards), "tests": [i.nodeid for i in items]}
        self._announce("shard", self._shard._asdict() | split)

    def _job(self, item: pytest.Item) -> Job:
        runner = self._targets.runner(item)
        device = runner.settings.mock or runner.host.machine.device
        if isinstance(item, SweepItem):
            # Rules skip most of a big sweep, and its largest cases above all.
            with suppress(SetupError):  # running the test will say so
                kernel = runner.kernel(item.sweep.exe_path)
                decision = runner.decide(item.entry.case, item.entry.rules, kernel)
                if not decision.stop:
                    work = f"{kernel.name} {device} {decision.case.id}"
                    return Job(item.nodeid, work, cost(decision.case, device))
        elif (case := case_parameter(item)) is not None:
            return Job(item.nodeid, item.nodeid, cost(case, device))
        return Job(item.nodeid, item.nodeid, _NO_LAUNCH)
