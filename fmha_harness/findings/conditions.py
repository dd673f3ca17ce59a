"""Finds the traits that a small failing case needs, by launching it without each of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Role
from fmha_harness.attention.features import OWNERS, switched_on
from fmha_harness.attention.features.run import FAR_PROBES
from fmha_harness.attention.parts import shape
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length, sequence_groups
from fmha_harness.findings import traits
from fmha_harness.findings.traits import POWERS, Kind, Trait
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result

Launch = Callable[[FmhaArgs], Result | None]
"""None if the kernel or a rule does not take the case, or no time is left."""

_TILES = (8, 16, 32, 64, 128, 256)
_LEAST_THRESHOLD = 4
"""That a fault needs two keys, or three, says nothing."""
_USUAL_HEAD_SIZE = 64
_SEEDS = range(1, 11)
"""For a failure that depends on the values drawn. If one draw in three fails, these all pass once in 60."""


class Experiments:
    def __init__(self, case: FmhaArgs, failure: Result, claims: Claims | None, launch: Launch) -> None:
        """A binary has no `claims`, and makes its own inputs."""
        self._whole, self._failure, self._claims, self._launch = case, failure, claims, launch
        # One probe will do, and the others may show other faults.
        self._case = case._replace(probe=failure.probe) if failure.probe not in (None, "dropout") else case
        self._results: dict[FmhaArgs, Result | None] = {self._case: failure}
        self.hostile_only, self.is_chance = failure.hostile, False

    @property
    def launches(self) -> int:
        return sum(result is not None for result in self._results.values()) - 1

    def traits(self) -> list[Trait]:
        if self._failure.assumptions:
            return [traits.undeclared(self._failure.assumptions)]
        if self._failure.outcome is Outcome.MISMATCH:
            self.is_chance = any(self._passes_as_given(self._case._replace(seed=n)) for n in _SEEDS[:3])
        if self._claims and (declaration := next(self._declarations(), None)):
            return [declaration]
        found = list(self._values())
        if self._fails_alike(usual := self._with_head_size(_USUAL_HEAD_SIZE)):
            self._case = usual  # where a kernel takes the most other sizes
        if (empty := self._empty()) and self._failure.outcome is Outcome.ERROR:
            return empty  # which line an empty tensor trips over is of no interest
        found += self._head_sizes() if self._case != usual else ()
        found += [*self._types(), *self._features(), *self._heads(), *(empty or self._lengths())]
        if not found and self._failure.fault in ("input", "guard"):  # the only way to see what lies behind
            return [traits.GUARDED]
        found.sort(key=lambda trait: trait.kind)
        return [trait for at, trait in enumerate(found) if not self._is_implied(trait, found[:at])]

    def _is_implied(self, trait: Trait, others: Sequence[Trait]) -> bool:
        """Taking it away cured the case only because that took another trait away."""
        changed = trait.removed_from(self._case)
        return any(other.is_in(self._case) and not other.is_in(changed) for other in others)

    def _result(self, case: FmhaArgs) -> Result | None:
        if case not in self._results:
            self._results[case] = self._launch(case)
        return self._results[case]

    def _passes(self, case: FmhaArgs) -> bool | None:
        """A small error may drown in the changed case's values, so other values must agree."""
        passes = self._passes_as_given(case)
        if passes and self.is_chance and any(self._fails_alike(case._replace(seed=n)) for n in _SEEDS):
            return False
        if passes and case.probe == "noise" and self._failure.fault in ("value", "bias"):
            wider = self._result(case._replace(probe=None))
            return not (wider and wider.fault == "value" and not wider.hostile)
        return passes

    def _fails_alike(self, case: FmhaArgs) -> bool:
        result, first = self._result(case), self._failure
        return result is not None and (result.outcome, result.fault, result.line) == (
            first.outcome,
            first.fault,
            first.line,
        )

    def _passes_as_given(self, case: FmhaArgs) -> bool | None:
        """For an exception any other failure counts, since a changed case may meet a second fault."""
        result = self._result(case)
        if result is None or result.outcome in (Outcome.UNSUPPORTED, Outcome.UNVERIFIED, Outcome.NO_VERDICT):
            return False if result and result.outcome is self._failure.outcome else None
        raised = [each.outcome is Outcome.ERROR for each in (result, self._failure)]
        if raised[0] and not raised[1]:
            return None  # it may not have come as far as the fault
        return not result.outcome.fails or (raised[1] and not self._fails_alike(case))

    def _cures(self, trait: Trait) -> bool | None:
        if not trait.is_in(self._case):
            return None
        result = self._result(changed := trait.removed_from(self._case))
        if (trait.kind is Kind.SIZE or trait is traits.NOT_CAUSAL) and result and result.outcome.fails:
            return False  # such a case may never come as far as the fault
        return self._passes(changed)

    def _first(self, candidates: Iterable[Trait]) -> list[Trait]:
        return next(([trait] for trait in candidates if self._cures(trait)), [])

    def _declarations(self) -> Iterator[Trait]:
        case, fault = self._case, self._failure.fault
        names = [["contiguous"]]
        names += [["not_deterministic"]] if fault == "repeat" else []
        names += [["constant_lse"]] if fault == "ignored_dlse" else []
        if self._failure.outcome is Outcome.MISMATCH and query_length(case) != case.seq_len:
            names += [["top_left"]]
        takes_fp32 = case.precision != "fp32" and self._claims and "fp32" in self._claims.precisions
        if fault in ("value", "bias") and takes_fp32 and self._passes(case._replace(precision="fp32")):
            sums = "bf16_sums" if case.precision == "bf16" else "fp16_sums"  # rounding is all that is wrong
            names += [["narrow_softmax"], ["narrow_softmax", sums]]
        for trait in map(traits.undeclared, names):
            if self._holds(trait):
                # Behind a narrow softmax, the search looks best in fp32, whose bound stays tight.
                in_fp32 = replace(trait, change=lambda case: {"precision": "fp32"})
                yield in_fp32 if "narrow_softmax" in trait.name else trait
                return

    def _holds(self, trait: Trait) -> bool:
        """The case must really pass. A top-left mask must also hold the other way round."""
        cases = [trait.removed_from(self._case)]
        if trait.name == "top_left":
            sizes = ((5, 40), (40, 23))
            cases += [_resized(cases[0], *size) for size in sizes]
        results = [self._result(case) for case in cases]
        return bool(results[0] and results[0].outcome is Outcome.PASSED) and not any(
            result and result.outcome is Outcome.MISMATCH for result in results
        )

    def _values(self) -> Iterator[Trait]:
        """The probes that show it, unless ordinary noise does."""
        names, result = list[str](), self._failure
        case = self._whole._replace(probe=None)
        ordinary = self._case._replace(probe="noise")
        if result.probe in (None, "noise", "dropout") or not self._passes_as_given(ordinary):
            self.hostile_only = False
            return
        if result.probe in FAR_PROBES:
            yield traits.far_offsets(result.probe)
            return
        while (
            result.probe and result.probe not in (*names, "noise") and result.outcome is self._failure.outcome
        ):
            names.append(result.probe)
            self.hostile_only &= result.hostile or result.fault == "nan"
            result = self._result(traits.on_probes(names).removed_from(case)) or result
        yield traits.on_probes(names)

    def _types(self) -> Iterator[Trait]:
        case = self._case
        others = self._claims.precisions if self._claims else ("fp16", "fp16_fp32", "bf16")
        others = tuple(name for name in others if name in ("fp16", "fp16_fp32", "bf16", "fp32"))
        if case.precision in others:
            verdicts = {name: self._passes(case._replace(precision=name)) for name in others}
            if passing := [name for name, verdict in verdicts.items() if verdict]:
                yield traits.in_types(
                    [name for name, verdict in verdicts.items() if verdict is False], passing
                )

    def _features(self) -> Iterator[Trait]:
        features = (
            f for f in switched_on(self._case) if f.role is Role.ATTENTION and f is not OWNERS["precision"]
        )
        candidates = [traits.QUANTIZED, *map(traits.with_feature, features), traits.RAGGED]
        if self._case.autotune:
            candidates.append(replace(traits.CONFIGURED, words=f"the configuration {self._case.autotune[0]}"))
        if self._failure.outcome is not Outcome.MISMATCH or self._case.seq_len > _LEAST_THRESHOLD:
            candidates.append(traits.NOT_CAUSAL)
        yield from filter(self._cures, candidates)

    def _heads(self) -> Iterator[Trait]:
        case = self._case
        kv_heads = case.num_kv_heads or case.num_head
        group = case.num_head // kv_heads
        if group > 2 and self._cures(fewer := traits.more_than(group - 1, "query heads for each KV head")):
            yield fewer
        else:
            yield from self._first([traits.GROUPED])
        if kv_heads > 1 and not (group > 1 and kv_heads == 2):
            yield from self._first([traits.more_than(kv_heads - 1, "KV heads")])
        if case.batch > 1 and len(sequence_groups(case)) == 1:
            yield from self._first([traits.more_than(case.batch - 1, "sequences")])

    def _head_sizes(self) -> Iterator[Trait]:
        d = self._case.head_dim
        if found := self._first([traits.UNEQUAL_DIMS]):
            yield from found
            return
        odd = traits.ODD_HEAD_SIZE
        if d < POWERS[0] and self._cures(odd) and not self._passes(self._with_head_size(24)):
            yield replace(odd, words="a head size that is not 16, 32, 64, 128 or 256")
        elif d >= POWERS[0] and self._cures(odd):
            yield odd
        elif self._passes(self._with_head_size(64)) or (d <= 64 and self._passes(self._with_head_size(128))):
            smaller = [(f"a head size below {n}", partial(max, n), _from(n)) for n in POWERS if n > d]
            larger = [
                (f"a head size above {n}", partial(min, n), _up_to(n)) for n in reversed(POWERS) if n < d
            ]
            kinds = (Kind.INPUT if d < POWERS[0] else Kind.SIZE, Kind.SIZE)
            candidates = [traits.head_sizes(w, c, kinds[0], t) for w, c, t in smaller if d < 64]
            candidates = [traits.head_sizes(w, c, kinds[1], t) for w, c, t in larger if d > 64] or candidates
            yield from self._first(candidates)
        else:
            yield from self._first(
                traits.head_sizes(f"a head size above {n}", partial(min, n), Kind.SIZE, _up_to(n))
                for n in [n for n in POWERS if n < d][-1:]
            )

    def _with_head_size(self, size: int) -> FmhaArgs:
        return self._case._replace(head_dim=size, head_dim_v=None)

    def _empty(self) -> list[Trait]:
        return self._first(map(traits.empty_sequence, (1, 128)))

    def _lengths(self) -> Iterator[Trait]:
        case, pairs = self._case, [group[1:] for group in sequence_groups(self._case)]
        fewer, more = any(q < k for q, k in pairs), any(q > k for q, k in pairs)
        if self._cures(traits.unequal_lengths(fewer=fewer, more=more)):
            swapped = _resized(case, case.seq_len, query_length(case))
            is_either = self._passes(swapped) is False
            yield traits.unequal_lengths(fewer=fewer or is_either, more=more or is_either)
        if query_length(case) == 1 < case.seq_len and self._cures(traits.ONE_QUERY):
            yield traits.ONE_QUERY
        tile = list(self._partial_tile())
        yield from tile
        longest = max(query_length(case), case.seq_len)
        if not tile or tile[0].kind is not Kind.INPUT or longest > min(_TILES):
            yield from self._threshold(longest)

    def _partial_tile(self) -> Iterator[Trait]:
        case = self._case
        both = (traits.partial_tile(size, of_queries=True, of_keys=True) for size in _TILES)
        for size, whole in zip(_TILES, both, strict=True):
            if not self._cures(whole):
                continue
            longer = _resized(
                case,
                query_length(case) + 2 * size * (query_length(case) > 1 or case.seq_len == 1),
                case.seq_len + 2 * size,
            )
            if self._passes(longer) is not False:
                yield from self._first([traits.shorter_than(size)])
            elif self._passes(whole.removed_from(longer)):
                yield self._narrowed(size, longer) or whole
            else:
                continue
            return

    def _narrowed(self, size: int, longer: FmhaArgs) -> Trait | None:
        """To the queries or to the keys, if the other side may have any length."""
        whole = -(-longer.seq_len // size) * size
        for of_keys, lengths in ((True, (whole - 3, whole)), (False, (whole, whole + 3))):
            if self._passes(_resized(longer, *lengths)):
                return traits.partial_tile(size, of_queries=not of_keys, of_keys=of_keys)
        return None

    def _threshold(self, longest: int) -> Iterator[Trait]:
        """The next length down that the kernel takes must pass, or else the power of two below."""
        steps = (1, 16, 32, 64, 128, 256)
        lower = dict.fromkeys((longest - 1) // step * step for step in steps)
        power = 1 << max((longest - 1).bit_length() - 1, 0)
        for most in (*lower, power, power // 2):
            if most < _LEAST_THRESHOLD:
                continue
            either = traits.longer_than(most, of_queries=True, of_keys=True)
            if self._cures(either):
                yield self._one_side(most) or either
                return

    def _one_side(self, most: int) -> Trait | None:
        queries, keys = query_length(self._case), self._case.seq_len
        if (queries > most) != (keys > most):
            return traits.longer_than(most, of_queries=queries > most, of_keys=keys > most)
        for of_keys, lengths in ((True, (min(most, 2), keys)), (False, (queries, most))):
            if self._passes(_resized(self._case, *lengths)) is False:
                return traits.longer_than(most, of_queries=not of_keys, of_keys=of_keys)
        return None


def _resized(case: FmhaArgs, queries: int, keys: int) -> FmhaArgs:
    even = {"seq_len_q": None, "q_lens": None, "kv_lens": None}
    layout = {} if case.layout == "packed_qkv" else {"layout": case.layout}
    return case._replace(**even | shape(queries, keys, case.batch) | layout)


def _from(least: int) -> Sequence[int]:
    return [size for size in POWERS if size >= least]


def _up_to(most: int) -> Sequence[int]:
    return [size for size in POWERS if size <= most]
