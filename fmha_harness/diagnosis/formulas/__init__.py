"""Known wrong formulas. Each file here has a function `formulas(problem)`; there is no registry."""

import importlib
import pkgutil
from collections.abc import Iterator

from fmha_harness.diagnosis.formula import Formula
from fmha_harness.oracle.problem import Problem


def known_formulas(problem: Problem, *, rare: bool) -> Iterator[Formula]:
    """Formulas that share a name are forms of one mistake, and the likeliest comes first.

    The `rare` ones are for a caller who can call the kernel again.
    """
    for info in pkgutil.iter_modules(__path__):
        formulas = importlib.import_module(f"{__name__}.{info.name}").formulas(problem)
        yield from (formula for formula in formulas if rare or not formula.rare)
