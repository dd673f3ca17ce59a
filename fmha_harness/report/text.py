"""Results as text for a terminal."""

import shlex
import shutil
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from tabulate import tabulate

from fmha_harness.launch.capture import printable
from fmha_harness.outcome import Outcome
from fmha_harness.report.result import Result
from fmha_harness.report.tally import Tally
from fmha_harness.runner import Runner

_SHOWN_LINES = 80
_SHOWN_COLUMNS = 400


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[" ".join(printable(str(cell)).split()) for cell in row] for row in rows]
    return tabulate(cells, headers, disable_numparse=True).splitlines()


def command_line(argv: Sequence[str], cwd: Path) -> str:
    """A command to paste into a shell in `cwd`."""
    return shlex.join([_shorten(argv[0], cwd), *argv[1:]])


@lru_cache(maxsize=16)
def _shorten(executable: str, cwd: Path) -> str:
    path = Path(executable)
    if shutil.which(path.name) == executable:
        return path.name
    if not path.is_relative_to(cwd):
        return executable
    relative = str(path.relative_to(cwd))
    return relative if "/" in relative else f"./{relative}"


def failure(result: Result, cwd: Path, *, several_gpus: bool = False) -> str:
    """The outcome, the reproducer and the kernel's own lines."""
    pin = f"CUDA_VISIBLE_DEVICES={result.device_uuid} " if several_gpus and result.device_uuid else ""
    lines = [
        f"{result.outcome}: {printable(result.message)}",
        f"case:      {result.id} on {result.device}",
        f"reproduce: {pin}{command_line(result.argv, cwd)}",
    ]
    output = [line[:_SHOWN_COLUMNS] for line in result.output.splitlines()]
    if (excess := len(output) - _SHOWN_LINES) > 0:
        output[_SHOWN_LINES // 2 : -_SHOWN_LINES // 2] = [f"[{excess} lines left out]"]
    return "\n".join([*lines, *(f"  | {line}" for line in output)])


def device_header(runner: Runner) -> str:
    machine, mock = runner.host.machine, runner.settings.mock
    real = str(machine.device) + (f" ({machine.note})" if machine.note else "")
    return f"{mock}, mocked for the rules; the hardware is {real}" if mock else real


def summary(tally: Tally) -> list[str]:
    outcomes = [(outcome, tally.outcomes[outcome]) for outcome in Outcome if tally.outcomes[outcome]]
    lines = table(["outcome", "cases"], outcomes)
    if tally.stops:
        stops = [(rule, count, tally.first_reasons[rule][:200]) for rule, count in tally.stops.most_common()]
        lines += ["", *table(["stopped by", "cases", "first reason"], stops)]
    if tally.launches:
        lines.append("")
    for (kernel, bundled, device), count in tally.launches.items():
        lines.append(f"executed {count} on {device}: {kernel}" + (" (the bundled kernel)" if bundled else ""))
    return lines + [f"warning: {printable(warning)}" for warning in tally.warnings]
