"""Results as text for a terminal."""

import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from fmha_harness.results.finding import Finding
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.results.tally import Tally
from fmha_harness.wording import counted, printable, shortened

STOPPED_AT_THE_START = "INCOMPLETE: the run was stopped before its first case"
_SHOWN_LINES = 80
_SHOWN_COLUMNS = 400
_PLAIN = "    \n    \n -  \n    \n    \n    \n    \n    \n"
"""A box of rich's with nothing but dashes under the headers."""


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    from rich import box

    cells = [[_one_line(cell) for cell in row] for row in (headers, *rows)]
    return _laid_out(cells, box=box.Box(_PLAIN, ascii=True), show_edge=False, padding=(0, 1, 0, 0))


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    from rich import box

    return _laid_out([[_as_markdown(cell) for cell in row] for row in (headers, *rows)], box=box.MARKDOWN)


def _laid_out(cells: Sequence[Sequence[str]], **style: Any) -> list[str]:
    """Lines that are as long as they need be. Cells are `Text`, so that none is read as markup."""
    from rich.console import Console  # xdist's workers print no table
    from rich.table import Column, Table
    from rich.text import Text

    grid = Table(*(Column(Text(header)) for header in cells[0]), **style)
    for row in cells[1:]:
        grid.add_row(*map(Text, row))
    lines = Console(width=sys.maxsize, height=1).render_lines(grid, pad=False)
    return list(filter(None, ("".join(piece.text for piece in line).rstrip() for line in lines)))


def _one_line(cell: object) -> str:
    return " ".join(printable(str(cell)).split())


def _as_markdown(cell: object) -> str:
    # An underscore between two letters is plain text, and rule names are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$!@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(cell))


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
        f"{result.outcome}: {result.message}",
        f"case:      {result.id} on {result.device}",
        f"reproduce: {reproducer(result, cwd, several_gpus=several_gpus)}",
    ]
    repeated = f"Reason........: {result.message}"
    output = [line[:_SHOWN_COLUMNS] for line in result.output.splitlines() if line != repeated]
    if (excess := len(output) - _SHOWN_LINES) > 0:
        output[_SHOWN_LINES // 2 : -_SHOWN_LINES // 2] = [f"[{excess} lines left out]"]
    findings = result.diagnosis["lines"] if result.diagnosis else ()
    hint = [f"hint: {result.hint}"] if result.hint else []
    return printable("\n".join([*lines, *(f"  | {line}" for line in output), *findings, *hint]))


def finding_facts(found: Finding) -> dict[str, str | None]:
    lines = found.case.diagnosis["lines"] if found.case.diagnosis else ()
    symptom = next((line.partition(": ")[2] for line in lines if line.startswith("what: ")), None)
    return {
        "cause": found.cause or symptom,
        "when": found.condition + (f" ({found.evidence})" if found.evidence else ""),
        "line": None if not found.line or found.line in found.case.message else found.line,
        "if meant": found.declaration and f"declare {found.declaration}",
    }


def finding(found: Finding, cwd: Path) -> list[str]:
    """The first line is its heading."""
    details = finding_facts(found)
    declaration = details.pop("if meant")
    details |= {"seen": shortened(found.case.message, 240), "rerun": reproducer(found.case, cwd)}
    details["if meant"] = declaration
    heading = f"{found.severity}: {found.title} ({counted(found.count, 'case')})"
    lines = [heading, *(f"  {f'{label}:':<6} {value}" for label, value in details.items() if value)]
    return list(map(printable, lines))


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
    return [*map(printable, lines), *notes(tally)]


def notes(tally: Tally, *, brief: bool = False) -> list[str]:
    """What a run's counts don't say: shared launches, shared causes, idle allowances and warnings."""
    launches = (
        (tally.reused, "reused", "an identical launch in this run gave the outcome"),
        (tally.resumed, "resumed", "passed in an earlier run with the same kernel, device and command"),
        (tally.retried, "retried", "ran out of memory, and so ran once more with the GPU to itself"),
        (tally.sampled, "sampled", "passed, but was too large to compare in every row"),
    )
    lines = [f"{word} {count}: {meaning}" for count, word, meaning in launches if count]
    lines += [f"{counted(count, 'failure')}, one hint: {hint}" for hint, count in tally.hints.most_common()]
    lines = [line for line in lines if line.startswith("resumed")] if brief else lines
    if idle := tally.idle_allowances:
        lines.append(f"allowed, but needed by no case of this run: {', '.join(idle)}")
    return [printable(line) for line in (*lines, *(f"warning: {warning}" for warning in tally.warnings))]
