"""Inputs that show a mutant to differ from its kernel. They owe nothing to the search, probes or bound.

Sizes are log-uniform, each feature is on by the toss of a coin, and the values are normal noise of several
sizes. A mutant differs if it raises, makes a stray access or hangs, or if some element moves by more than
8 roundings of the largest in its row.
"""

import math
from contextlib import suppress
from functools import partial
from random import Random

from _mutations import noting_mutants

from fmha_harness.attention.features import FEATURES
from fmha_harness.calling import KernelRaised
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import CaseError
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import Probe, Values
from fmha_harness.oracle.trial import Trial

USUAL, LARGE = 72, 8
_ROUNDINGS = 8
_TF32 = 2.0**-10


def _noise(gain, draw):
    return Values(draw.normal(draw.q_shape, gain), draw.normal(draw.k_shape, gain), draw.normal(draw.v_shape))


def _random_case(claims, draw, is_long):
    def size(most):
        return int((most + 1) ** draw.random())

    batch, kv_heads, group = (1, 1, size(2)) if is_long else (size(4), size(3), size(6))
    kv_lens = [draw.randrange(33_000, 40_000) if is_long else size(500) for _ in range(batch)]
    kind = draw.choice(("decode", "chunk", "prompt", "any")[: 2 if is_long else 4])
    q_lens = [
        {"decode": 1, "chunk": size(min(keys, 8 if is_long else keys)), "prompt": keys, "any": size(300)}[
            kind
        ]
        for keys in kv_lens
    ]
    d, dv = draw.choice(claims.head_dims or [(d, d) for d in (16, 24, 32, 40, 64, 64, 80, 128)] + [(96, 64)])
    fields = {"batch": batch, "num_head": kv_heads * group, "num_kv_heads": kv_heads if group > 1 else None}
    fields |= {"head_dim": d, "head_dim_v": None if dv == d else dv, "seed": draw.randrange(1, 1000)}
    fields |= {"seq_len": max(kv_lens), "min_seq_len": max(kv_lens), "kv_lens": tuple(kv_lens)}
    fields |= {"seq_len_q": max(q_lens), "q_lens": tuple(q_lens), "layout": "separate_q_k_v"}
    for feature in FEATURES:
        choices = feature.choices(claims, True)
        if choices and (feature.is_always_on(claims) or feature.name == "precision" or draw.random() < 0.5):
            fields |= draw.choice(choices)
    return FmhaArgs(**fields)


class Witness:
    def __init__(self, subject, case, probe):
        problem = subject.problem(case)
        self._new_trial = partial(Trial, subject, problem, draw_inputs(problem, probe))
        self._trial, self.description = self._new_trial(), f"{case.id} {probe.name}"
        self._limit = _ROUNDINGS * max(problem.format.roundoff, _TF32)
        with noting_mutants() as self.reaches:
            self._right = self._trial.run()
        is_undefined = bool(subject.claims.declares("empty_rows"))
        self._ignored = [empty & is_undefined for empty in self._trial.empty_rows()]

    def differs(self):
        """Under the mutant that is in force. Gives how, or None."""
        try:
            found = self._trial.run()
        except (Fault, KernelRaised) as error:
            self._trial = self._new_trial()
            return type(error.__cause__).__name__ if error.__cause__ else error.kind
        for ours, right, ignored in zip(found, self._right, self._ignored, strict=True):
            pairs = [(ours.out.double(), right.out.double(), 0)]
            pairs += [] if right.lse is None else [(ours.lse[..., None], right.lse[..., None], 1)]
            for values, wanted, least in pairs:
                room = self._limit * wanted.abs().amax(-1, keepdim=True).clamp(min=least)
                is_same = (values == wanted) | ((values - wanted).abs() <= room.nan_to_num(0, 0))
                if not (is_same | wanted.isnan() | ignored[..., None]).all():
                    return "values"
        return None


def witnesses(subject):
    """From the cheapest. The last few have over 32,768 keys, or offsets past 2^31."""
    draw, found = Random(0), []
    for _ in range(100_000):
        is_large = len(found) >= USUAL
        is_long = is_large and draw.random() < 0.6
        memory = "far" if is_large and not is_long else draw.choice(("contiguous", "strided"))
        gain = draw.choice((1, 1, 2, 4, 12))
        probe = Probe(name=f"{memory} {gain}", build=partial(_noise, gain), order=0, memory=memory)
        with suppress(CaseError, Fault, KernelRaised):  # the kernel's own faults are no mutant's
            case = _random_case(subject.claims, draw, is_long)
            if not subject.refusal(case._replace(probe="far" if memory == "far" else None)):
                found.append((is_large, math.prod(case.kv_lens), Witness(subject, case, probe)))
        if len(found) == USUAL + LARGE:
            break
    return [witness for *_, witness in sorted(found, key=lambda entry: entry[:2])]
