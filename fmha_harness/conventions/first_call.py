"""Searches for one call that gives plain attention: the layout, a type, a size and the other arguments.

Each choice is an axis, with its likeliest value first. The search takes turns between the cheapest point not
yet tried and a neighbour of the one that came furthest: far into the function before an error, or near the
right answer.
"""

from __future__ import annotations

import heapq
import itertools
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from fmha_harness.attention.parts import each, shape
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.conventions.bench import Bench, CallResult
from fmha_harness.conventions.draft import Convention, Draft, OutputConvention
from fmha_harness.conventions.forms import DENSE, PACKED, PAGED, InputLayout
from fmha_harness.conventions.outputs import outputs_in
from fmha_harness.conventions.plain_values import must_be_given, plain_values
from fmha_harness.conventions.roles import BUFFER, Slot, role_of
from fmha_harness.conventions.source import functions
from fmha_harness.errors import HarnessError

PLAIN = "plain"
"""The topic of the convention that holds the values for plain attention."""
_MOST_TRIES, _MOST_SECONDS, _TRIES_ONCE_NEAR = 3000, 120, 150
_SHAPES = [
    shape(queries, keys, 2, head_dim=dim, num_head=heads, num_kv_heads=kv_heads)
    for queries, keys, dim, heads, kv_heads in (
        (64, 64, 32, 4, None),
        (128, 128, 64, 4, None),
        (128, 128, 128, 4, None),
        (1, 128, 64, 4, None),
        (32, 32, 16, 4, None),
        (256, 256, 64, 4, None),
        (1, 128, 128, 4, None),
        (128, 128, 64, 4, 1),
        (128, 128, 128, 8, 2),
        (1, 256, 128, 32, 8),
        (64, 64, 256, 4, None),
    )
]
_SHAPES += [_SHAPES[1] | {"batch": 1}, _SHAPES[1] | {"head_dim": 192, "head_dim_v": 128}]
_WEIGHTS = {" form": 0.5, " type": 0.5, " shape": 1, " tensors": 2, " scale": 2}
_PAGING = {"block_table", "page_indices", "last_page"}
_PACKING = {"cu_seqlens_q", "cu_seqlens_kv", "starts"}
Point = tuple[int, ...]


class Attempt(NamedTuple):
    draft: Draft
    case: FmhaArgs
    verdict: CallResult

    @property
    def near(self) -> bool:
        if self.case.scale_bmm1:  # one key takes most of the weight, so wrong calls agree by chance
            return self.verdict.error < 0.15
        return self.verdict.error < 0.4 or self.verdict.share > 0.1

    @property
    def is_alike(self) -> bool:
        return self.verdict.likeness > 0.25 and not (self.case.causal or self.case.scale_bmm1)

    def may_gain_from(self, axis: str) -> bool:
        """No type or size mends an answer that is nothing like attention, and no scale mends an error."""
        if self.verdict.raised:
            return axis != " scale"
        return self.verdict.likeness > 0.25 or axis not in (" type", " shape")

    @property
    def merit(self) -> tuple[float, ...]:
        verdict = self.verdict
        if verdict.answered:
            return (3, round(1 - verdict.error, 1) if self.near else 0, self.is_alike)
        return (2,) if verdict.malformed else (1, *verdict.depth) if verdict.raised else (0,)


@dataclass(frozen=True)
class _Family:
    """Dense, packed or paged."""

    slots: tuple[Slot, ...]
    axes: dict[str, Sequence[Any]]
    handicap: float

    def neighbours(self, point: Point, cost: float) -> Iterator[tuple[str, Point, float]]:
        """Each with the axis along which it lies, and its cost."""
        for axis, (name, values) in enumerate(self.axes.items()):
            for at in range(len(values)):
                step = _WEIGHTS.get(name, 1) * math.log((1 + at) / (1 + point[axis]))
                yield name, (*point[:axis], at, *point[axis + 1 :]), cost + step

    def at(self, point: Point) -> tuple[Draft, FmhaArgs]:
        chosen = {name: values[at] for (name, values), at in zip(self.axes.items(), point, strict=True)}
        form, (tensors, joint), arrays = chosen.pop(" form"), chosen.pop(" tensors"), chosen.pop(" arrays")
        setting = {
            name: value for axis in list(chosen) if axis[0] == " " for name, value in chosen.pop(axis).items()
        }
        passes = {name: code for name, code in chosen.items() if code is not None and name not in tensors}
        for of_v, of_k in _twins(self.slots).items():
            passes |= {of_v: re.sub(r"\bk_", "v_", passes[of_k])} if of_k in passes else {}
        output = OutputConvention(BUFFER if BUFFER in passes.values() else "result", form.q)
        draft = Draft(
            self.slots, form, tensors, joint, output, {PLAIN: Convention(passes=passes)}, arrays=arrays
        )
        return draft, _fitted(setting, form)


def first_call(bench: Bench, slots: tuple[Slot, ...]) -> Attempt:
    """The first right one, or else the best."""
    families = list(_families(slots, bench.libraries, "cuda" if bench.is_simulated else bench.device.type))
    if not families:
        raise HarnessError("none of its parameters can take a tensor; name a function of Q, K and V")
    tried: dict[tuple[str, str, FmhaArgs], Attempt] = {}

    def attempt(family: int, point: Point) -> Attempt:
        draft, case = families[family].at(point)
        if (key := (functions(draft), draft.form.layout, case)) not in tried:
            tried[key] = _attempt(bench, draft, case)
        return tried[key]

    starts = [(family.handicap, at, (0,) * len(family.axes)) for at, family in enumerate(families)]
    cheapest: list[Any] = sorted(((), *start) for start in starts)
    ahead: list[list[Any]] = [[] for _ in families]  # a queue each: in a wrong family a call can come far too
    seen: set[Any] = set()
    reached, best = set(), None
    most, deadline = _MOST_TRIES, time.monotonic() + _MOST_SECONDS
    turns = [
        queue for family, queue in zip(families, ahead, strict=True) for _ in range(1 + (not family.handicap))
    ]
    for queue in itertools.cycle((cheapest, *turns)):
        while queue and queue[0][2:] in seen:
            heapq.heappop(queue)
        if not cheapest or len(seen) >= most or (best and time.monotonic() > deadline):
            break
        if not queue:
            continue
        _, cost, family, point = heapq.heappop(queue)
        seen.add((family, point))
        found = attempt(family, point)
        if best is None or (found.verdict.right, found.merit) > (best[0].verdict.right, best[0].merit):
            best = found, family, point
        if found.verdict.right or lacking_attribute(found):
            best = found, family, point
            break
        if found.near:
            most = min(most, len(seen) + _TRIES_ONCE_NEAR)
        # Each single change to a point that made progress comes before any to a point that made none.
        merit = (*(-part for part in found.merit), math.inf)
        rank = (merit, (family, merit) in reached)
        reached.add((family, merit))
        for axis, other, its_cost in families[family].neighbours(point, cost):
            if found.may_gain_from(axis):
                is_likely = found.is_alike and axis in (" mask", " scale")
                heapq.heappush(cheapest, ((), its_cost, family, other))
                heapq.heappush(
                    ahead[family], ((merit, False) if is_likely else rank, its_cost, family, other)
                )
    assert best
    found, family, point = best
    # A fault in how heads are indexed does no harm with one head, so a fuller form wins if it is even near.
    for axis, name in enumerate(families[family].axes) if found.near else ():
        for other in ((*point[:axis], at, *point[axis + 1 :]) for at in range(point[axis])):
            plainer = attempt(family, other)
            is_fuller = name == " form" and _rank(plainer.draft.form) > _rank(found.draft.form)
            if is_fuller and plainer.verdict.answered and not plainer.near:
                # A fault that depends on the size of an axis would vanish if another axis took its place.
                at = list(families[family].axes).index(" shape")
                resized = ((*other[:at], size, *other[at + 1 :]) for size in range(len(_SHAPES)))
                other = next((each for each in resized if attempt(family, each).verdict.right), other)
                plainer = attempt(family, other)
            if plainer.verdict.right or (is_fuller and plainer.near):
                found, point = plainer, other
                break
    return found


def answers_in_four_axes(bench: Bench, first: Attempt) -> bool:
    """Whether a function that gave attention on fewer axes also takes the contract's, rightly or not."""
    if first.draft.form not in DENSE or len(first.draft.form.q.split()) == len(DENSE[0].q.split()):
        return False
    draft = replace(first.draft, form=DENSE[0], output=replace(first.draft.output, pattern=DENSE[0].q))
    return bench.try_call(draft, first.case).answered


def lacking_attribute(attempt: Attempt) -> str | None:
    """One that the function looked for on the stand-in for its module."""
    error = attempt.verdict.raised
    if isinstance(error, AttributeError) and type(error.obj).__name__ == "SimpleNamespace":
        return error.name
    return None


def _rank(form: InputLayout) -> int:
    return len({"b", "t", "h"}.intersection(form.q.split()))


def _attempt(bench: Bench, draft: Draft, case: FmhaArgs) -> Attempt:
    found = Attempt(draft, case, bench.try_call(draft, case))
    if found.verdict.wrong and not found.verdict.died:
        for output in outputs_in(bench.result, draft.form, bench.sizes(draft, case)):
            other = replace(draft, output=output)
            verdict = bench.try_call(other, case, again=True)
            if verdict.answered and (
                not found.verdict.answered or verdict.error < found.verdict.error - 0.05
            ):
                found = Attempt(other, case, verdict)
    return found


def _families(slots: tuple[Slot, ...], libraries: list[str], device: str) -> Iterator[_Family]:
    roles = {role_of(slot) for slot in slots}
    required = {role_of(slot) for slot in slots if slot.required}
    is_paged, is_packed = bool(roles & _PAGING), bool(required & _PACKING)
    handicaps = [
        (DENSE, 0 if not (is_paged or is_packed) else None if required & _PAGING else 4),
        (PACKED, 4 * is_paged if is_packed else 2 if roles & _PACKING else None),
        (PAGED, 0 if is_paged else None),
    ]
    precisions = ("fp32", "fp16_fp32", "bf16") if device == "cpu" else ("fp16_fp32", "bf16", "fp32")
    for forms, handicap in handicaps:
        if handicap is None:
            continue
        if forms is PAGED:  # packed queries need a parameter of their own
            forms = sorted(forms, key=lambda form: form.packed != bool(roles & _PACKING))
        if "k_new" in required:
            by_slot = "slot_mapping" in required
            cached = [form for form in forms if form.paged or not form.packed]
            forms = [replace(form, appends=True, by_slot=by_slot, padded=not form.paged) for form in cached]
            if not forms:
                continue
        axes: dict[str, Sequence[Any]] = {  # a space, which no parameter's name has
            " form": forms,
            " arrays": libraries,
            " tensors": _tensors(slots),
            " type": [{"precision": precision} for precision in precisions],
            " cache": [{}, *each("kv_precision", "e4m3", "int8")] if "k_scale" in required else [{}],
            " shape": _SHAPES,
            " mask": [{}, {"causal": True}],
            " scale": [{}, {"scale_bmm1": 1.0}],
            " page": [{"tokens_per_block": size} for size in (16, 256, 64, 1, 32, 128)]
            if forms[0].paged
            else [{}],
        }
        free = (slot for slot in slots if must_be_given(slot, forms[0]) and slot.name not in _twins(slots))
        axes |= {slot.name: plain_values(slot, forms[0]) for slot in free}
        if axes[" tensors"]:
            yield _Family(slots, axes, handicap)


@cache
def _twins(slots: tuple[Slot, ...]) -> dict[str, str]:
    """Parameters of V's that take what one of K's does, and so need no search of their own."""
    names = {role: [slot.name for slot in slots if role_of(slot) == role] for role in map(role_of, slots)}
    parts = ((names.get(f"v_{part}", []), names.get(f"k_{part}", [])) for part in ("scale", "new"))
    return {of_v: of_k for part in parts for of_v, of_k in zip(*part, strict=False)}


def _tensors(slots: tuple[Slot, ...]) -> list[tuple[tuple[str, ...], int | None]]:
    """Which parameters take Q, K and V, and the axis along which fewer than three are stacked.

    Where their names don't say, they are the first three.
    """
    in_order = sorted(slots, key=lambda slot: not slot.required)
    named = {role_of(slot): slot.name for slot in reversed(in_order)}
    options = [tuple(map(named.get, roles)) for roles in (("q", "k", "v"), ("q", "kv"), ("qkv",))]
    chosen: list[Any] = [names for names in options if None not in names]
    if not chosen:
        names = [s.name for s in in_order if role_of(s) in (None, *"qkv") and s.kind in (None, "tensor")]
        chosen = [tuple(names[:3])] if names else []
    return [(some, joint) for some in chosen for joint in ([None] if len(some) == 3 else (2, 1, 0, None, 3))]


def _fitted(setting: dict[str, Any], form: InputLayout) -> FmhaArgs:
    ones: dict[str, dict[str, Any]] = {
        "batches": {"batch": 1},
        "heads": {"num_head": 1, "num_kv_heads": None},
        "query_lens": {"seq_len_q": 1},
        "page_sizes": {"tokens_per_block": 1},
    }
    setting = setting | {"layout": "paged_kv" if form.paged else "separate_q_k_v"}
    if setting.get("kv_precision") and setting["precision"] == "fp32":
        setting["precision"] = "fp16_fp32"
    return FmhaArgs(**setting | {name: v for limit in form.fixed for name, v in ones.get(limit, {}).items()})
