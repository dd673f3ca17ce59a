"""The plan file: a summary in TOML that is committed, reviewed as a diff, and checked in CI."""

from __future__ import annotations

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from fmha_harness.errors import HarnessError, SetupError, suggest
from fmha_harness.planning.plan import LAUNCHED, STOPPED, GpuPlan, Kind, Plan, Ruling, Rulings, launched
from fmha_harness.planning.scope import Scope, read_gates, read_gpus
from fmha_harness.replacing import replace_file
from fmha_harness.tomlfile import LARGEST, TomlFile

VERSION = 1
_FORMAT = "fmha-harness plan"
_FIX = "write the file again with `fmha-harness plan --write`"
_Value = TypeVar("_Value")


class Launches(msgspec.Struct, frozen=True):
    run: int
    digest: str


class _Record(msgspec.Struct):
    """A plan file, down to the tables of each GPU. Keys of later releases are ignored."""

    gpus: Annotated[list[str], msgspec.Meta(min_length=1)]
    gates: list[str]
    paths: list[str]
    cases: dict[str, dict[str, Any]]
    sweeps: dict[str, dict[str, Any]]
    marks: str = ""
    kernel: str = ""
    waivers: str = ""


@dataclass
class StoredGpuPlan:
    """What a plan file holds for one GPU."""

    kinds: dict[Kind, Rulings]
    sweeps: dict[str, Launches]
    """Only those that launch something."""

    @classmethod
    def of(cls, gpu: GpuPlan) -> StoredGpuPlan:
        sweeps = {sweep: Launches(launched(gpu.sweeps[sweep]), gpu.digest(sweep)) for sweep in gpu.digests}
        return cls(dict(gpu.kinds), sweeps)


def write_plan(path: Path, plan: Plan) -> None:
    data = "".join(f"{line}\n" for line in _lines(plan)).encode()
    if len(data) > LARGEST:
        raise SetupError("the plan is above 1 MiB, too much to review; split it by --gpu or -m")
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as existing:
                if f'"{_FORMAT}"'.encode() not in existing.read(4096).replace(b"\0", b""):
                    raise SetupError(f"{path} exists and is not a plan file; choose another name")
        replace_file(path, [data])
    except OSError as error:
        raise SetupError(f"{path} can't be written ({error.strerror}); free space or name another") from None


def _lines(plan: Plan) -> Iterator[str]:
    scope = plan.scope
    yield "# Which cases run on which GPU. `fmha-harness plan --check` says how this has gone out of date."
    yield f"format = {_quote(_FORMAT)}"
    yield f"version = {VERSION}"
    for name, values in (("gpus", scope.gpus), ("gates", sorted(scope.gates)), ("paths", scope.paths)):
        yield f"{name} = [{', '.join(map(_quote, values))}]"
    waivers = scope.waivers and os.path.relpath(scope.waivers, scope.root)
    for name, value in (("marks", scope.marks), ("kernel", scope.kernel), ("waivers", waivers)):
        if value:
            yield f"{name} = {_quote(str(value))}"
    for label, gpu in plan.gpus.items():
        coverage = StoredGpuPlan.of(gpu)
        yield f"\n[cases.{_key(label)}]"
        alike: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for kind, rulings in sorted(coverage.kinds.items()):
            alike[kind.precision, _inline(rulings)].append(str(kind.head_dim))
        for (precision, counts), head_dims in alike.items():
            yield f'"{precision} d={",".join(head_dims)}" = {{ {counts} }}'
        yield f"\n[sweeps.{_key(label)}]"
        for sweep, each in sorted(coverage.sweeps.items()):
            yield f'{_key(sweep)} = {{ run = {each.run}, digest = "{each.digest}" }}'


def _inline(rulings: Rulings) -> str:
    order = sorted(rulings, key=lambda ruling: ((*LAUNCHED, *STOPPED).index(ruling.effect), ruling.rule))
    return ", ".join(f"{'.'.join(map(_key, filter(None, ruling)))} = {rulings[ruling]}" for ruling in order)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # TOML's escapes include JSON's


def _key(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9_-]+", text) else _quote(text)


class PlanFile:
    def __init__(self, path: Path, root: Path) -> None:
        self._file = file = TomlFile(path, "plan file")
        if file.data.get("format") != _FORMAT:
            raise SetupError(f"{path} is not a plan file; make one with `fmha-harness plan --write`")
        file.require_version(("version",), file.data.get("version"), VERSION)
        record = file.typed((), _Record, _FIX)
        self.scope = Scope(
            root=root,
            cwd=root,
            gpus=self._parsed("gpus", lambda: read_gpus(record.gpus)),
            gates=self._parsed("gates", lambda: read_gates(",".join(record.gates))),
            paths=record.paths,
            marks=record.marks,
            kernel=record.kernel or None,
            waivers=root / record.waivers if record.waivers else None,
        )
        self.gpus = {
            next(iter(read_gpus([label]))): StoredGpuPlan(dict(self._kinds(label)), dict(self._sweeps(label)))
            for label in record.gpus
        }

    def _kinds(self, gpu: str) -> Iterator[tuple[Kind, Rulings]]:
        for key in self._file.typed(("cases", gpu), dict[str, Any], _FIX):
            place = ("cases", gpu, key)
            if not (found := re.fullmatch(r"(\w+) d=([0-9]{1,10}(?:,[0-9]{1,10})*)", key)):
                raise self._file.error(place, f"{key[:80]!r} is not a precision with head sizes; {_FIX}")
            rulings: Rulings = Counter()
            for effect, counts in self._file.typed(place, dict[str, int | dict[str, int]], _FIX).items():
                if effect not in (known := (*LAUNCHED, *STOPPED)):
                    raise self._file.error(place, f"{effect[:80]!r} is not known; {suggest(effect, known)}")
                for rule, count in counts.items() if isinstance(counts, dict) else [("", counts)]:
                    rulings[Ruling(effect, rule)] = count
            yield from ((Kind(found[1], int(head_dim)), rulings) for head_dim in found[2].split(","))

    def _sweeps(self, gpu: str) -> Iterator[tuple[str, Launches]]:
        for sweep in self._file.typed(("sweeps", gpu), dict[str, Any], _FIX):
            yield sweep, self._file.typed(("sweeps", gpu, sweep), Launches, _FIX)

    def _parsed(self, name: str, parse: Callable[[], _Value]) -> _Value:
        try:
            return parse()
        except SetupError:
            raise
        except HarnessError as error:
            raise self._file.error((name,), str(error)) from None
