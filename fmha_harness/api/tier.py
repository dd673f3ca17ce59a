"""Which cases a search tries: `check`'s options for that, which are also a sweep's cases."""

from argparse import ArgumentTypeError
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import HarnessError, suggest
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.running.options import Option, read_count, read_options
from fmha_harness.running.runner import Runner
from fmha_harness.search.build import TIERS
from fmha_harness.search.models import model_settings
from fmha_harness.search.start import Search, start_search


def _read_tier(given: object) -> str:
    if str(given) not in TIERS:
        raise ArgumentTypeError(f"there is no tier {str(given)[:80]!r}; {suggest(given, TIERS)}")
    return str(given)


@dataclass(frozen=True)
class Tier:
    """Cases fitted to a kernel, as in `Sweep(Tier("smoke"), exe_path="my.py:attention")`."""

    tier: Annotated[
        str, Option(f"how many cases: {', '.join(TIERS)} (default: smoke)", "TIER", _read_tier)
    ] = "smoke"
    seed: Annotated[int, Option("picks the combinations and the inputs", "N", read_count)] = 0
    model: Annotated[
        str | None, Option("the shapes and features of one model: its name, or a config.json", "NAME")
    ] = None
    tp: Annotated[int, Option("share that model's heads among N GPUs", "N", partial(read_count, least=1))] = 1
    accept_assumptions: Annotated[
        bool, Option("use a --model of an unknown model_type, with the layers that its config implies")
    ] = False

    def __post_init__(self) -> None:
        read_options(Tier, vars(self), Path())  # refuses a bad value at the line that gives it

    def search(
        self, runner: Runner, kernel: Kernel, fixed: Mapping[str, Any], seconds: float | None = None
    ) -> Search:
        if self.tp != 1 and self.model is None:
            raise HarnessError("--tp shards a model's heads; name the model with --model")
        layers = []
        if self.model is not None:  # it may be a Path
            layers = model_settings(str(self.model), self.tp, accept_assumptions=self.accept_assumptions)
        return start_search(
            runner,
            kernel,
            tier=self.tier,
            seed=self.seed,
            fixed=dict(fixed),
            seconds=seconds,
            layers=layers,
        )

    def fitted_to(self, runner: Runner, kernel: Kernel) -> list[FmhaArgs]:
        """The search's first round. Later ones depend on results, which collection does not have."""
        return next(self.search(runner, kernel, runner.settings.fields).rounds())
