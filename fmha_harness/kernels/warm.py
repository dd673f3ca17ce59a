"""A kernel that our oracle checks, in a worker process that stays warm from case to case."""

from __future__ import annotations

import json
import os
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from fmha_harness.cases.args import Case
from fmha_harness.contract.claims import Claims
from fmha_harness.contract.limits import refusal
from fmha_harness.devices.device import CPU, Device
from fmha_harness.errors import SetupError
from fmha_harness.filters.rule import Rule
from fmha_harness.filters.verdicts import Skip
from fmha_harness.kernels.binary import bundled_build, timed_out
from fmha_harness.kernels.dialect import Reading
from fmha_harness.kernels.fmha_dialect import describe_exit, join_output
from fmha_harness.kernels.kernel import Host, Kernel
from fmha_harness.kernels.names import absolute, adapter_target, is_library
from fmha_harness.kernels.process import Child, Completed
from fmha_harness.kernels.python_sources import python_sources
from fmha_harness.results.diagnosis import Diagnosis
from fmha_harness.results.outcome import Outcome
from fmha_harness.wording import printable

CLAIMS_RULE = "kernel_claims"
_LEAST_START_SECONDS = 120.0
"""Importing torch and a kernel is not charged to a case, and may outlast a short --fmha-timeout."""
_DIAGNOSED = 10
"""The first so many mismatches get a diagnosis, and then one in so many: it costs several launches."""
_MOST_DIAGNOSIS_SECONDS = 60.0


class WorkerLost(Exception):
    def __init__(self, completed: Completed) -> None:
        self.completed = completed


class Worker:
    """A spawned process. It has a socket for the protocol, so that the kernel can print what it likes."""

    def __init__(self, name: str, base: Path, host: Host) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            argv = [
                sys.executable,
                "-u",
                "-m",
                "fmha_harness.kernels.worker",
                str(theirs.fileno()),
                name,
                str(base),
            ]
            self.child = Child(
                argv, {**os.environ, **host.variables}, host.reaper, pass_fds=[theirs.fileno()]
            )
        self._socket.setblocking(False)

    def exchange(self, request: dict[str, Any] | None, seconds: float) -> dict[str, Any]:
        """Raises WorkerLost, with the worker ended, if no answer comes in time."""
        deadline = time.monotonic() + seconds
        received = b""
        try:
            if request is not None:
                self._socket.settimeout(min(seconds, 60))
                self._socket.sendall(json.dumps(request).encode() + b"\n")
                self._socket.setblocking(False)
            while not received.endswith(b"\n"):
                if not self.child.wait(deadline - time.monotonic(), self._socket.fileno()):
                    raise WorkerLost(self.end(timed_out=True))
                if not (data := self._socket.recv(1 << 16)):
                    raise ConnectionError
                received += data
            answer: dict[str, Any] = json.loads(received)
        except (OSError, ValueError):
            self.child.wait(1)  # a dying worker closes its socket before it has an exit code
            raise WorkerLost(self.end()) from None
        return answer

    def end(self, *, timed_out: bool = False) -> Completed:
        self._socket.close()
        return self.child.end(timed_out=timed_out)


class WarmKernel(Kernel):
    """A dry run that lacks torch, or the library, goes on without the kernel's claims."""

    def __init__(self, name: str, base: Path, host: Host, *, dry_run: bool) -> None:
        super().__init__(name, [Path(name).name], host, dry_run=dry_run)
        self.kind = "library" if is_library(name) else "python"
        self._base = base
        self._worker: Worker | None = None
        self._description: dict[str, Any] = {}
        self._mismatches, self._diagnoses = 0, True
        self.declarations = [Rule(self._declared_limits, name=CLAIMS_RULE)]
        try:
            self._start()
            if "no_device" in self._description and not dry_run:
                raise SetupError(f"{name}: {self._description['no_device']}")
        except SetupError as error:
            self.close()
            # A fault in the user's own file is worth stopping for, even in a dry run.
            absent = any(sign in str(error) for sign in (" is missing;", "does not exist; build"))
            if not (dry_run and (absent or adapter_target(name))):
                raise
            self._description["warnings"] = [f"the kernel's own limits are not applied, since {error}"]
            return
        self.claims = Claims.from_json(self._description["claims"])
        self.versions = self._description["versions"]
        self.can_use_gpu = self._description["device"] == "cuda"
        self.bundled = self.kind == "library" and bundled_build(absolute(name, base)) is not None

    def hardware(self, case: Case) -> Device:
        chosen = (
            "cpu"
            if case.force_cpu
            else getattr(case, "torch_device", None) or self._description.get("device")
        )
        if chosen == "cpu":
            return CPU
        if chosen is None or (chosen == "cuda" and self.host.machine.gpus) or self.dry_run:
            return self.host.machine.device
        return Device(chosen, family=chosen)  # one that NVML does not know, such as ROCm's or Apple's

    def describe(self) -> str:
        if self.claims is None:
            return f"{self.name} ({self._description['warnings'][0]})"
        return f"{super().describe()}, checked by the oracle on {self._description['device']}"

    def warnings(self) -> list[str]:
        warnings = list(self._description.get("warnings", ()))
        if self.host.machine.gpus and not self.can_use_gpu:
            cause = (
                "it, or torch, has no CUDA"
                if self.kind == "library"
                else "it declares so, or torch has no CUDA"
            )
            warnings.append(
                f"a GPU is present, but {self.name} ran on the {self._description['device']}: {cause}"
            )
        return warnings

    def sources(self) -> list[Path]:
        library = [absolute(self.name, self._base)] if self.kind == "library" else []
        loaded = [Path(file) for file in self._description.get("sources", ())]
        return library + python_sources("" if library else self.name, loaded, self.versions)

    def command(self, case: Case) -> list[str]:
        file, colon, function = self.name.partition(".py:")
        name = self.name
        if self._base != Path.cwd() and (colon or self.kind == "library"):
            name = f"{absolute(file, self._base)}{colon}{function}"
        return [*_front_door(), "run", name, *self._flags(case)]

    def launch(self, case: Case) -> Reading:
        worker = self._worker or self._start()
        try:
            answer = self._ask("run", case)
        except WorkerLost as lost:
            code = lost.completed.returncode
            if code is None:
                return timed_out(lost.completed, self.host.timeout)
            message = f"the kernel ended its process: {describe_exit(code)}"
            return Reading(Outcome.CRASH, message, join_output(lost.completed), exit_code=code)
        ours = Completed(answer["code"], printable(answer["stdout"]), printable(answer["stderr"]))
        printed = join_output(Completed(0, *worker.child.take_output()))
        if answer["spent"]:
            self.close()
        # What the kernel printed is shown, but never parsed: it can't forge a verdict.
        reading = self.dialect.read(ours)
        reading = replace(reading, output="\n".join(filter(None, (printed, reading.output))))
        if answer["outcome"]:
            return replace(
                reading, outcome=Outcome(answer["outcome"]), message=ours.stderr.partition("\n")[0]
            )
        if reading.outcome is Outcome.MISMATCH and self._diagnoses:
            self._mismatches += 1
            if self._mismatches <= _DIAGNOSED or self._mismatches % _DIAGNOSED == 0:
                return replace(reading, diagnosis=self.diagnose(case))
        return reading

    def diagnose(self, case: Case) -> Diagnosis | None:
        """A request of its own, so that a crash in its experiments can't change the case's outcome."""
        try:
            answer = self._ask("diagnose", case, min(self.host.timeout, _MOST_DIAGNOSIS_SECONDS))
        except WorkerLost:
            return None
        if answer["spent"]:
            self.close()
        elif self._worker:
            self._worker.child.take_output()  # or the next case would be shown with it
        diagnosis: Diagnosis | None = answer["diagnosis"]
        return diagnosis

    @contextmanager
    def undiagnosed(self) -> Iterator[None]:
        self._diagnoses = False
        try:
            yield
        finally:
            self._diagnoses = True

    def export(self, case: Case, folder: Path) -> None:
        with suppress(WorkerLost):  # the files are written before the call that crashes or hangs
            self._ask("export", case, folder=str(folder))

    def close(self) -> None:
        if self._worker is not None:
            worker, self._worker = self._worker, None
            worker.end()

    def _flags(self, case: Case) -> list[str]:
        return case.as_fmha().to_flags()

    def _declared_limits(self, case: Case) -> Skip | None:
        """Skips what the kernel does not claim."""
        if self.claims is None:
            return None
        reason = refusal(case.as_fmha(), self.claims)
        if reason is None and self._description["refuses"]:
            try:
                reason = self._ask("refusal", case)["reason"]
            except WorkerLost:
                return None  # the launch meets the same fate, and reports it in full
        return Skip(printable(reason)) if reason else None

    def _start(self) -> Worker:
        self._worker = worker = Worker(self.name, self._base, self.host)
        seconds = max(self.host.timeout, _LEAST_START_SECONDS)
        try:
            self._description = self._exchange(None, seconds)
        except WorkerLost as lost:
            code = lost.completed.returncode
            cause = f"still importing after {seconds:g} s" if code is None else describe_exit(code)
            last = " ".join(lost.completed.stderr.splitlines()[:4])[:400]
            raise SetupError(f"the kernel {self.name} can't be loaded: {cause}. {last}".strip()) from None
        worker.child.take_output()
        return worker

    def _ask(self, question: str, case: Case, seconds: float | None = None, **more: str) -> dict[str, Any]:
        if self._worker is None:
            self._start()
        request = {"ask": question, "flags": self._flags(case), **more}
        return self._exchange(request, seconds or self.host.timeout)

    def _exchange(self, request: dict[str, Any] | None, seconds: float) -> dict[str, Any]:
        assert self._worker is not None
        try:
            answer = self._worker.exchange(request, seconds)
        except WorkerLost:
            self._worker = None
            raise
        except BaseException:  # on Ctrl-C, an answer that came late would be taken for the next case's
            self.close()
            raise
        if "setup_error" in answer:
            self.close()
            raise SetupError(printable(answer["setup_error"]))
        return answer


@cache
def _front_door() -> Sequence[str]:
    script = shutil.which("fmha-harness", path=Path(sys.executable).parent)
    return [script] if script else [sys.executable, "-m", "fmha_harness"]
