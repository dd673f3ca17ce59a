"""The table of a build's kernels, and the way in which the driver picks one of them from a case's flags.

A table is CSV in UTF-8, and lists version 2 flash kernels only. Its columns:

sm            90
type, output  A precision. fp16 accumulates in fp16; -e4m3 selects e4m3 or e4m3_fp32.
layout        packed_qkv, contiguous_q_kv, separate_q_k_v or paged_kv
sage_blocks   Empty, or 64/32/32 for Q, K and V. -bf16 or -fp16 with -sage-block-* selects such a row.
head_sizes    With spaces between them: 64 128 192/128, the last being d/dv.
the others    0, 1 or any
"""

from __future__ import annotations

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.cases.fields import LAYOUT
from fmha_harness.errors import SetupError, suggest

HOPPER = 90
"""The one architecture on which the driver picks warp-specialized kernels."""

_LARGEST = 1 << 20
_COMMENT = re.compile(r"#(?!n/a|\S+[!?]$)")
"""A spreadsheet's error, such as #REF!, is none."""
_SHORTEST_FLASH = 16
_STORED_AS = {
    "fp16": "fp16",
    "fp16_fp32": "fp16",
    "bf16": "bf16",
    "int8": "int8",
    "e4m3": "e4m3",
    "e4m3_fp16": "e4m3",
    "e4m3_fp32": "e4m3",
}
_SAGE_TYPE = "e4m3_fp32"
"""SageAttention takes the 16-bit inputs that the flags name, and quantizes them itself."""
_SWITCHES = {
    "warp_specialized": "warp-specialized",
    "tma": "TMA",
    "tiled": "tiled",
    "softcap": "softcap",
    "alibi": "ALiBi",
    "save_softmax": "saved softmax",
}
_SELECTING = """head_dim head_dim_v precision output_precision layout softcap alibi save_softmax use_tma v1
    sage_block_q sage_block_k sage_block_v force_non_warp_specialization force_non_granular_tiling
    force_non_flash_attention use_interleaved scale_max skip_softmax_threshold""".split()  # noqa: SIM905
"""With the length, the fields by which the driver picks a kernel."""
_selecting = attrgetter(*_SELECTING)

HeadSize = tuple[int, int]
Setting = dict[str, Any]


class Family(NamedTuple):
    """Kernels that differ only in their head size. In a table's row, None stands for both values."""

    type: str
    output: str
    layout: str
    warp_specialized: bool | None
    tma: bool | None
    tiled: bool | None
    softcap: bool | None
    alibi: bool | None
    save_softmax: bool | None
    sage_blocks: tuple[int, ...]

    @classmethod
    def of(cls, case: FmhaArgs, compute_cap: int) -> Family:
        """The one that the driver looks for."""
        blocks = (case.sage_block_q or 0, case.sage_block_k or 0, case.sage_block_v or 0)
        specialized = compute_cap == HOPPER and not case.force_non_warp_specialization
        return cls(
            type=_SAGE_TYPE if any(blocks) and case.precision in ("fp16", "bf16") else case.precision,
            output=case.output_precision or _STORED_AS.get(case.precision, case.precision),
            layout=case.layout,
            warp_specialized=specialized,
            tma=specialized or case.use_tma,
            tiled=not (specialized or case.force_non_granular_tiling),
            softcap=bool(case.softcap),
            alibi=case.alibi,
            save_softmax=case.save_softmax,
            sage_blocks=blocks if any(blocks) else (),
        )

    @cache  # noqa: B019 - there are few families, and a plan asks of them over and over
    def includes(self, wanted: Family) -> bool:
        if (self.type, wanted.type) == ("e4m3_fp32", "e4m3") and not self.sage_blocks:
            wanted = wanted._replace(type=self.type)  # -e4m3 accumulates in fp32
        return all(ours is None or ours == theirs for ours, theirs in zip(self, wanted, strict=True))

    def case(self, size: HeadSize) -> FmhaArgs:
        """The plainest case that selects this kernel, at the tolerance of NVIDIA's own suite."""
        precision = self.output if self.sage_blocks else self.type
        blocks = dict(zip(("sage_block_q", "sage_block_k", "sage_block_v"), self.sage_blocks, strict=False))
        case = FmhaArgs(
            head_dim=size[0],
            head_dim_v=None if size[0] == size[1] else size[1],
            precision=precision,
            output_precision=None if self.output == _STORED_AS[precision] else self.output,
            layout=self.layout,
            force_non_warp_specialization=not self.warp_specialized,
            use_tma=bool(self.tma and not self.warp_specialized),
            force_non_granular_tiling=self.tiled is False and not self.warp_specialized,
            softcap=2.0 if self.softcap else None,  # the binary's scores are too small for 30 to show
            alibi=bool(self.alibi),
            save_softmax=bool(self.save_softmax),
        )
        with_blocks: Setting = {**blocks, "epsilon": None if blocks else tolerance(case)}
        return case._replace(**with_blocks)

    def options(self) -> list[Setting]:
        """What its kernels do at run time if asked."""
        offered: list[tuple[bool, Setting]] = [
            (self.alibi is None and not self.softcap, {"alibi": True}),
            (self.save_softmax is None and self.layout == "contiguous_q_kv", {"save_softmax": True}),
            (not (self.alibi or self.save_softmax), {"sinks": True}),
        ]
        return [setting for is_free, setting in offered if is_free]

    @cache  # noqa: B019
    def __str__(self) -> str:
        words = [
            self.type,
            *([f"to {self.output}"] if self.output != _STORED_AS.get(self.type) else []),
            self.layout,
        ]
        words += [word for name, word in _SWITCHES.items() if getattr(self, name)]
        words += ["non-tiled"] if self.tiled is False and not self.warp_specialized else []
        return " ".join(words + (["SageAttention"] if self.sage_blocks else []))


class Row(NamedTuple):
    compute_cap: int
    family: Family
    head_sizes: tuple[HeadSize, ...]


@dataclass(frozen=True, eq=False)
class Selection:
    """The kernel that a case selects on each architecture. Cases that select the same one share this."""

    rows: Mapping[int, Sequence[Row]]
    """Those that hold it, by compute capability."""
    _name: str
    _name_on_hopper: str

    def name(self, compute_cap: int) -> str:
        return self._name_on_hopper if compute_cap == HOPPER else self._name


_CROSS_ATTENTION = Selection({}, "cross attention", "cross attention")


class KernelTable:
    def __init__(self, name: str, rows: Iterable[Row]) -> None:
        self.name = name
        self.rows = tuple(dict.fromkeys(rows))
        self.compute_caps = frozenset(row.compute_cap for row in self.rows)
        self._by_size: defaultdict[tuple[HeadSize, str], list[Row]] = defaultdict(list)
        for row in self.rows:
            for size in row.head_sizes:
                self._by_size[size, row.family.layout].append(row)
        self._remembered = lru_cache(maxsize=4096)(self._select)
        self._recent: dict[int, tuple[Case, Selection]] = {}
        """By identity, which is cheap: a plan asks about a few cases for each GPU in turn."""

    def find(self, case: Case, compute_cap: int) -> Sequence[Row]:
        """The rows that hold the kernel which the case selects."""
        return self.selection(case).rows.get(compute_cap, ())

    def selection(self, case: Case) -> Selection:
        if recent := self._recent.get(id(case)):
            return recent[1]
        if not isinstance(case, FmhaArgs):
            return _CROSS_ATTENTION
        if len(self._recent) > 16:
            self._recent.clear()
        selection = self._remembered(min(case.seq_len, _SHORTEST_FLASH), _selecting(case))
        self._recent[id(case)] = case, selection  # while the case is kept, no other can have its identity
        return selection

    def _select(self, seq_len: int, values: Sequence[Any]) -> Selection:
        # With no other field to read, the answer can't depend on more than it is remembered by.
        case = cast(FmhaArgs, SimpleNamespace(seq_len=seq_len, **dict(zip(_SELECTING, values, strict=True))))
        if kind := _beyond_tables(case):
            return Selection({}, f"{kind} {case.precision}", f"{kind} {case.precision}")
        size, plain, hopper = head_size(case), Family.of(case, 0), Family.of(case, HOPPER)
        rows: dict[int, list[Row]] = {}
        for row in self._by_size.get((size, case.layout), ()):
            if row.family.includes(hopper if row.compute_cap == HOPPER else plain):
                rows.setdefault(row.compute_cap, []).append(row)
        return Selection(rows, f"{plain} d={size_name(size)}", f"{hopper} d={size_name(size)}")


def head_size(case: FmhaArgs) -> HeadSize:
    return case.head_dim, case.head_dim_v or case.head_dim


def size_name(size: HeadSize) -> str:
    return "/".join(map(str, dict.fromkeys(size)))


def tolerance(case: FmhaArgs) -> float | None:
    """The -epsilon of NVIDIA's newer suite. None leaves int8 exact."""
    if case.precision == "int8":
        return None
    if case.precision.startswith("e4m3"):
        return 0.2
    return 0.03 if case.precision == "bf16" or (case.precision == "fp16" and case.softcap) else 0.02


def _beyond_tables(case: FmhaArgs) -> str | None:
    """A table lists version 2 flash kernels, and has no column for these kinds."""
    kinds = (
        (case.v1, "version 1"),
        (case.force_non_flash_attention or case.seq_len < _SHORTEST_FLASH, "non-flash"),
        (case.use_interleaved, "interleaved"),
        (case.scale_max, "-scale-max"),
        (case.skip_softmax_threshold, "skip-softmax"),
    )
    for applies, kind in kinds:
        if applies:
            return kind
    return None


def read_table(path: Path | None = None) -> KernelTable:
    """A user's table, or with no path that of a stock build."""
    return _stock_table() if path is None else KernelTable(path.name, _read_rows(path))


@cache
def _stock_table() -> KernelTable:
    return KernelTable("the stock table", _read_rows(Path(__file__).with_name("kernels.csv")))


def _read_rows(path: Path) -> list[Row]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise SetupError(
            f"the kernel table {path} can't be read ({error.strerror}); check its name"
        ) from None
    if len(data) > _LARGEST:
        raise SetupError(f"{path} is above 1 MiB, the limit for a kernel table; check its name")
    try:
        text = data.decode("utf-8-sig")
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=max(",;\t", key=text.count))
        lines = [(reader.line_num, [cell.strip().lower() for cell in cells]) for cells in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise SetupError(f"{path} can't be read ({error}); save it as CSV, in UTF-8") from None
    lines = [(number, cells) for number, cells in lines if any(cells) and not _COMMENT.match(cells[0])]
    if len(lines) < 2:
        raise SetupError(f"{path} lists no kernel; it needs the header {','.join(_COLUMNS)} and a row")
    (number, header), *body = lines
    if unclear := [name for name in _COLUMNS if header.count(name) != 1]:
        raise SetupError(
            f"{path}:{number}: the header needs one column {unclear[0]!r}; "
            f"start the file with {','.join(_COLUMNS)}"
        )
    return [_read_row(f"{path}:{number}", header, cells) for number, cells in body]


def _read_row(place: str, header: list[str], cells: list[str]) -> Row:
    if any(cells[len(header) :]) or len(cells) <= max(map(header.index, _COLUMNS)):
        raise SetupError(
            f"{place}: {len(cells)} cells under {len(header)} columns; only spaces go between head sizes"
        )
    values = {}
    for name, read in _COLUMNS.items():
        cell = cells[header.index(name)]
        try:
            values[name] = read(cell)
        except ValueError as fix:
            raise SetupError(f"{place}: {name} can't be {cell[:80]!r}; {fix}") from None
    if values["output"] not in ("fp16", "bf16", _STORED_AS[values["type"]]):
        raise SetupError(f"{place}: no flag selects that output; give fp16, bf16 or the row's own type")
    return Row(values.pop("sm"), head_sizes=values.pop("head_sizes"), family=Family(**values))


def _one_of(meanings: dict[str, Any]) -> Callable[[str], Any]:
    def read(cell: str) -> Any:
        if cell not in meanings:
            raise ValueError(suggest(cell, meanings))
        return meanings[cell]

    return read


def _numbers(pattern: str, cell: str, example: str) -> tuple[int, ...]:
    if not (found := re.fullmatch(pattern.replace("#", "([1-9][0-9]{0,4})"), cell)):
        raise ValueError(f"write it as {example}")
    return tuple(int(number) for number in found.groups() if number)


def _head_sizes(cell: str) -> tuple[HeadSize, ...]:
    words = cell.replace(",", " ").split() or [""]
    sizes = (_numbers("#(?:/#)?", word, "64 128 192/128") for word in words)
    return tuple(dict.fromkeys((size[0], size[-1]) for size in sizes))


_COLUMNS: dict[str, Callable[[str], Any]] = {
    "sm": lambda cell: _numbers("(?:sm_?)?(?=[0-9]{2,3}a?$)#a?", cell, "90")[0],
    "type": _one_of({name: name for name in _STORED_AS}),
    "output": _one_of(_STORED_AS),
    "layout": _one_of({name: name for name in LAYOUT.flags}),
    **dict.fromkeys(_SWITCHES, _one_of({"0": False, "1": True, "any": None, "false": False, "true": True})),
    "sage_blocks": lambda cell: _numbers("(?:#/#/#)?", cell, "64/32/32, or leave it empty"),
    "head_sizes": _head_sizes,
}
