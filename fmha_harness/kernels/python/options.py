"""How a Python kernel is run. The worker, and `fmha-harness run`, get these as options."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from fmha_harness.devices.catalogue import find_device
from fmha_harness.devices.device import Device
from fmha_harness.errors import HarnessError

SIMULATOR = "sim"
"""As the value of `--device`."""


@dataclass(frozen=True)
class RunOptions:
    isolate: bool = False
    simulate: bool = False
    """Whether the GPU is simulated even for a kernel that does not seem to need it."""
    mocked: Device | None = None
    """The model to simulate."""
    adapt: bool = False
    """Whether its conventions are read even if its signature is the contract's."""

    @staticmethod
    def declare(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--isolate", action="store_true", help="run the kernel in a process without the oracle")
        add("--device", choices=[SIMULATOR], help="run on the simulated GPU, even if there is a real one")
        add("--mock-gpu", metavar="NAME", help="the model to simulate (default: H100)")
        add(
            "--adapt",
            action="store_true",
            help="read its conventions, though it has the contract's signature",
        )

    @classmethod
    def take_from(
        cls, words: Sequence[str], given: argparse.Namespace | None = None
    ) -> tuple[RunOptions, list[str]]:
        """With the other words, such as a case's flags. `given` has the options that were read already."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        cls.declare(parser)
        try:
            given, others = parser.parse_known_args(words, given)
        except argparse.ArgumentError as error:
            raise HarnessError(str(error)) from None
        mocked = find_device(given.mock_gpu) if given.mock_gpu else None
        return cls(given.isolate, given.device == SIMULATOR, mocked, given.adapt), others

    def words(self) -> list[str]:
        return [
            *(["--isolate"] if self.isolate else []),
            *(["--device", SIMULATOR] if self.simulate else []),
            *(["--mock-gpu", self.mocked.name] if self.mocked else []),
            *(["--adapt"] if self.adapt else []),
        ]
