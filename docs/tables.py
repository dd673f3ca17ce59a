"""Rewrites the manual's tables of features, options and outcomes from the code: `make docs`.

A page asks for one with the lines `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a function here.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fmha_harness import CacheFormat, kernel
from fmha_harness.api.check import OPTION_HOLDERS
from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.features import FEATURES, KEYWORDS, PARAMETERS
from fmha_harness.attention.parts import Field
from fmha_harness.plugin.options import OPTIONS
from fmha_harness.results.outcome import Outcome
from fmha_harness.running.options import declared

Rows = Iterator[tuple[str, ...]]
"""The heading comes first."""


def parameters() -> Rows:
    yield "parameter (other spellings)", "meaning"
    for name, parameter in PARAMETERS.items():
        others = f" ({_code(parameter.spellings)})" if parameter.spellings else ""
        yield f"`{name}`{others}", parameter.meaning
        yield from ((_code(form.names), form.meaning) for form in parameter.forms)


def declarations() -> Rows:
    yield "keyword", "meaning"
    signature = inspect.signature(kernel).parameters.values()
    defaults = {each.name: each.default for each in signature if each.kind is each.KEYWORD_ONLY}
    for names, meaning in _described(kernel):
        yield _code(_with_default(name, defaults.pop(name)) for name in names), meaning
    if defaults:
        raise SystemExit(f"the docstring of `kernel` lacks a line for {', '.join(defaults)}")
    for name, keyword in KEYWORDS.items():
        yield _code([_with_default(name, keyword.default)]), keyword.meaning


def cache_format() -> Rows:
    yield "field", "meaning"
    defaults = {name: each.default for name, each in inspect.signature(CacheFormat).parameters.items()}
    for names, meaning in _described(CacheFormat):
        named = (
            n if defaults[n] is inspect.Parameter.empty else _with_default(n, defaults[n]) for n in names
        )
        yield _code(named), meaning


def allowances() -> Rows:
    yield "allowance", "meaning"
    for name, allowance in ALLOWANCES.items():
        implied = f"; implied by level {allowance.implied_by}" if allowance.implied_by else ""
        yield f"`{name}`", allowance.meaning + implied


def fields() -> Rows:
    yield "feature", "fields, each with its flags"
    for feature in FEATURES:
        if feature.fields:
            yield feature.name, "; ".join(map(_field, feature.fields))


def options() -> Rows:
    yield "option", "in pytest", "effect"
    for each in {each.name: each for each in (*declared(*OPTION_HOLDERS), *OPTIONS)}.values():
        own, pytests = each.spellings("cli"), each.spellings("pytest") if each in OPTIONS else ()
        value = f" {each.option.metavar}" if each.option.metavar else ""
        yield _code([own[0] + value, *own[1:]]) if own else "", _code(pytests), each.option.help


def outcomes() -> Rows:
    yield "outcome", "meaning"
    for outcome in Outcome:
        yield f"**`{outcome}`**" if outcome.fails else f"`{outcome}`", outcome.meaning


def _described(documented: object) -> list[tuple[list[str], str]]:
    lines = re.findall(r"^(\w+(?:, \w+)*): (.*)", inspect.getdoc(documented) or "", re.MULTILINE)
    return [(names.split(", "), meaning) for names, meaning in lines]


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _with_default(name: str, default: object) -> str:
    return name if default is None or default == () else f"{name}={default!r}"


def _field(field: Field) -> str:
    flags = ", ".join((*field.spelling.valued_flags(), *field.spelling.bare_flags()))
    name = _with_default(field.name, field.default or None)
    return f"`{name}` ({flags})" if flags else f"`{name}`"


def _table(make: Callable[[], Rows]) -> str:
    heading, *rows = make()
    rule = "|---" * len(heading) + "|\n"
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in (heading, *rows)]
    return "".join([lines[0], rule, *lines[1:]])


def refreshed(page: str) -> str:
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: found[1] + _table(globals()[found[2]]) + found[3],
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
