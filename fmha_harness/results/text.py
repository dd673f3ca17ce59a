"""Results as text for a terminal."""

import re
import shlex
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from tabulate import tabulate

from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.results.tally import Tally
from fmha_harness.running.runner import Runner
from fmha_harness.wording import printable

_SHOWN_LINES = 80
_SHOWN_COLUMNS = 400


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[" ".join(printable(str(cell)).split()) for cell in row] for row in rows]
    return tabulate(cells, headers, disable_numparse=True).splitlines()


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[_as_markdown(str(cell)) for cell in row] for row in (headers, *rows)]
    return tabulate(cells[1:], cells[0], tablefmt="github", disable_numparse=True).splitlines()


def _as_markdown(text: str) -> str:
    # An underscore between two letters is plain text, and rule names are full of them.
    return re.sub(
        r"[\\`*\[\]<>|&~$!@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(printable(text).split())
    )


def command_line(argv: Sequence[str], cwd: Path) -> str:
    """A command to paste into a shell in `cwd`."""
    return shlex.join([_shorten(argv[0], cwd), *argv[1:]]) if argv else ""


def reproducer(result: Result, cwd: Path, *, several_gpus: bool = False) -> str:
    pin = f"CUDA_VISIBLE_DEVICES={shlex.quote(result.device_uuid)} " if result.device_uuid else ""
    return pin * several_gpus + command_line(result.argv, cwd)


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
    lines = [
        f"{result.outcome}: {printable(result.message)}",
        f"case:      {result.id} on {result.device}",
        f"reproduce: {reproducer(result, cwd, several_gpus=several_gpus)}",
    ]
    repeated = f"Reason........: {result.message}"
    output = [line[:_SHOWN_COLUMNS] for line in result.output.splitlines() if line != repeated]
    if (excess := len(output) - _SHOWN_LINES) > 0:
        output[_SHOWN_LINES // 2 : -_SHOWN_LINES // 2] = [f"[{excess} lines left out]"]
    findings = map(printable, result.diagnosis["lines"] if result.diagnosis else ())
    return "\n".join([*lines, *(f"  | {line}" for line in output), *findings])


def device_header(runner: Runner) -> str:
    machine, mock = runner.host.machine, runner.settings.mock
    real = str(machine.device) + (f" ({machine.note})" if machine.note else "")
    if len(machine.gpus) > 1:
        counts = Counter(map(str, machine.gpus))
        real = real.replace(str(machine.device), ", ".join(f"{n} x {gpu}" for gpu, n in counts.items()), 1)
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
    return lines + launch_notes(tally) + [f"warning: {printable(warning)}" for warning in tally.warnings]


def launch_notes(tally: Tally) -> list[str]:
    """The cases that did not get exactly one launch of their own."""
    notes = (
        (tally.reused, "reused", "an identical launch in this run gave the outcome"),
        (tally.resumed, "resumed", "passed in an earlier run with the same kernel, device and command"),
        (tally.retried, "retried", "ran out of memory, and so ran once more with the GPU to itself"),
    )
    return [f"{word} {count}: {meaning}" for count, word, meaning in notes if count]
