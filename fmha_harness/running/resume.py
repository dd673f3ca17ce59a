"""The launches that passed in earlier reports, which a resumed run need not make again."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.environment import environment, names_a_session
from fmha_harness.kernels.record import Launch
from fmha_harness.results.merging import some
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.reader import EmptyReportError, ReportReader
from fmha_harness.results.result import Result
from fmha_harness.results.writer import CARRIED
from fmha_harness.wording import printable

_COMPARED = {"harness": "the harness", "device": "the device", "wrap": "the wrapper"}


class EarlierPasses:
    def __init__(self, paths: Iterable[Path], report: Path | None) -> None:
        """The run's own `report` may be missing, so that one command serves a job's first and later tries."""
        self.paths = list(paths)
        self.notices: list[str] = []
        self._passes: dict[str, Result] = {}
        self._runs: list[dict[str, Any]] = []
        for path in self.paths:
            reader = ReportReader(path)
            try:
                self._read(reader)
            except EmptyReportError:
                if not _same_file(path, report):
                    raise
                self.notices.append(f"{path} holds nothing yet, so every case is launched")
            self.notices += reader.notices

    def __len__(self) -> int:
        return len(self._passes)

    def _read(self, reader: ReportReader) -> None:
        failed = set()
        for line in reader.lines():
            if line["type"] == "run":
                self._runs.append(line)
            elif line["type"] in ("case", CARRIED) and (result := reader.result(line)).launch_key:
                if result.outcome is Outcome.PASSED:
                    self._passes[result.launch_key] = result
                elif result.outcome.fails and result.outcome is not Outcome.XPASSED:
                    failed.add(result.launch_key)
        for key in failed:  # it passed once and failed once, which settles nothing
            self._passes.pop(key, None)

    def records(self) -> dict[str, dict[str, Any]]:
        return {key: _as_launch(result).to_wire() for key, result in self._passes.items()}

    def changes(self, run: Mapping[str, Any], builds: Collection[tuple[str, str | None]]) -> str:
        """Why a run with this first line, on these builds of its kernels, could take over no pass."""
        earlier = {(result.kernel, result.build) for result in self._passes.values()}
        kernels = {kernel for kernel, build in builds if (kernel, build) not in earlier}
        known = {kernel for kernel, _ in earlier}
        found = [
            f"the files of {kernel} have changed" if kernel in known else f"no pass is of the kernel {kernel}"
            for kernel in sorted(kernels)
        ]
        found += [
            f"{what} has changed"
            for field, what in _COMPARED.items()
            if all(old.get(field) != run[field] for old in self._runs)
        ]
        changed = min((_changed_variables(old, run) for old in self._runs), key=len, default=[])
        if counting := [name for name in changed if not names_a_session(os.fsencode(name))]:
            found.append(f"the environment differs in {some(counting)}")
        if found:
            return "; ".join(found)
        doubt = "the commands or the installed packages have changed"
        return f"{doubt}, or the kernel names one of the variables {some(changed)}" if changed else doubt

    def to_carry(self, report: Path) -> list[Result]:
        """What would be lost if `report` replaced a resumed report, and its run were killed in turn."""
        replaces = any(_same_file(path, report) for path in self.paths)
        return list(self._passes.values()) if replaces else []


def environment_marks() -> dict[str, str]:
    """Twelve bits of a digest for each variable: enough to notice a change, and too few to find a secret."""
    return {
        printable(os.fsdecode(name)): hashlib.sha256(name + b"=" + value).hexdigest()[:3]
        for name, value in sorted(environment().items())
    }


def _changed_variables(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, now = old.get("environment"), new["environment"]
    if not isinstance(before, dict):
        return []
    return sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))


def _as_launch(result: Result) -> Launch:
    return Launch(
        reading=Reading(
            Outcome.PASSED,
            metrics=result.metrics,
            exit_code=result.exit_code,
            path=result.path,
            limit=result.limit,
            allows=result.allows,
            needed=result.needed,
            torch_attention=result.torch_attention,
            autotune=result.autotune,
            coverage=result.coverage,
        ),
        device=result.device,
        device_uuid=result.device_uuid,
        host=result.host,
        key=result.launch_key,
        resumed=True,
    )


def _same_file(path: Path, other: Path | None) -> bool:
    return other is not None and os.path.realpath(path) == os.path.realpath(other)
