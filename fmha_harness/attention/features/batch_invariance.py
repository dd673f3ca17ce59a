"""A sequence's result has the same bits whatever else is in its batch."""

from __future__ import annotations

from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Keyword,
    true_or_false,
)
from fmha_harness.attention.views import TrialView


class BatchInvariance(Feature):
    name, stage = "batch invariance", 61
    keywords = (
        Keyword(
            "batch_invariant", False, "A sequence's bits don't depend on the rest of the batch", true_or_false
        ),
    )

    def verify(self, trial: TrialView) -> str | None:
        problem = trial.problem
        if problem.case.dropout_p or any(
            callable(v) and n not in problem.claims.objects for n, v in problem.arguments.items()
        ):
            return None  # a dropout mask, and a function that we pass, depend on the sequence's index
        lengths = [pair for call in trial.calls for pair in call.lengths[: call.real_sequences]]
        shared = [len(call.lengths) > 1 for call in trial.calls for _ in range(call.real_sequences)]
        live = [at for at, pair in enumerate(lengths) if all(pair) and shared[at]]
        by_length = sorted(live, key=lambda at: lengths[at][::-1])
        for sequence in dict.fromkeys([*by_length[:1], *by_length[len(live) // 2 :][:1], *by_length[-1:]]):
            if changed := trial.bits_changed_alone(sequence):
                return (
                    f"it declares batch_invariant, but {changed} elements of sequence {sequence} of "
                    f"{len(lengths)} have other bits when that sequence is alone in the batch"
                )
        return None
