"""Gives each kernel test one run for each GPU model, with the model in its id."""

from __future__ import annotations

from collections.abc import Mapping

import pytest

from fmha_harness.plugin.kernel_tests import is_kernel_function
from fmha_harness.running.runner import Runner

_PARAMETER = "fmha_gpu"
LABEL = pytest.StashKey[str]()


class Targets:
    def __init__(self, runners: Mapping[str, Runner]) -> None:
        """`runners` holds a view of the runner for each label."""
        self.runners = runners
        self._first = next(iter(runners))

    @classmethod
    def of_machine(cls, runner: Runner) -> Targets:
        """Under a mock every model would get the same rules, so the first one serves."""
        models = runner.host.machine.models()
        if len(models) < 2 or runner.settings.mock:
            return cls({"": runner})
        return cls({label: runner.for_model(gpu) for label, gpu in models.items()})

    def label(self, item: pytest.Item) -> str:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return str(item.stash.get(LABEL, None) or parameters.get(_PARAMETER, self._first))

    def runner(self, item: pytest.Item) -> Runner:
        return self.runners[self.label(item)]

    @pytest.hookimpl(trylast=True)  # so that the model ends the id
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if len(self.runners) > 1 and is_kernel_function(metafunc.function, metafunc.fixturenames):
            metafunc.fixturenames.append(_PARAMETER)
            metafunc.parametrize(_PARAMETER, list(self.runners))
