"""A binary that speaks the dialect of a file."""

from pathlib import Path

from fmha_harness.cases.args import Case
from fmha_harness.devices.device import Device
from fmha_harness.filters.rule import Rule
from fmha_harness.filters.verdicts import Skip
from fmha_harness.kernels.binaries.binary import BinaryKernel
from fmha_harness.kernels.binaries.dialect_file import DialectFile
from fmha_harness.kernels.kernel import Host


class _ForeignDevice(Device):
    """One that NVML can't see. Like a CPU, it has no compute capability."""

    @property
    def arch(self) -> str:
        return self.name


class DialectKernel(BinaryKernel):
    dialect: DialectFile

    def __init__(self, name: str, path: Path, host: Host, *, dry_run: bool, dialect: DialectFile) -> None:
        super().__init__(name, path, host, dry_run=dry_run, dialect=dialect)
        self.declarations = [Rule(self._declared_limits, name="dialect_limits")]

    def hardware(self, case: Case) -> Device:
        return _ForeignDevice(self.dialect.device) if self.dialect.device else super().hardware(case)

    def describe(self) -> str:
        return f"{self.name}, in the dialect {self.dialect.path.stem}"

    def sources(self) -> list[Path]:
        return [self.path, self.dialect.path]

    def _declared_limits(self, case: Case) -> Skip | None:
        """Skips what the dialect can't say, or its binary can't do."""
        reason = self.dialect.refusal(case)
        return Skip(reason) if reason else None
