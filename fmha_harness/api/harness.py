"""What a test function uses: `fmha_harness` and `@apply_rule`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.devices.catalogue import device_with_cap, find_device
from fmha_harness.errors import HarnessError, SetupError
from fmha_harness.filters.rule import RuleLike, flatten
from fmha_harness.results.outcome import Outcome
from fmha_harness.wording import printable

if TYPE_CHECKING:
    from fmha_harness.kernels.kernel import Kernel
    from fmha_harness.results.result import Result
    from fmha_harness.running.runner import KernelName, Runner

_FEW = 3
Test = TypeVar("Test", bound=Callable[..., Any])


@dataclass
class RunningTest:
    """The plugin's link to the test that is being called."""

    runner: Runner
    explain: Callable[[Result], str]
    report: Callable[[str, dict[str, Any]], None]
    """Writes a line of this type to the run's report, without deciding the test."""
    alone: bool = False
    """Whether its launches get a GPU to themselves."""
    is_debug: bool = False
    results: list[Result] = field(default_factory=list)
    current: ClassVar[RunningTest | None] = None

    def record(self, result: Result) -> None:
        """Keeps a result, and fails the test if it is a failure."""
        import pytest

        self.results.append(result)
        if result.outcome.fails:
            pytest.fail(self.explain(result), pytrace=False)


def fmha_harness(
    exe_path: KernelName, fmha_arg: Case, rules: RuleLike = (), dryrun: bool = False, **extras: Any
) -> Result:
    """Puts a case through its rules and launches it. The extra keywords reach the rules.

    `exe_path` names a kernel, or is a Python kernel itself.
    A failure or a skip ends the test. Any other result is returned, and the test is counted under it.
    """
    import pytest

    __tracebackhide__ = True
    test = _running_test()
    kernel = test.runner.kernel(exe_path, dry_run=dryrun)
    device = extras.pop("device", None)
    device = None if device is None else find_device(device)
    cap = extras.pop("gpu_compute_cap", None)
    if device is None and cap is not None and cap != default_compute_cap(test.runner):
        device = find_device(cap) if cap else device_with_cap(0)
    result = test.runner.run(fmha_arg, rules, kernel, device=device, extras=extras, alone=test.alone)
    if test.is_debug and fmha_arg == FmhaArgs() and device is None and result.outcome is Outcome.SKIPPED:
        result = _in_place_of_default(test, kernel, result)
    test.record(result)
    if result.outcome is Outcome.SKIPPED:
        pytest.skip(printable(result.message))
    return result


def _in_place_of_default(test: RunningTest, kernel: Kernel, skipped: Result) -> Result:
    """Runs a few cases that the kernel takes, if it refused the default one. The last is not yet recorded."""
    from fmha_harness.api.tier import Tier
    from fmha_harness.kernels.python.warm import CLAIMS_RULE, OWN_CHECKS_RULE

    if (skipped.stopped_by or {}).get("rule") not in (CLAIMS_RULE, OWN_CHECKS_RULE):
        return skipped
    search = Tier().search(test.runner, kernel, test.runner.settings.fields, None)
    results = (test.runner.run(case, search.rules, kernel) for case in next(search.rounds()))
    *first, last = list(islice((r for r in results if r.outcome is not Outcome.SKIPPED), _FEW)) or [skipped]
    for result in first:
        test.record(result)
    return last


def default_compute_cap(runner: Runner) -> int:
    """The value of the `gpu_compute_cap` fixture. A test that passes another is mocking the GPU."""
    return (runner.settings.mock or runner.host.machine.device).compute_cap


def apply_rule(*added: RuleLike) -> Callable[[Test], Test]:
    """Appends rules to the test's `rules`, topmost decorator first, unless rules are disabled."""
    flatten(added)  # refuses what is not a rule, at the line that names it

    def decorate(test: Test) -> Test:
        signature = inspect.signature(test)
        if "rules" not in signature.parameters:
            raise HarnessError(f"@apply_rule needs {test.__name__} to take a parameter named `rules`")

        @functools.wraps(test)
        def with_rules(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            disabled = RunningTest.current and RunningTest.current.runner.settings.disable_rules
            if not call.arguments.get("disable_rules", disabled):
                listed = call.arguments["rules"]
                # A new list: pytest hands the same parameter to many tests.
                call.arguments["rules"] = [
                    *(listed if isinstance(listed, list | tuple) else [listed]),
                    *added,
                ]
            return test(*call.args, **call.kwargs)

        return cast(Test, with_rules)

    return decorate


def _running_test() -> RunningTest:
    if RunningTest.current is None:
        raise SetupError(
            "fmha_harness() must be called from a test, with the plugin loaded: "
            'put pytest_plugins = ["fmha_harness.plugin"] in conftest.py'
        )
    return RunningTest.current
