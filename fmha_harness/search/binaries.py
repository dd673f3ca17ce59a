"""The search of NVIDIA's binary: each kernel of its table, at lengths that its checker can answer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from random import Random
from typing import Any

from fmha_harness.attention.precision.recipes import with_recipe
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import masking
from fmha_harness.devices.device import Device
from fmha_harness.filters.rule import Rule
from fmha_harness.filters.verdicts import IfSupported, Skip
from fmha_harness.kernels.binaries.binary import TABLE_RULE
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.stock import checker
from fmha_harness.kernels.stock.table import Family, HeadSize, Row, Setting, head_size
from fmha_harness.results.result import Result
from fmha_harness.running.estimates import memory_needed
from fmha_harness.running.runner import Runner
from fmha_harness.search.gaps import unseen_on
from fmha_harness.search.table_coverage import TableCoverage

_ARCHITECTURE_RULE, _BUDGET_RULE = "architecture_rule", "cpu_budget_rule"
_SMOKE_CASES = 200
_FULL_VISITS = 8
_USABLE_MEMORY = 0.75

# The shortest and the longest sequence of a batch. They lie around the sizes of tiles.
_LENGTHS = [(n, n) for n in (1, 7, 17, 33, 63, 64, 65, 127, 128, 129, 255, 257, 385, 513, 1025)]
_LENGTHS += [(1, 96), (1, 256), (65, 384), (1, 512), (128, 1024)]
_MIDDLING = [(2049, 2049), (1024, 4096), (4097, 4097)]
_LONG = (12289, 16383, 16384)
"""Under a causal mask too, thousands of their rows have more than 8,192 keys."""
_BARELY_LONG = 8257
_CHEAP_LENGTH = 512
_QUERIES = (1, 2, 7, 63, 128)
_HEADS = ((1, None), (3, None), (4, 2), (6, 2), (4, 1))
_PAGES = (16, 32, 64, 128)
_WINDOWS = (1, 31, 54, 64, 65, 128, 129, 511)

_UNLISTED: list[Setting] = [
    {"force_non_flash_attention": True},
    {"force_non_flash_attention": True, "v1": True},
    {"precision": "int8"},
    {"precision": "int8", "use_interleaved": True},
    {"head_dim": 512, "epsilon": 0.02},
]
"""What no stock build holds, but an older or a custom one may."""


class TableSearch:
    def __init__(
        self,
        runner: Runner,
        kernel: Kernel,
        *,
        tier: str,
        seed: int,
        fixed: dict[str, Any],
        endless: bool = False,
    ) -> None:
        """`endless` adds rounds after the tier for as long as they are asked for."""
        self._runner, self._kernel, self._table = runner, kernel, kernel.host.table
        self._tier, self._fixed, self._endless = tier, fixed, endless
        self._draw = Random(seed)
        self._device = runner.device(kernel, FmhaArgs())
        self._rows = [row for row in self._table.rows if row.compute_cap == self._device.compute_cap]
        self._coverage = TableCoverage(self._table, self._device)
        enabled = () if runner.settings.disable_rules else runner.project_rules
        listed = [rule for rule in enabled if rule.name == _ARCHITECTURE_RULE]
        listed.append(Rule(_checker_memory_rule, name="checker_memory_rule"))
        if not self._device.is_gpu:
            unknown = IfSupported("without a GPU, no table says what the binary must have")
            listed.append(Rule(lambda case: unknown, name=TABLE_RULE))
        self.rules: Sequence[Rule] = listed

    def rounds(self) -> Iterator[list[FmhaArgs]]:
        rows = self._rows or self._borrowed_rows()
        kernels = [(row.family, size) for row in rows for size in row.head_sizes]
        cases = [
            self._varied(*kernel) for kernel in islice(self._in_turn(rows), max(_SMOKE_CASES, len(rows)))
        ]
        cases += [FmhaArgs(128, batch=3, num_head=2)._replace(**setting) for setting in _UNLISTED]
        choose = self._draw.choice
        cases += [case for row in rows for case in self._long(row, choose(row.head_sizes))]
        if self._tier != "smoke":
            cases += [
                case for row in rows for case in self._long(row, choose(row.head_sizes), choose(_QUERIES))
            ]
            cases += [case for family, size in kernels for case in self._each_option(family, size)]
        if self._tier == "full":
            cases += [self._varied(*kernel) for kernel in kernels * _FULL_VISITS]
            cases += [self._varied(*kernel, lengths=_MIDDLING) for kernel in kernels]
            cases += [case for row in rows for size in row.head_sizes for case in self._long(row, size)]
        yield self._finished(cases)
        while self._endless:
            yield self._finished(self._varied(*kernel, lengths=_LENGTHS + _MIDDLING) for kernel in kernels)

    def note(self, case: FmhaArgs, result: Result) -> None:
        self._coverage.note(self._runner.decide(case, self.rules, self._kernel).case.as_fmha(), result)

    def closing_lines(self) -> list[str]:
        return self._coverage.lines(dry_run=self._kernel.dry_run, unseen=self._unseen())

    def summary(self) -> dict[str, list[str]]:
        return self._coverage.summary(dry_run=self._kernel.dry_run, unseen=self._unseen())

    def _unseen(self) -> str:
        return unseen_on(self._kernel.hardware(FmhaArgs()), self._runner.settings.wrap)

    def unverified_parts(self) -> list[str]:
        return self._coverage.unverified_parts()

    def caveats(self) -> list[str]:
        return self._coverage.caveats()

    def _borrowed_rows(self) -> list[Row]:
        """For a GPU that the table lacks: the other GPUs' rows, as far as the rules admit them here."""
        sizes: dict[Family, dict[HeadSize, None]] = {}
        for row in self._table.rows:
            family = row.family._replace(warp_specialized=False, tma=False)
            sizes.setdefault(family, {}).update(dict.fromkeys(row.head_sizes))
        rows = [Row(self._device.compute_cap, family, tuple(held)) for family, held in sizes.items()]

        def is_admitted(row: Row) -> bool:
            return not self._runner.decide(row.family.case(row.head_sizes[0]), self.rules, self._kernel).stop

        return list(filter(is_admitted, rows)) or rows

    def _in_turn(self, rows: list[Row]) -> Iterator[tuple[Family, HeadSize]]:
        """Every row once, and then again with another head size."""
        orders = [self._draw.sample(row.head_sizes, len(row.head_sizes)) for row in rows]
        for turn in count():
            for row, sizes in zip(rows, orders, strict=True):
                yield row.family, sizes[turn % len(sizes)]

    def _each_option(self, family: Family, size: HeadSize) -> Iterator[FmhaArgs]:
        """The kernel alone, at a length that ends inside a tile, and then with each of its options."""
        yield family.case(size)._replace(seq_len=129, min_seq_len=129, batch=2, num_head=2)
        for option in _options(family, size) or [{}]:
            yield self._varied(family, size, option=option)

    def _long(self, row: Row, size: HeadSize, queries: int | None = None) -> Iterator[FmhaArgs]:
        """One head of one sequence, whose scores take 1 GiB in the checker. It has no window.

        Without a real GPU it is made to fit the CPU budget, and left out if it can't be.
        """
        family, length = row.family, self._draw.choice(_LONG)
        causal = self._draw.choice((False, True)) and not (family.sage_blocks or family.alibi)
        forms = [
            (size, length, queries),
            (size, length, _QUERIES[-1]),
            (min(row.head_sizes), _BARELY_LONG, None),
        ]
        takes_fewer_queries = family.layout != "packed_qkv" and not family.save_softmax
        cases = (
            family.case(head)._replace(
                seq_len=keys, min_seq_len=keys, seq_len_q=few if takes_fewer_queries else None, causal=causal
            )
            for head, keys, few in forms
        )
        for case in self._finished(cases):
            stop = self._runner.decide(case, self.rules, self._kernel).stop
            if not stop or stop.rule != _BUDGET_RULE:
                yield case
                return

    def _varied(
        self,
        family: Family,
        size: HeadSize,
        *,
        option: Setting | None = None,
        lengths: Sequence[tuple[int, int]] = _LENGTHS,
    ) -> FmhaArgs:
        choose = self._draw.choice
        if option is None:
            option = choose([{}, {}, {}, *_options(family, size)])
        case = family.case(size)._replace(**option)
        shortest, longest = choose(lengths)
        batch, (heads, kv_heads) = choose((1, 2, 3)), choose(_HEADS)
        if longest > _CHEAP_LENGTH:  # the checker holds every score
            batch, heads, kv_heads = 1 + (shortest < longest), 2, choose((None, 1))
        if _is_special(family, size):
            kv_heads = 1 if case.layout == "paged_kv" else None  # as MLA is used
        fields: Setting = {"seq_len": longest, "min_seq_len": shortest, "batch": batch}
        fields |= {"num_head": heads, "num_kv_heads": kv_heads}
        if case.layout == "paged_kv":
            fields["tokens_per_block"] = choose(_PAGES)
        if case.layout == "packed_qkv":
            fields["pad_s"] = choose((False, False, True))
        elif not case.save_softmax:
            fields["seq_len_q"] = choose([None, choose([n for n in _QUERIES if n <= longest])])
        return case._replace(**fields, **choose(self._masks(case, family, longest)))

    def _masks(self, case: FmhaArgs, family: Family, length: int) -> list[Setting]:
        """Only those that hide a key at this length, so that none is passed off as tested."""
        if family.sage_blocks or length == 1 or masking(case).causal:
            return [{}]
        masks: list[Setting] = [{}, {"causal": True}]
        if _is_special(family, head_size(case)):
            return masks
        window = self._draw.choice([size for size in _WINDOWS if size < length])
        masks += [{}, {"causal": True}, {"custom_mask": True}, {"sliding_window_size": window}]
        masks.append({"sliding_window_size": window, "bidirectional": True})
        if family.warp_specialized and length > 128:
            masks.append({"chunked_attention_size": 128})
        return masks

    def _finished(self, cases: Iterable[FmhaArgs]) -> list[FmhaArgs]:
        asked = (checker.answerable(with_recipe(case._replace(**self._fixed))) for case in cases)
        return list(dict.fromkeys(filter(None, asked)))


def _is_special(family: Family, size: HeadSize) -> bool:
    """MLA and SageAttention, which NVIDIA's own suite runs only plainly."""
    return size[0] != size[1] or bool(family.sage_blocks)


def _options(family: Family, size: HeadSize) -> list[Setting]:
    return [] if _is_special(family, size) else family.options()


def _checker_memory_rule(case: FmhaArgs, device: Device) -> Skip | None:
    """Skips a case whose scores the checker can't hold. It may keep s rows of them whatever -s-q is."""
    needed = memory_needed(case._replace(seq_len_q=None))
    if device.memory and needed > _USABLE_MEMORY * device.memory and not case.skip_checks:
        return Skip(f"the binary's check needs about {needed >> 30} GiB of {device.memory >> 30}")
    return None
