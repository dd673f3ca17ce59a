"""Launches a case on a leased GPU, unless an identical launch has already been made."""

from __future__ import annotations

import hashlib
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from fmha_harness.cases.args import Case
from fmha_harness.devices.device import CPU, HOST_MEMORY, Device
from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.processes.wrapper import Wrapper
from fmha_harness.kernels.record import Launch
from fmha_harness.results.outcome import Outcome
from fmha_harness.running.broker import Connection
from fmha_harness.running.estimates import memory_needed
from fmha_harness.running.fingerprint import Fingerprint
from fmha_harness.running.leases import LeaseRequest
from fmha_harness.running.timing.rounds import timed
from fmha_harness.version import harness_version
from fmha_harness.wording import printable


class Launcher:
    def __init__(
        self, broker: Connection, wrapper: Wrapper | None, *, reuse: bool, placed: bool = False
    ) -> None:
        """`placed` says that the kernels were started on a GPU chosen for them, and had best stay there."""
        self._broker = broker
        self._placed = placed
        self._wrapper = wrapper
        self._reuse = reuse
        self._fingerprints: dict[Kernel, Fingerprint] = {}
        self._warm: set[Kernel] = set()

    def command(self, kernel: Kernel, case: Case) -> list[str]:
        return [*(self._wrapper.argv if self._wrapper else ()), *kernel.command(case)]

    def launch(self, kernel: Kernel, case: Case, *, alone: bool) -> Launch:
        key = self._key(kernel, case, alone)
        if key is None or not self._reuse:
            return self._launch(kernel, case, key, alone)
        self._broker.send(("claim", key))
        if (known := self._broker.receive()) is not None:
            return replace(Launch.from_wire(known), reused=True, seconds=0.0)
        record = None
        try:
            launch = self._launch(kernel, case, key, alone)
            record = launch.to_wire() if launch.key else None
            return launch
        finally:
            self._broker.send(("settle", (key, record)))

    @contextmanager
    def without_reuse(self) -> Iterator[None]:
        before, self._reuse = self._reuse, False
        try:
            yield
        finally:
            self._reuse = before

    def build(self, kernel: Kernel) -> str | None:
        """Of a kernel that has been launched."""
        return self._fingerprints[kernel].build

    def _key(self, kernel: Kernel, case: Case, alone: bool) -> str | None:
        """Equal for launches that are bound to end alike, on any GPU of one model in any machine."""
        if kernel not in self._fingerprints:
            self._fingerprints[kernel] = Fingerprint(kernel)
        fingerprint = self._fingerprints[kernel]
        content = fingerprint.current()
        facts = (
            (harness_version(), kernel.name, content, str(kernel.hardware(case)), platform.machine()),
            sorted(kernel.versions.items()),
            (type(case).__name__, tuple(case), str(self._wrapper), alone, fingerprint.variables()),
        )
        return content and hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def _launch(self, kernel: Kernel, case: Case, key: str | None, alone: bool) -> Launch:
        launch = self._attempt(kernel, case, alone, bench=alone)
        if launch.reading.outcome is Outcome.OOM and launch.device_uuid:
            launch = replace(self._attempt(kernel, case, True, bench=alone), attempts=2)
        return replace(launch, key=key if self._fingerprints[kernel].current() else None)

    def _attempt(self, kernel: Kernel, case: Case, alone: bool, *, bench: bool) -> Launch:
        with self._lease(kernel, case, alone):
            started = time.perf_counter()
            launch = partial(self._wrapper.launch, kernel) if self._wrapper else kernel.launch
            reading = kernel.verify(case, launch)
            if bench and reading.outcome is Outcome.PASSED and not self._wrapper:
                reading = timed(kernel, case, reading)
            seconds = round(time.perf_counter() - started, 6)
        # From here the kernel's words go to xdist, which takes only UTF-8, and to terminals and XML.
        output = "" if reading.outcome is Outcome.PASSED else printable(reading.output)
        hint = reading.hint and printable(reading.hint)
        reading = replace(reading, message=printable(reading.message), output=output, hint=hint)
        device, uuid = _device_that_ran(reading, kernel.hardware(case), kernel)
        return Launch(reading=reading, seconds=seconds, device=device, device_uuid=uuid, host=platform.node())

    @contextmanager
    def _lease(self, kernel: Kernel, case: Case, alone: bool) -> Iterator[None]:
        current = kernel.hardware(case)
        if not current.uuid:
            yield
            return
        gpus = {gpu.uuid: gpu for gpu in kernel.host.machine.gpus_like(current) if gpu.uuid}
        stays_warm = kernel.kind != "binary" and not self._wrapper
        request = LeaseRequest(
            {uuid: gpu.memory or HOST_MEMORY for uuid, gpu in gpus.items()},
            memory_needed(case, holds_scores=not kernel.bundled),
            alone,
            current.uuid if kernel in self._warm or (self._placed and stays_warm) else None,
        )
        self._broker.send(("lease", tuple(request)))
        try:
            kernel.move_to(gpus[self._broker.receive()])
            if stays_warm:
                self._warm.add(kernel)
            yield
        finally:
            self._broker.send(("release", None))


def _device_that_ran(reading: Reading, hardware: Device, kernel: Kernel) -> tuple[str, str | None]:
    if (reading.device or "").upper().startswith("CPU"):
        return str(CPU), None
    # CUDA can work where NVML does not. Then only our own report lines are believed.
    ours = kernel.bundled or kernel.kind != "binary"
    return reading.device if reading.device and ours and not hardware.is_gpu else str(hardware), hardware.uuid
