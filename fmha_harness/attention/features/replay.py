"""A call that is captured once, as in a CUDA graph, and replayed when its tensors hold other contents."""

from __future__ import annotations

from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Keyword,
    true_or_false,
)
from fmha_harness.attention.views import TrialView


class Replay(Feature):
    name, stage = "replay", 62
    keywords = (
        Keyword(
            "replayable",
            False,
            "A captured call stays right when the contents of its tensors "
            "change, lengths and page tables included",
            true_or_false,
        ),
    )

    def verify(self, trial: TrialView) -> None:
        """The sequences change places, and those in a cache get shorter. No tensor changes its shape."""
        problem = trial.problem
        if problem.case.dropout_p:
            return  # a seed is a Python number, which a capture holds fixed
        groups = (*problem.groups[1:], problem.groups[0]) if len(trial.calls) == 1 else problem.groups
        if "kv_lens" in trial.calls[0].arguments:
            groups = tuple(g._replace(keys=min(g.keys, max(g.queries, g.keys * 2 // 3, 1))) for g in groups)
        if not (problem.case.dummies and len(trial.calls) == 1 and problem.case.batch > 1):
            trial.replay(groups)
            return
        # Dummies take the places of some sequences, and then give them up again.
        first, *others = groups
        fewer = tuple(others) or (first._replace(sequences=first.sequences // 2),)
        trial.replay(fewer)
        trial.replay(fewer, is_captured_on_those=True)
