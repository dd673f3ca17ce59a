"""The types and sizes that the function takes. Only an exception sets a limit: a wrong answer never does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from fmha_harness.attention.claims import LIMITS
from fmha_harness.attention.parts import Setting
from fmha_harness.conventions.bench import PRECISIONS, CallResult
from fmha_harness.conventions.draft import REVIEW, WRONG, Finding
from fmha_harness.conventions.inquiry import Inquiry, lengths, ragged

_LENGTHS = (1, 2, 7, 8, 16, 32, 48, 64, 65, 96, 128, 192, 256, 257, 384, 512, 768)
_HEAD_DIMS = (8, 16, 20, 24, 32, 40, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256, 512)
_UNEQUAL_DIMS = ((192, 128), (64, 32), (64, 128), (128, 64), (576, 512))
_PAGE_SIZES = (16, 1, 8, 32, 48, 64, 128, 256, 512)
_SHORT_LIST = 8
_LARGEST_COMPARED = 300 * 300
Spans = list[int | range]


class _Series:
    """One size, varied alone."""

    def __init__(self, inquiry: Inquiry, setting: Callable[[Any], Setting]) -> None:
        self._inquiry, self._setting = inquiry, setting
        self.verdicts: dict[Any, CallResult] = {}

    def takes(self, size: Any) -> bool:
        if size not in self.verdicts:
            case = self._inquiry.case(self._setting(size))
            small = (case.seq_len_q or case.seq_len) * case.seq_len <= _LARGEST_COMPARED
            self.verdicts[size] = self._inquiry.try_call(self._setting(size), compare=small)
        return not self.verdicts[size].raised

    def settle(self, what: str, found: Finding, *, may_stumble: bool) -> None:
        """`may_stumble`: the limit is one that kernels have without saying so, and any exception shows it."""
        raised = {size: verdict for size, verdict in self.verdicts.items() if verdict.raised}
        stumbled = [size for size, verdict in raised.items() if not verdict.deliberate]
        failed = [size for size, verdict in self.verdicts.items() if verdict.wrong]
        if raised and (may_stumble or not stumbled):
            complaint = next(iter(raised.values())).complaint
            text = f"{found.text} ({complaint})."
            self._inquiry.learn(what, replace(found, text=text, flag=REVIEW * bool(stumbled)))
        elif stumbled:
            failed += stumbled
        if failed:
            verdict = self.verdicts[failed[0]]
            how = verdict.died or (f"raises {verdict.complaint}" if verdict.raised else "is wrong")
            text = f"With some {what} it {how}, as on {self._inquiry.case(self._setting(failed[0])).id}."
            self._inquiry.learn(f"wrong {what}", Finding(text, WRONG))


def find_types(inquiry: Inquiry) -> None:
    series = _Series(inquiry, lambda precision: {"precision": precision})
    taken = tuple(filter(series.takes, PRECISIONS))
    inquiry.learn("types", Finding(declares={"precisions": taken}))
    series.settle(
        "types",
        Finding(f"It takes only {', '.join(taken)}", declares={"precisions": taken}),
        may_stumble=True,
    )
    if not all(verdict.dtype_kept for verdict in series.verdicts.values()):
        inquiry.draft = replace(inquiry.draft, output=replace(inquiry.draft.output, cast=True))
        inquiry.learn(
            "output type", Finding("Its output is not always in Q's type, and is converted.", REVIEW)
        )


def find_sizes(inquiry: Inquiry) -> None:
    plain, fixed = inquiry.plain, inquiry.draft.form.fixed
    group = plain.num_head // (plain.num_kv_heads or plain.num_head)
    counts: dict[str, tuple[Sequence[int], Callable[[int], Setting]]] = {
        "batches": ((1, 2, 3, 4), lambda size: {"batch": size}),
        "kv_heads": ((1, 2, 3, 4, 6, 8), lambda size: {"num_head": size * group, "num_kv_heads": size}),
        "group_sizes": ((1, 2, 3, 4, 6, 8), inquiry.grouped),
    }
    for name, (sizes, setting) in counts.items():
        if name not in fixed and not (name == "group_sizes" and "heads" in fixed):
            series = _Series(inquiry, setting)
            spans = spans_taken(series.takes, sizes, sizes[-1])
            series.settle(
                f"numbers of {LIMITS[name]}",
                _limit(name, spans),
                may_stumble=name == "group_sizes" and spans == [1],
            )
    cheaper = [{"batch": 1, "num_head": group, "num_kv_heads": 1}, {"batch": 1}, {}]
    inquiry.plain = inquiry.case(next((s for s in cheaper if inquiry.try_call(s).right), {}))
    _find_lengths(inquiry)
    _find_head_dims(inquiry)
    if inquiry.draft.form.paged and "page_sizes" not in fixed:
        series = _Series(inquiry, lambda size: {"tokens_per_block": size})
        taken = tuple(filter(series.takes, _PAGE_SIZES))
        found = Finding(
            f"Of the page sizes tried, it takes {in_words(taken)}", declares={"page_sizes": taken}
        )
        series.settle("page sizes", found, may_stumble=len(taken) == 1)
    inquiry.plain = plain


def _limit(name: str, spans: Spans, **more: Any) -> Finding:
    return Finding(f"The {LIMITS[name]} must number {in_words(spans)}", declares={name: tuple(spans), **more})


def _find_lengths(inquiry: Inquiry) -> None:
    queries, keys, form = inquiry.queries, inquiry.keys, inquiry.draft.form

    @cache
    def nearest(name: str, size: int) -> tuple[int, int]:
        """Lengths that the draft admits, with the other one as near as may be to the plain case's."""
        above = max(-(-size // keys), 1) * keys
        pairs = [(size, above)] if name == "query_lens" else [(queries, size), (1, size)]
        if name == "key_lens" and "query_lens" in inquiry.draft.declares:
            pairs = pairs[:1]
        return next(
            (p for p in pairs if not inquiry.bench.refuses(inquiry.draft, inquiry.case(lengths(*p)))),
            (size, size),
        )

    for name in ("query_lens", "key_lens"):
        if name in form.fixed:
            continue
        series = _Series(inquiry, lambda size, name=name: lengths(*nearest(name, size)))  # type: ignore[misc]
        is_square = nearest(name, 4096)[0] > queries
        spans = spans_taken(series.takes, _LENGTHS, 768 if is_square else 4608)
        steps = [span.step for span in spans if isinstance(span, range) and span.step > 1]
        is_plain = spans == [1] or (len(spans) == 1 and bool(steps))
        empty = [lengths(*nearest(name, 0))]
        if form.takes_lengths and (form.packed or name == "key_lens"):
            empty.append(ragged((queries, keys), nearest(name, 0)))
        verdicts = (
            inquiry.try_call(s | e, compare=False) for s in ({}, *inquiry.examples.values()) for e in empty
        )
        without = next((verdict for verdict in verdicts if verdict.raised), None)
        if without:
            text = f"It needs some {LIMITS[name]} ({without.complaint})."
            inquiry.learn(f"numbers of {LIMITS[name]}", Finding(text, declares={name: range(1, NO_END)}))
        tiles = {"tiles": tuple(steps)} if steps else {}
        found = _limit(name, [*([0] if not without else []), *spans], **tiles)
        series.settle(f"numbers of {LIMITS[name]}", found, may_stumble=is_plain)


def _find_head_dims(inquiry: Inquiry) -> None:
    series = _Series(inquiry, lambda dim: {"head_dim": dim, "head_dim_v": None})
    unequal = _Series(inquiry, lambda dims: {"head_dim": dims[0], "head_dim_v": dims[1]})
    taken = list(filter(series.takes, _HEAD_DIMS))
    pairs = list(filter(unequal.takes, _UNEQUAL_DIMS))
    if len(taken) <= _SHORT_LIST:
        listed = (*taken, *pairs)
        found = Finding(
            f"Of the head sizes tried, it takes {', '.join(map(str, listed))}", declares={"head_dims": listed}
        )
        series.settle("head sizes", found, may_stumble=len(taken) <= 1)
        return
    *singles, span = spans_taken(series.takes, _HEAD_DIMS, _HEAD_DIMS[-1])
    if isinstance(span, range):
        outside = f"not in {span}".replace(str(NO_END), "2**31") + (
            f" and case.head_dim not in {singles}" if singles else ""
        )
        refuses = {f"case.head_dim {outside}": "it refuses this head size"}
        found = Finding(f"It takes the head sizes {in_words([*singles, span])}", refuses=refuses)
    else:
        found = Finding(
            f"It takes the head sizes {in_words(taken)}", declares={"head_dims": (*taken, *pairs)}
        )
    series.settle("head sizes", found, may_stumble=False)
    unequal.verdicts = {
        dims: v
        for dims, v in unequal.verdicts.items()
        if series.verdicts.get(dims[0], v).answered or dims[0] in taken
    }
    others = f"(case.head_dim, case.head_dim_v) not in {pairs}" if pairs else "True"
    when = f"case.head_dim_v not in (None, case.head_dim) and {others}".removesuffix(" and True")
    text = f"V's head size must be Q's{f', or the two one of {pairs}' * bool(pairs)}"
    unequal.settle(
        "head sizes of V",
        Finding(text, refuses={when: "it refuses this head size of V"}),
        may_stumble=not pairs,
    )


NO_END = 2**31


def spans_taken(takes: Callable[[int], bool], sizes: Sequence[int], largest: int) -> list[int | range]:
    """Single sizes, then at most one range. `sizes` rise from 1; none above `largest` is tried."""
    taken = [size for size in sizes if takes(size)]
    if not taken:
        return []
    for at in range(len(taken) - 1):
        run = taken[at:]
        start, step = run[0], math.gcd(*run)
        if all(size in run for size in sizes if size in range(start, run[-1], step)):
            break
    else:
        return list(taken)
    low, high = run[-1] // step, next((s for s in sizes if s > run[-1] and not s % step), largest) // step
    if high <= low or takes(high * step):
        stop = NO_END
    else:
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if takes(middle * step) else (low, middle)
        stop = low * step + 1
    span = range(start, stop, step)
    return [*(size for size in taken if size not in span), span]


def in_words(spans: Sequence[int | range]) -> str:
    def words(span: int | range) -> str:
        if isinstance(span, int):
            return str(span)
        end = "or more" if span.stop == NO_END else f"to {span[-1]}"
        return f"{span.start} {end}" + (f" in steps of {span.step}" if span.step > 1 else "")

    return ", ".join(map(words, spans))
