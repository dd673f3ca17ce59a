"""The mistakes that the features know of."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import TOP_LEFT, Arguments, Mistake
from fmha_harness.attention.tile import Tile
from fmha_harness.diagnosis.formula import Formula, Given, weighed
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block


def formulas(problem: Problem) -> Iterator[Formula]:
    for feature in problem.features:
        yield from (formula_of(feature, m) for m in feature.mistakes(problem) if m.spoils is None)
    if sum(feature.overrides("span") for feature in problem.features) > 1:
        yield Formula("top_left", f"the mask {TOP_LEFT}", _all_top_left, of_mask=True, varied=("length",))


def formula_of(feature: Feature, mistake: Mistake) -> Formula:
    def alter(given: Given) -> Given:
        changes = (
            mistake.arguments(given.batch.arguments) if callable(mistake.arguments) else mistake.arguments
        )
        features = [f.but(**mistake.instead) if f is feature else f for f in given.problem.features]
        problem = replace(given.problem, features=tuple(sorted(features, key=lambda f: f.stage)))
        return with_arguments(given._replace(problem=problem), changes)

    def amend(block: Block) -> Block:
        block = weighed(block, *mistake.reweigh(block)) if mistake.reweigh else block
        return replace(block, lse=mistake.lse(block)) if mistake.lse else block

    return Formula(mistake.name, mistake.text, alter, amend, mistake.control, feature.hides, mistake.varied)


def with_arguments(given: Given, changes: Arguments) -> Given:
    problem, inputs, batch = given
    arguments = {name: value for name, value in {**batch.arguments, **changes}.items() if value is not None}
    return Given(replace(problem, scale=arguments["scale"]), inputs, replace(batch, arguments=arguments))


def _all_top_left(given: Given) -> Given:
    def span(feature: Feature, tile: Tile) -> object:
        return feature.span(tile.top_left())

    features = tuple(feature.but(span=partial(span, feature)) for feature in given.problem.features)
    return given._replace(problem=replace(given.problem, features=features))
