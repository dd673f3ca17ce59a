"""What a quick case costs, in about milliseconds on one core of a CPU.

The rates are measured, but only their proportions matter. Being fixed, they give every CPU the same cases.
"""

from fmha_harness.search.axes import Sketch
from fmha_harness.search.spreads import MOST_RUNS

CALL = 10.0
"""Whatever its size."""
_RUN = 5.0
"""Each further run of a ragged batch."""
_ELEMENT = 3e-5
"""Drawing, guarding and converting an element of Q, K, V or the output."""
_REFERENCE = 1.2e-4
"""A score's reference and bound."""
_SCORE, _PRODUCT = 1.6e-5, 1.3e-7
"""A plain kernel's work for a score, and for each channel of it."""
_REPEATED = 1e-6
"""An element of K or V that such a kernel repeats for each head of a group."""
_SEQUENCE = 0.1
"""A kernel may loop over the batch in Python, which counts where a case has every probe."""
_SAMPLED_ROWS = 24
_SPARE_PAGES = 4


def cost(sketch: Sketch, *, all_rows: bool = False) -> float:
    queries, keys, (heads, kv_heads), (d, dv) = (
        sketch["queries"],
        sketch["keys"],
        sketch["heads"],
        sketch["dims"],
    )
    channels, rows = d + dv, queries if all_rows else min(queries, _SAMPLED_ROWS)
    elements = channels * ((heads * queries + kv_heads * keys) * _ELEMENT + heads * keys * _REPEATED)
    scores = heads * keys * (rows * _REFERENCE + queries * (_SCORE + channels * _PRODUCT))
    return float(
        sketch["batch"] * (elements + scores + _SEQUENCE * all_rows)
        + page_cost(sketch, sketch.get("page", 0))
    )


def page_cost(sketch: Sketch, page: int) -> float:
    """The unused slots of each sequence's last page, and the spare pages, are poisoned and guarded too."""
    slots = (sketch["batch"] + _SPARE_PAGES) * page
    return float(slots * sketch["heads"][1] * sum(sketch["dims"]) * _ELEMENT / 3)


def whole_cost(sketch: Sketch) -> float:
    return CALL + _RUN * (min(sketch["batch"], MOST_RUNS - 1) - 1) * bool(sketch["spread"]) + cost(sketch)


def dropout_cost(sketch: Sketch) -> float:
    """The oracle reads a dropout mask with a call for every dv keys."""
    return float((sketch["keys"] / sketch["dims"][1] + 4) * whole_cost(sketch) / 5)
