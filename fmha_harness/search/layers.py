"""Which of a model's kinds of attention layer a search has verified."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fmha_harness.attention.claims import Claims
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.search.axes import Setting


class Layers:
    def __init__(self, layers: Sequence[Setting], claims: Claims) -> None:
        self._layers, self._takes_causal = layers, "causal" in claims.features
        self._kinds_of: dict[FmhaArgs, set[int]] = {}
        self._verified: set[int] = set()
        self._lacks_mask = False

    def settings(self) -> list[Setting]:
        """The case fields of each kind. A decode kernel has no use for the causal flag."""
        return [
            {name: value for name, value in layer.items() if name != "causal" or self._takes_causal}
            for layer in self._layers
        ]

    def assign(self, cases: Iterable[FmhaArgs], kind: int) -> None:
        for case in cases if self._layers else ():
            self._kinds_of.setdefault(case, set()).add(kind)

    def note(self, case: FmhaArgs, result: Result) -> None:
        for kind in self._kinds_of.get(case, ()) if result.outcome is Outcome.PASSED else ():
            layer = self._layers[kind]
            is_masked = self._takes_causal or query_length(case) == 1 or layer.get("window")
            if layer.get("causal") and not is_masked:
                self._lacks_mask = True
            else:
                self._verified.add(kind)

    def unverified(self) -> list[str]:
        missing = (layer for kind, layer in enumerate(self._layers) if kind not in self._verified)
        return [f"the model's layers with {_describe(layer)}" for layer in missing]

    def caveats(self) -> list[str]:
        return (
            ["the kernel has no causal mask, so only the model's decode is verified"]
            if self._lacks_mask
            else []
        )


def _describe(layer: Setting) -> str:
    return ", ".join(name if value is True else f"{name}={value}" for name, value in layer.items())
