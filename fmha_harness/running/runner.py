"""The one path that every case travels: rules, decision, launch, result."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmha_harness.attention.precision.recipes import with_recipe
from fmha_harness.cases.args import Case
from fmha_harness.conventions.reading import read_if_needed
from fmha_harness.devices.device import Device
from fmha_harness.devices.nvml import Machine
from fmha_harness.errors import HarnessError, SetupError
from fmha_harness.filters.decision import Decision, Question, RuleStep, decide
from fmha_harness.filters.discovery import load_rules
from fmha_harness.filters.rule import Rule, RuleLike, flatten
from fmha_harness.filters.waivers.file import read_waivers
from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.kernel import Host, Kernel, open_gates
from fmha_harness.kernels.processes.reaper import Reaper
from fmha_harness.kernels.processes.wrapper import Wrapper
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.saved import SavedFunctions
from fmha_harness.kernels.python.warm import FAR_MEMORY_RULE, OWN_CHECKS_RULE, WarmKernel
from fmha_harness.kernels.resolve import DEFAULT_KERNEL, resolve
from fmha_harness.kernels.stock.optional import OPTIONAL_RULE
from fmha_harness.kernels.stock.table import read_table
from fmha_harness.project import rules_folder, waiver_file
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.running.broker import Broker, Connection, LocalConnection
from fmha_harness.running.fingerprint import harness_digest
from fmha_harness.running.launcher import Launcher
from fmha_harness.running.resume import EarlierPasses
from fmha_harness.running.settings import Settings
from fmha_harness.simulator.model import simulated_device
from fmha_harness.wording import printable

KernelName = str | os.PathLike[str] | Callable[..., Any]

_WARM_FUNCTIONS = 2
"""A parametrised test may make a closure for each of hundreds of cases, and each one's worker holds torch."""


class Runner:
    def __init__(self, settings: Settings, machine: Machine, line: Connection | None = None) -> None:
        """A runner that is one of several gets a `line` to the broker of the first."""
        if settings.resume and not settings.reuse:
            raise SetupError("resuming is a kind of reuse; drop one of the two options")
        self.settings = settings
        gates = open_gates() if settings.gates is None else settings.gates
        host = Host(
            machine,
            settings.timeout,
            gates,
            _thread_limits(settings.workers),
            table=read_table(settings.kernel_table),
        )
        self.host = host.on(machine.device) if machine.gpus else host
        self.project_rules = load_rules(rules_folder(settings.root))
        waivers = settings.waivers or waiver_file(settings.root)
        self.waivers = read_waivers(waivers) if waivers else []
        self.wrapper = None if settings.wrap is None else Wrapper.parse(settings.wrap)
        self.earlier = EarlierPasses(() if line else settings.resume, settings.report)
        self.broker = Broker(self.earlier.records())
        self.listeners: list[Callable[[Question, Decision], None]] = []
        """Told of each decision that `run` is about to carry out."""
        self.on_failure: Callable[[Case, Reading], bool] = lambda case, reading: True
        """Hears of a Python kernel's unexpected failure at once, and says whether to look for its cause."""
        self._launcher = Launcher(line or LocalConnection(self.broker), self.wrapper, reuse=settings.reuse)
        self._kernels: dict[tuple[str, Path, bool, Device], Kernel] = {}
        self._automatic: dict[Kernel, list[Rule]] = {}
        self.saved = SavedFunctions()
        self._functions: list[Kernel] = []
        """The kernels that were given as functions and may be warm, the most recent last."""

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for kernel in self._kernels.values():
            kernel.close()
        self.host.reaper.close()
        self.saved.close()

    def for_model(self, gpu: Device) -> Runner:
        """A view of this runner that decides for one of the machine's GPU models, and launches there."""
        view = copy.copy(self)
        view.host = self.host.on(gpu)
        return view

    def mocking(self, device: Device) -> Runner:
        """A view of this runner whose rules see another device."""
        view = copy.copy(self)
        view.settings = replace(self.settings, mock=device)
        return view

    def sibling(self, number: int) -> Runner:
        """A runner for another thread: with this one's rules and broker, and with kernels of its own.

        Siblings are dealt by number onto the GPUs that are like ours. Each must be closed.
        """
        other, machine = copy.copy(self), self.host.machine
        gpus = machine.gpus_like(machine.device) if machine.gpus else ()
        other.host = replace(self.host.on(gpus[number % len(gpus)]) if gpus else self.host, reaper=Reaper())
        other._launcher = Launcher(
            LocalConnection(self.broker), self.wrapper, reuse=self.settings.reuse, placed=True
        )
        other._kernels, other._functions, other.saved = {}, [], SavedFunctions()
        return other

    @property
    def simulated(self) -> Device | None:
        """The simulated GPU, if that was asked for, or if a kernel that has been loaded runs on it."""
        asked = simulated_device(self.settings.mock) if self.settings.simulate else None
        return next((kernel.simulated for kernel in self._kernels.values() if kernel.simulated), asked)

    def describe_device(self) -> str:
        machine, mock = self.host.machine, self.settings.mock
        several = ", ".join(f"{count} x {gpu}" for gpu, count in Counter(map(str, machine.gpus)).items())
        real = several if len(machine.gpus) > 1 else str(machine.device)
        real += f" ({machine.note})" if machine.note else ""
        if self.simulated:
            return f"{self.simulated}; the hardware is {real}"
        return f"{mock}, mocked for the rules; the hardware is {real}" if mock else real

    def kernel(self, exe_path: KernelName = DEFAULT_KERNEL, *, dry_run: bool = False) -> Kernel:
        """The kernel for a test that names `exe_path`. Raises SetupError if it can't be launched."""
        dry_run = dry_run or self.settings.dry_run
        if self.settings.kernel is not None:
            return self._resolve(self.settings.kernel, self.settings.cwd, dry_run)
        if not callable(exe_path):
            return self._resolve(os.fspath(exe_path), self.settings.root, dry_run)
        kernel = self._resolve(self.saved.save(exe_path), self.settings.root, dry_run)
        self._functions[:] = [*(other for other in self._functions if other is not kernel), kernel]
        if len(self._functions) > _WARM_FUNCTIONS:
            self._functions.pop(0).close()  # it starts again if it is asked for
        return kernel

    def read_conventions(self, kernel: Kernel) -> bool:
        """Returns whether that has changed how the kernel is called."""
        # Under --wrap, a kernel that can be called as it is gets no call outside the wrapper.
        if not isinstance(kernel, WarmKernel) or (self.wrapper and not (kernel.unread or kernel.wrapper)):
            return False
        return read_if_needed(kernel, harness_digest())

    def device(self, kernel: Kernel, case: Case) -> Device:
        """The device that the rules start with."""
        return self.settings.mock or kernel.hardware(case)

    def prepared(self, case: Case) -> Case:
        """The case as the first rule sees it."""
        if not isinstance(case, Case):
            raise HarnessError(f"a case must be an FmhaArgs or an FmhcaArgs; got {case!r}")
        if self.settings.fields or getattr(case, "recipe", None):
            return _with_fields(case, self.settings.fields)
        return case

    def questions(
        self,
        case: Case,
        rules: RuleLike,
        kernel: Kernel,
        devices: Sequence[Device | None] = (None,),
        extras: Mapping[str, Any] | None = None,
    ) -> list[Question]:
        """The order is the listed rules, the automatic ones, the kernel's declarations and the waivers."""
        case = self.prepared(case)
        listed = flatten(rules)
        automatic = [rule for rule in self._automatic[kernel] if rule not in listed]
        waivers = [] if self.settings.disable_rules else self.waivers
        chain = [*listed, *automatic, *kernel.declarations, *waivers]
        context = {**(extras or {}), "kernel": kernel, "cpu_budget": self.settings.cpu_budget}
        hardware = None if kernel.dry_run else kernel.hardware(case)
        seen = [device or self.device(kernel, case) for device in devices]
        return [Question(case, chain, device, {**context, "hardware": hardware or device}) for device in seen]

    def decide(
        self,
        case: Case,
        rules: RuleLike,
        kernel: Kernel,
        *,
        device: Device | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> Decision:
        return decide(*self.questions(case, rules, kernel, [device], extras)[0])

    def run(
        self,
        case: Case,
        rules: RuleLike,
        kernel: Kernel,
        *,
        device: Device | None = None,
        extras: Mapping[str, Any] | None = None,
        alone: bool = False,
    ) -> Result:
        [question] = self.questions(case, rules, kernel, [device], extras)
        decision = decide(*question)
        for listener in self.listeners:
            listener(question, decision)
        return self.carry_out(decision, kernel, alone=alone)

    def without_reuse(self) -> AbstractContextManager[None]:
        """Within it, a command is launched even if an identical one has been."""
        return self._launcher.without_reuse()

    def carry_out(self, decision: Decision, kernel: Kernel, *, alone: bool = False) -> Result:
        """`alone` gives the launch a GPU to itself, as timing needs."""
        case, mock, stop = decision.case, decision.stand_in, decision.stop
        if mock and mock.kernel and not stop:
            kernel = self._resolve(os.fspath(mock.kernel), self.settings.root, kernel.dry_run)
        hardware = kernel.hardware(case)
        result = Result(
            id=case.id,
            outcome=Outcome.DRY_RUN,
            argv=self.command(case, kernel),
            kernel=kernel.name,
            bundled=kernel.bundled,
            device=str(hardware),
            rules_device=None if _same_model(decision.device, hardware) else str(decision.device),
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

        xfails = [xfail for _, xfail in decision.xfails]
        with kernel.expecting(xfails, self.on_failure) if isinstance(kernel, WarmKernel) else nullcontext():
            launch = self._launcher.launch(kernel, case, alone=alone)
        if skip := self._excuse(decision, kernel, launch.reading):
            message, steps = f"{skip.rule}: {skip.reason}", [*result.rules, skip._asdict()]
            result = replace(result, limit=launch.reading.limit)
            return replace(
                result, outcome=Outcome.SKIPPED, message=message, rules=steps, seconds=launch.seconds
            )
        if found := _found_by_launch(launch.reading):
            result = replace(result, argv=self.command(case.as_fmha()._replace(**found), kernel))
        if launch.reading.is_second and (blind := kernel.dialect.blind_spot(case)) and blind.decisive:
            result = replace(result, argv=self.command(blind.decisive, kernel))
        outcome, message = _settle(launch.reading, decision)
        return replace(
            result,
            outcome=outcome,
            message=message,
            seconds=launch.seconds,
            executed=not mock,
            reused=launch.reused,
            resumed=launch.resumed,
            launch_key=launch.key,
            build=self._launcher.build(kernel),
            attempts=launch.attempts,
            host=launch.host,
            device=launch.device,
            device_uuid=launch.device_uuid,
            exit_code=launch.reading.exit_code,
            metrics=launch.reading.metrics,
            output=launch.reading.output,
            diagnosis=launch.reading.diagnosis,
            path=launch.reading.path,
            allows=launch.reading.allows,
            needed=launch.reading.needed,
            hint=launch.reading.hint,
            fault=launch.reading.fault,
            probe=launch.reading.probe,
            line=launch.reading.line,
            hostile=launch.reading.hostile,
            assumptions=launch.reading.assumptions,
            limit=launch.reading.limit,
            intermittent=launch.reading.intermittent,
            torch_attention=launch.reading.torch_attention,
            autotune=launch.reading.autotune,
            coverage=launch.reading.coverage,
            warnings=[*result.warnings, *map(printable, kernel.warnings())],
        )

    def command(self, case: Case, kernel: Kernel) -> list[str]:
        """The reproducer, with the wrapper if there is one."""
        return self._launcher.command(kernel, case)

    def _excuse(self, decision: Decision, kernel: Kernel, reading: Reading) -> RuleStep | None:
        """The skip that a refused launch comes to: far offsets took too much memory, it met the kernel's
        own check, a rule allowed for it, or the kernel is optional."""
        outcome = reading.outcome
        if outcome is Outcome.SKIPPED:
            return RuleStep(FAR_MEMORY_RULE, "skip", reading.message)
        if outcome is Outcome.UNSUPPORTED and reading.limit and not decision.stand_in:
            return RuleStep(OWN_CHECKS_RULE, "skip", reading.limit)
        if outcome is Outcome.UNSUPPORTED and not (decision.stand_in or decision.excuse(outcome)):
            reason = kernel.why_absent(
                decision.case,
                decision.device.compute_cap,
                lambda sample: self._launcher.launch(kernel, sample, alone=False).reading,
            )
            if reason and not any(xfail.outcome == outcome for _, xfail in decision.xfails):
                return RuleStep(OPTIONAL_RULE, "skip", reason)
        return decision.excuse(outcome)

    def _resolve(self, name: str, base: Path, dry_run: bool) -> Kernel:
        key = (name, base, dry_run, self.host.machine.device)
        if key not in self._kernels:
            if self.wrapper and not dry_run:
                self.wrapper.require_program()
            options = RunOptions(self.settings.isolate, self.settings.simulate, self.settings.mock)
            self._kernels[key] = kernel = resolve(name, base, self.host, dry_run=dry_run, options=options)
            if not self.settings.reads_later:
                self.read_conventions(kernel)
            enabled = [] if self.settings.disable_rules else self.project_rules
            self._automatic[kernel] = [rule for rule in enabled if rule.applies_to(kernel.names)]
        return self._kernels[key]


def _with_fields(case: Case, fields: Mapping[str, Any]) -> Case:
    """The case with the run's own fields set, and with what its recipe picks."""
    case = case.as_fmha()
    return with_recipe(case._replace(**{**fields, "torch_device": None} if case.force_cpu else fields))


def _found_by_launch(reading: Reading) -> dict[str, Any]:
    """The fields that a failure's reproducer needs beyond its case."""
    ran = tuple(name for name, state in reading.autotune.items() if state == "ran" and reading.outcome.fails)
    return {name: value for name, value in (("after", tuple(reading.after)), ("autotune", ran)) if value}


def _thread_limits(workers: int) -> dict[str, str]:
    if workers == 1:
        return {}
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = str(max(1, cpus // workers))
    return {name: share for name in ("FMHA_THREADS", "OMP_NUM_THREADS") if name not in os.environ}


def _same_model(seen: Device, hardware: Device) -> bool:
    """The kernel may have moved to a twin of the GPU that the rules saw."""
    return seen in (hardware, replace(hardware, simulated=False)) or (
        seen.uuid is not None and str(seen) == str(hardware)
    )


def _settle(reading: Reading, decision: Decision) -> tuple[Outcome, str]:
    """The outcome of a launch, in the light of what the rules expected."""
    if decision.stand_in:
        return Outcome.MOCKED, f"{decision.stand_in.reason} (the stand-in's outcome: {reading.outcome})"
    if not decision.xfails or reading.outcome is Outcome.UNVERIFIED:
        return reading.outcome, reading.message
    for name, xfail in decision.xfails:
        if xfail.accepts(reading.outcome, f"{reading.message}\n{reading.output}"):
            return Outcome.XFAILED, f"{name}: {xfail.reason}"
    name, xfail = min(decision.xfails, key=lambda named: not named[1].strict)
    if reading.outcome is Outcome.PASSED and not xfail.strict:
        return reading.outcome, reading.message
    expected = f"{name} expected {xfail.expectation} ({xfail.reason})"
    if reading.outcome is Outcome.PASSED:
        return Outcome.XPASSED, f"the case passed, but {expected}; narrow or remove that rule"
    return reading.outcome, f"{reading.message}; {expected}"
