"""Collects `Sweep` objects as tests, and expands only those that can be selected."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest.mark.expression import Expression  # pytest has no public way to evaluate -m before collection

from fmha_harness.api.harness import RunningTest
from fmha_harness.cases.args import Case
from fmha_harness.errors import HarnessError
from fmha_harness.plugin.kernel_tests import case_parameter, is_kernel_function
from fmha_harness.plugin.targets import LABEL, Targets
from fmha_harness.running.sweep import Entry, Sweep

IDLE = "fmha_idle"
"""Marks an xdist worker that is to run nothing."""


class SweepItem(pytest.Item):
    """Needs no fixtures, which makes it several times cheaper than a parametrised function."""

    def __init__(self, *, sweep: Sweep, entry: Entry, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sweep = sweep
        self.entry = entry

    def runtest(self) -> None:
        test = RunningTest.current
        assert test is not None
        kernel = test.runner.kernel(self.sweep.exe_path)
        test.record(test.runner.run(self.entry.case, self.entry.rules, kernel, alone=test.alone))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def is_kernel_test(item: pytest.Item) -> bool:
    if isinstance(item, pytest.Function):
        return is_kernel_function(item.function, item.fixturenames)
    return isinstance(item, SweepItem)


def case_of(item: pytest.Item) -> Case | None:
    return item.entry.case if isinstance(item, SweepItem) else case_parameter(item)


class SweepFinder(ABC):
    """The one way in which sweeps are found, for a run, a plan or a look-up."""

    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> list[pytest.Item] | None:
        if not isinstance(obj, Sweep) or not collector.funcnamefilter(name):
            return None
        try:
            items = list(self.items(collector, name, obj))
        except HarnessError as error:
            raise pytest.Collector.CollectError(f"{collector.nodeid}::{name}: {error}") from None
        for mark in (getattr(pytest.mark, each) for each in obj.mark_names if items):
            for item in items:
                item.add_marker(mark)
        return items

    def pytest_make_parametrize_id(self, val: object) -> str | None:
        return val.id if isinstance(val, Case) else None

    @abstractmethod
    def items(self, collector: pytest.Collector, name: str, sweep: Sweep) -> Iterable[pytest.Item]: ...


class SweepCollection(SweepFinder):
    def __init__(self, config: pytest.Config, targets: Targets) -> None:
        self._config = config
        self._labels = list(targets.runners)
        self._runner = targets.runners[self._labels[0]]
        base = config.invocation_params.dir
        self._named_files = {(base / str(arg).partition("::")[0]).resolve() for arg in config.args}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool | None:
        """An idle worker, in place of a lost machine's, may lack what the tests import."""
        return getattr(self._config, "workerinput", {}).get(IDLE) or None

    def _is_wanted(self, sweep: Sweep, collector: pytest.Collector) -> bool:
        option = self._config.option
        if not option.markexpr:
            return (
                not sweep.on_request or bool(option.keyword) or collector.path.resolve() in self._named_files
            )
        marks = {*sweep.mark_names, *(mark.name for mark in collector.iter_markers())}
        try:
            expression = Expression.compile(option.markexpr)
        except Exception:
            return False  # pytest reports the faulty expression
        return expression.evaluate(lambda name, /, **_: name in marks)

    def items(self, collector: pytest.Collector, name: str, sweep: Sweep) -> Iterator[SweepItem]:
        if not self._is_wanted(sweep, collector):
            return
        for entry in sweep.entries(disable_rules=self._config.option.disable_rules, runner=self._runner):
            for label in self._labels:  # innermost, so that no model's GPUs idle while another's work
                own = f"{name}[{entry.name}-{label}]" if label else f"{name}[{entry.name}]"
                item = SweepItem.from_parent(collector, name=own, sweep=sweep, entry=entry)
                item.stash[LABEL] = label
                yield item
