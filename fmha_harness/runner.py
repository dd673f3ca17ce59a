"""The one path that every case travels: rules, decision, launch, result."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmha_harness.cases.args import Case
from fmha_harness.devices.device import CPU, Device
from fmha_harness.devices.nvml import Machine
from fmha_harness.engine.decision import Decision, decide
from fmha_harness.engine.discovery import load_rules
from fmha_harness.engine.rule import Rule, RuleLike, flatten
from fmha_harness.errors import HarnessError
from fmha_harness.launch.dialect import Reading
from fmha_harness.launch.kernel import BUILD_GATES, Host, Kernel
from fmha_harness.launch.resolve import DEFAULT_KERNEL, resolve
from fmha_harness.outcome import Outcome
from fmha_harness.project import rules_folder
from fmha_harness.report.result import Result
from fmha_harness.settings import Settings

KernelName = str | os.PathLike[str]


class Runner:
    def __init__(self, settings: Settings, machine: Machine) -> None:
        self.settings = settings
        gates = frozenset(gate for gate in BUILD_GATES if gate in os.environ)
        self.host = Host(machine, settings.timeout, gates, _variables(settings, machine))
        self.project_rules = load_rules(rules_folder(settings.root))
        self._kernels: dict[tuple[str, Path, bool], Kernel] = {}
        self._automatic: dict[Kernel, list[Rule]] = {}

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for kernel in self._kernels.values():
            kernel.close()
        self.host.reaper.close()

    def kernel(self, exe_path: KernelName = DEFAULT_KERNEL, *, dry_run: bool = False) -> Kernel:
        """The kernel for a test that names `exe_path`. Raises SetupError if it can't be launched."""
        dry_run = dry_run or self.settings.dry_run
        if self.settings.kernel is not None:
            return self._resolve(self.settings.kernel, self.settings.cwd, dry_run)
        return self._resolve(os.fspath(exe_path), self.settings.root, dry_run)

    def device(self, kernel: Kernel, case: Case) -> Device:
        """The device that the rules start with."""
        return self.settings.mock or kernel.hardware(case)

    def decide(
        self,
        case: Case,
        rules: RuleLike,
        kernel: Kernel,
        *,
        device: Device | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> Decision:
        """Applies the listed rules, then the project's automatic ones, then the kernel's declarations."""
        if not isinstance(case, Case):
            raise HarnessError(f"a case must be an FmhaArgs or an FmhcaArgs; got {case!r}")
        device = device or self.device(kernel, case)
        context = {
            **(extras or {}),
            "kernel": kernel,
            "hardware": device if kernel.dry_run else kernel.hardware(case),
            "cpu_budget": self.settings.cpu_budget,
        }
        listed = flatten(rules)
        automatic = [rule for rule in self._automatic[kernel] if rule not in listed]
        return decide(case, [*listed, *automatic, *kernel.declarations], device, context)

    def run(
        self,
        case: Case,
        rules: RuleLike,
        kernel: Kernel,
        *,
        device: Device | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> Result:
        return self.carry_out(self.decide(case, rules, kernel, device=device, extras=extras), kernel)

    def carry_out(self, decision: Decision, kernel: Kernel) -> Result:
        case, mock, stop = decision.case, decision.stand_in, decision.stop
        if mock and mock.kernel and not stop:
            kernel = self._resolve(os.fspath(mock.kernel), self.settings.root, kernel.dry_run)
        hardware = kernel.hardware(case)
        result = Result(
            id=case.id,
            outcome=Outcome.DRY_RUN,
            argv=kernel.command(case),
            kernel=kernel.name,
            bundled=kernel.bundled,
            device=str(hardware),
            rules_device=None if decision.device == hardware else str(decision.device),
            rules=[step._asdict() for step in decision.steps if step.effect != "none"],
            warnings=[step.reason for step in decision.steps if step.effect == "warn"],
        )
        if stop and stop.effect == "skip":
            return replace(result, outcome=Outcome.SKIPPED, message=f"{stop.rule}: {stop.reason}")
        if stop:
            return replace(result, outcome=Outcome.ERROR, message=stop.reason)
        if mock and (kernel.dry_run or not mock.kernel):
            return replace(result, outcome=Outcome.MOCKED, message=mock.reason)
        if kernel.dry_run:
            return result

        started = time.perf_counter()
        reading = kernel.launch(case)
        outcome, message = _settle(reading, decision)
        return replace(
            result,
            outcome=outcome,
            message=message,
            seconds=round(time.perf_counter() - started, 6),
            executed=not mock,
            device=_device_that_ran(reading, hardware, kernel),
            device_uuid=None if _ran_on_cpu(reading) else hardware.uuid,
            exit_code=reading.exit_code,
            metrics=reading.metrics,
            output="" if reading.outcome is Outcome.PASSED else reading.output,
            warnings=result.warnings + kernel.warnings(),
        )

    def _resolve(self, name: str, base: Path, dry_run: bool) -> Kernel:
        key = (name, base, dry_run)
        if key not in self._kernels:
            self._kernels[key] = kernel = resolve(name, base, self.host, dry_run=dry_run)
            enabled = [] if self.settings.disable_rules else self.project_rules
            self._automatic[kernel] = [rule for rule in enabled if rule.applies_to(kernel.names)]
        return self._kernels[key]


def _variables(settings: Settings, machine: Machine) -> dict[str, str]:
    variables = {}
    if machine.device.uuid:
        # CUDA may number GPUs otherwise than NVML does. The UUID names the one whose rules we applied.
        variables["CUDA_VISIBLE_DEVICES"] = machine.device.uuid
    if settings.workers > 1:
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        share = str(max(1, cpus // settings.workers))
        variables |= {name: share for name in ("FMHA_THREADS", "OMP_NUM_THREADS") if name not in os.environ}
    return variables


def _settle(reading: Reading, decision: Decision) -> tuple[Outcome, str]:
    """The outcome of a launch, in the light of what the rules expected."""
    if decision.stand_in:
        return Outcome.MOCKED, f"{decision.stand_in.reason} (the stand-in's outcome: {reading.outcome})"
    if not decision.xfails or reading.outcome is Outcome.UNVERIFIED:
        return reading.outcome, reading.message
    for name, xfail in decision.xfails:
        if xfail.accepts(reading.outcome, f"{reading.message}\n{reading.output}"):
            return Outcome.XFAILED, f"{name}: {xfail.reason}"
    name, xfail = decision.xfails[0]
    expected = f"{name} expected {xfail.expectation} ({xfail.reason})"
    if reading.outcome is Outcome.PASSED:
        return Outcome.XPASSED, f"the case passed, but {expected}; narrow or remove that rule"
    return reading.outcome, f"{reading.message}; {expected}"


def _ran_on_cpu(reading: Reading) -> bool:
    return (reading.device or "").upper().startswith("CPU")


def _device_that_ran(reading: Reading, hardware: Device, kernel: Kernel) -> str:
    if _ran_on_cpu(reading):
        return str(CPU)
    # CUDA can work where NVML does not. Then only our own report lines are believed.
    ours = kernel.bundled or kernel.kind != "binary"
    return reading.device if reading.device and ours and not hardware.is_gpu else str(hardware)
