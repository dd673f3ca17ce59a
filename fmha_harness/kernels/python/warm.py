"""A kernel that our oracle checks, in a worker process that stays warm from case to case."""

from __future__ import annotations

import hashlib
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from fmha_harness.cases.args import Case
from fmha_harness.cases.geometry import flops
from fmha_harness.contract.claims import Claims
from fmha_harness.contract.limits import refusal
from fmha_harness.devices.device import CPU, HOST_MEMORY, Device
from fmha_harness.errors import SetupError
from fmha_harness.filters.rule import Rule
from fmha_harness.filters.verdicts import Skip, XFail
from fmha_harness.kernels.binaries.binary import bundled_build, timed_out
from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.binaries.fmha_dialect import describe_exit, join_output
from fmha_harness.kernels.case_flags import case_flags
from fmha_harness.kernels.environment import environment
from fmha_harness.kernels.history import Rerunner
from fmha_harness.kernels.kernel import Host, Kernel
from fmha_harness.kernels.names import absolute, adapter_target, is_library
from fmha_harness.kernels.processes.fork_server import ForkServer, ProcessLost
from fmha_harness.kernels.processes.process import Completed
from fmha_harness.kernels.python.limits import isolation_refusal, size_refusal
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.protocol import ORACLE_FAULTS, Answer, Explanation, Exported, Refusal
from fmha_harness.kernels.python.session import Session
from fmha_harness.kernels.python.wrappers import SavedWrapper, UnreadKernel, saved_wrapper
from fmha_harness.results.diagnosis import Diagnosis
from fmha_harness.results.outcome import Outcome
from fmha_harness.simulator.model import simulated_device
from fmha_harness.wording import printable

CLAIMS_RULE, OWN_CHECKS_RULE, FAR_MEMORY_RULE = "kernel_claims", "kernel_checks", "far_memory"
_WORKER = "fmha_harness.kernels.worker.serve"
_DIAGNOSED = 10
"""The first so many mismatches get a diagnosis, and then one in so many: it costs several launches."""
_MOST_DIAGNOSIS_SECONDS = 60.0


class WarmKernel(Kernel):
    """A dry run that lacks torch, or the library, goes on without the kernel's claims."""

    def __init__(self, name: str, base: Path, host: Host, *, dry_run: bool, options: RunOptions) -> None:
        file, colon, function = name.partition(".py:")
        self.kind = "library" if is_library(name) else "python"
        is_file = colon or self.kind == "library"
        self._full_name = f"{absolute(file, base)}{colon}{function}" if is_file else name
        super().__init__(name, [Path(name).name, self._full_name], host, dry_run=dry_run)
        self.base, self.options = base, options
        self._fork_server: ForkServer | None = None
        self._session: Session | None = None
        self._asking: Session | None = None
        """A worker for calls that are cut short, since they may leave a kernel's caches half filled."""
        self._own_limits: dict[Case, str | None] = {}
        self._device: str | None = None
        self._warnings: list[str] = []
        self._loaded = {absolute(f"{file}.py" if colon else file, base)} if is_file else set()
        self._rerunner, self._mismatches = Rerunner(self._launch_fresh), 0
        self._xfails: Sequence[XFail] = ()
        self._may_borrow_unawares = options.isolate or ":" in name  # an adapter says what it calls
        self._is_shrinking, self._watches, self._hints = False, True, True
        self.declarations = [Rule(self._declared_limits, name=CLAIMS_RULE)]
        self._on_failure: Callable[[Case, Reading], bool] | None = None
        self.load()

    def load(self) -> None:
        """Again after its wrapper has been written. The `claims` stay None until it can be called."""
        self._end_workers()
        self.claims, self._own_limits, self._has_checks = None, {}, False
        self.wrapper: SavedWrapper | None = None
        self.unread: str | None = None
        """Why it needs a wrapper, if it has none yet."""
        try:
            session = self._warm()
            if session.description.no_device and not self.dry_run:
                raise SetupError(f"{self.name}: {session.description.no_device}")
        except UnreadKernel as error:
            self.unread = str(error)
            self._warnings = ["its limits are not applied, since a dry run can't read its conventions"]
            return
        except BaseException as error:
            self.close()
            # A fault in the user's own file is worth stopping for, even in a dry run.
            absent = any(sign in str(error) for sign in (" is missing;", "does not exist; build"))
            if not (isinstance(error, SetupError) and self.dry_run and (absent or adapter_target(self.name))):
                raise
            self._warnings = [f"the kernel's own limits are not applied, since {error}"]
            return
        description, options = session.description, self.options
        self._loaded |= session.loaded
        self._device, self._warnings = description.device, list(description.warnings)
        self._refuses, self._has_checks = description.refuses, description.has_checks
        self.claims = Claims.from_json(description.claims)
        self.versions = description.versions | {"isolated": str(int(options.isolate))}
        if self.claims.read_conventions and (wrapper := saved_wrapper(self.name, self.base)):
            self.wrapper, self.claims = wrapper, replace(self.claims, unknown=tuple(wrapper.untested))
            self.versions = {**self.versions, "wrapper": hashlib.sha256(wrapper.source.encode()).hexdigest()}
        # A dry run is for another machine.
        if description.is_simulated and (options.simulate or not self.dry_run):
            self.simulated = simulated_device(options.mocked)
        self.can_use_gpu = self._device == "cuda" and not self.simulated
        self.bundled = self.kind == "library" and bundled_build(absolute(self.name, self.base)) is not None

    def own_limit(self, case: Case) -> str | None:
        if self.dry_run or not self._has_checks:
            return None
        case = case.as_fmha()._replace(
            probe=None, after=(), seed=case.seed if case.min_seq_len < case.seq_len else None
        )
        if case not in self._own_limits:
            try:
                self._asking = self._asking or self._start()
                answer = self._asking.ask(Refusal, self.host.timeout, ask="own_limit", flags=case_flags(case))
            except ProcessLost:  # from now on its checks are met only at a launch
                self._has_checks = False
                return None
            self._asking.take_output()
            self._own_limits[case] = answer.reason
        return self._own_limits[case]

    @contextmanager
    def trying(self) -> Iterator[Callable[[Case], Reading]]:
        """Launches in a worker of their own, which leave no trace in the run."""
        warnings = list(self._warnings)
        with closing(self._start()) as session:
            yield lambda case: self._launch(session, case_flags(case))
        self._warnings = warnings

    def hardware(self, case: Case) -> Device:
        if self.simulated:
            return self.simulated
        chosen = "cpu" if case.force_cpu else getattr(case, "torch_device", None) or self._device
        if chosen == "cpu":
            return CPU
        if chosen is None or (chosen == "cuda" and self.host.machine.gpus) or self.dry_run:
            return self.host.machine.device
        return Device(chosen, family=chosen)  # one that NVML does not know, such as ROCm's or Apple's

    def describe(self) -> str:
        if self.claims is None:
            return f"{self.name} ({self._warnings[0]})"
        where = ", from another process" if self.options.isolate else ""
        device = f"a {self.simulated}" if self.simulated else self._device
        return f"{super().describe()}, checked by the oracle on {device}{where}"

    def warnings(self) -> list[str]:
        if self.can_use_gpu or self.simulated or not self.host.machine.gpus:
            return list(self._warnings)
        cause = (
            "it, or torch, has no CUDA" if self.kind == "library" else "it declares so, or torch has no CUDA"
        )
        return [*self._warnings, f"a GPU is present, but {self.name} ran on the {self._device}: {cause}"]

    def sources(self) -> list[Path]:
        return list(self._loaded)

    def command(self, case: Case) -> list[str]:
        return self.run_command(case)

    def run_command(self, case: Case, *options: str) -> list[str]:
        name = self.name if self.base == Path.cwd() else self._full_name
        mocked = self.simulated and self.options.mocked
        adapt = bool(self.wrapper and self.wrapper.looks_like_contract)
        own = replace(self.options, simulate=bool(self.simulated), mocked=mocked, adapt=adapt)
        return [*_front_door(), "run", *options, *own.words(), name, *case_flags(case)]

    def launch(self, case: Case) -> Reading:
        flags = case_flags(case)
        if (
            self._fork_server and self._fork_server.environment != environment()
        ):  # a test has changed a variable
            self.close()
        if case.skip_checks and self._watches and self.can_use_gpu:
            self._watches = False  # the GPU's profiler stays attached, and would slow what is now timed
            self.close()
        if self._is_shrinking and (self._rerunner.state_matters or case.as_fmha().after):
            return self._launch_fresh(flags)
        self._retire_if_worn()
        session = self._warm()
        reading = self._launch(session, flags)
        was_stopped = not (self._fork_server and self._fork_server.is_alive)  # from outside, as by Ctrl-C
        if self._is_shrinking or was_stopped or not reading.outcome.fails or self._is_expected(reading):
            return reading
        if reading.limit and reading.outcome is Outcome.UNSUPPORTED:
            return reading
        explains = self._on_failure(case, reading) if self._on_failure else True
        if not explains and self._rerunner.is_familiar(reading):
            return reading
        reading, is_steady = self._rerunner.rerun(
            reading,
            session.history[:-1],
            flags,
            lambda: self._launch(session, flags) if session.is_alive else None,
        )
        if not explains:
            return reading
        if is_steady and (hinted := self._hinted(session, flags, reading.outcome)):
            return hinted  # which says all that further experiments could
        # Experiments on a case's own values explain neither a race nor a failure that needs earlier calls.
        if reading.outcome in ORACLE_FAULTS and not (reading.after or self._rerunner.saw_intermittent):
            self._mismatches += 1
            if self._mismatches <= _DIAGNOSED or self._mismatches % _DIAGNOSED == 0:
                return replace(reading, diagnosis=self.diagnose(case))
        return reading

    def size_refusal(self, case: Case) -> str | None:
        if self.dry_run:  # whose decisions must not depend on the machine
            return None
        device = CPU if self.simulated else self.hardware(case)
        return size_refusal(case.as_fmha(), device.memory or HOST_MEMORY, on_cpu=device.is_cpu)

    def adopt(self, answer: Answer, loaded: set[Path]) -> Reading:
        """The reading of an answer from a process that has used these files."""
        if torch_attention := answer.borrowed if self._may_borrow_unawares else None:
            self._warn("calls torch's own attention, so its passes may say nothing of its own code")
        if answer.profiler_failure:
            self._warn(
                f"could not be watched by torch's profiler ({answer.profiler_failure}), so its paths "
                "leave out operators and GPU kernels, and a call of torch's own attention goes unnoticed"
            )
        for warning in answer.warnings:
            self._warn(warning)
        if answer.is_simulated:  # it may have imported Triton only in a call
            self.simulated = simulated_device(self.options.mocked)
        self._loaded |= loaded
        return replace(answer.reading, torch_attention=torch_attention)

    def hinted(self, case: Case, outcome: Outcome) -> Reading | None:
        """A failing case's reading with its hint, if it gets one."""
        if self._rerunner.state_matters or self._rerunner.saw_intermittent:
            return None
        return self._hinted(self._warm(), case_flags(case), outcome)

    def forget_hints(self) -> None:
        """A worker prefers a hint that it has given before, even one for a case that was only a trial."""
        if self._session:
            self._session.close()

    def diagnose(self, case: Case, seconds: float = math.inf) -> Diagnosis | None:
        """A request of its own, so that a crash in its experiments can't change the case's outcome."""
        session, seconds = self._warm(), min(seconds, self.host.timeout, _MOST_DIAGNOSIS_SECONDS)
        try:
            explanation = session.ask(Explanation, seconds, ask="diagnose", flags=case_flags(case))
        except ProcessLost:
            return None
        session.take_output()  # or the next case would be shown with it
        if explanation.spent:
            session.close()
        return explanation.diagnosis

    @contextmanager
    def undiagnosed(self) -> Iterator[None]:
        """For shrinking. Where earlier calls are known to matter, each launch also gets a fresh worker."""
        self._is_shrinking = True
        try:
            yield
        finally:
            self._is_shrinking = False

    @contextmanager
    def expecting(
        self, xfails: Sequence[XFail], on_failure: Callable[[Case, Reading], bool]
    ) -> Iterator[None]:
        """A failure that a rule knows of is not worth the launches that would explain it."""
        self._xfails, self._on_failure = xfails, on_failure
        try:
            yield
        finally:
            self._xfails, self._on_failure = (), None

    def export(self, case: Case, folder: Path) -> None:
        with suppress(ProcessLost):  # the files are written before the call that crashes or hangs
            flags, where = case_flags(case), os.fsencode(folder)
            self._warm().ask(Exported, self.host.timeout, ask="export", flags=flags, folder=where)

    def close(self) -> None:
        self._end_workers()
        if self._fork_server:
            self._fork_server.close()
        self._fork_server = None

    def _end_workers(self) -> None:
        for session in filter(None, (self._session, self._asking)):
            session.close()
        self._session = self._asking = None

    def _launch(self, session: Session, flags: list[str]) -> Reading:
        session.history.append(flags)
        return self._run(session, flags, hint=False)

    def _hinted(self, session: Session, flags: list[str], outcome: Outcome) -> Reading | None:
        """The same failure with a hint. A request of its own, since its experiments may crash or hang."""
        if not (self._hints and session.is_alive):
            return None
        again = self._run(session, flags, hint=True)
        self._hints = session.is_alive
        return again if again.hint and again.outcome is outcome else None

    def _run(self, session: Session, flags: list[str], *, hint: bool) -> Reading:
        try:
            answer = session.ask(
                Answer, self.host.timeout, ask="run", flags=flags, watch=self._watches, hint=hint
            )
        except ProcessLost as lost:
            return ended_early(lost.completed, self.host.timeout)
        printed = join_output(Completed(0, *session.take_output()))
        if answer.spent:
            session.close()
        reading = self.adopt(answer, session.loaded)
        return replace(reading, output="\n".join(filter(None, (printed, reading.output))))

    def _launch_fresh(self, flags: list[str]) -> Reading:
        with closing(self._start()) as session:
            return self._launch(session, flags)

    def _is_expected(self, reading: Reading) -> bool:
        return any(
            xfail.accepts(reading.outcome, f"{reading.message}\n{reading.output}") for xfail in self._xfails
        )

    def _declared_limits(self, case: Case, cpu_budget: float) -> Skip | None:
        """Skips what the kernel does not claim."""
        if self.claims is None:
            return None
        reason = self.size_refusal(case) or refusal(case.as_fmha(), self.claims)
        reason = reason or (isolation_refusal(case.as_fmha()) if self.options.isolate else None)
        if reason is None and self.simulated and flops(case) > cpu_budget * 1e9:
            reason = (
                f"the simulator runs on the CPU, whose budget is {cpu_budget:g} GFLOP a case (--cpu-budget)"
            )
        if reason is None and self._refuses:
            with suppress(ProcessLost):  # the launch meets the same fate, and reports it in full
                answer = self._warm().ask(Refusal, self.host.timeout, ask="refusal", flags=case_flags(case))
                reason = answer.reason
        return Skip(printable(reason)) if reason else None

    def _warn(self, doing: str) -> None:
        if (warning := f"{self.name} {doing}") not in self._warnings:
            self._warnings.append(warning)

    def _retire_if_worn(self) -> None:
        if (
            self._session
            and self._session.is_alive
            and (resource := self._session.leaks.exhausted_resource())
        ):
            self._session.close()
            self._warn(
                f"kept half of {resource}, in a cache of compiled code or a leak, and got a new worker"
            )

    def _warm(self) -> Session:
        if self._session is None or not self._session.is_alive:
            self._session = self._start()
        return self._session

    def _start(self) -> Session:
        if self._fork_server is None or not self._fork_server.is_alive:
            arguments = [self.name, str(self.base), *self.options.words()]
            self._fork_server = ForkServer(_WORKER, arguments, self.host.reaper, self.host.variables)
        return Session(self.name, self._fork_server, self.host.timeout)


def ended_early(completed: Completed, timeout: float) -> Reading:
    """Of a process that gave no answer."""
    if completed.returncode is None:
        return timed_out(completed, timeout)
    message = f"the kernel ended its process: {describe_exit(completed.returncode)}"
    return Reading(Outcome.CRASH, message, join_output(completed), exit_code=completed.returncode)


@cache
def _front_door() -> Sequence[str]:
    script = shutil.which("fmha-harness", path=Path(sys.executable).parent)
    return [script] if script else [sys.executable, "-m", "fmha_harness"]
