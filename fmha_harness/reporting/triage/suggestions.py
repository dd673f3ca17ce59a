"""Writes groups of failures as a file for `rules/`. Text from a report enters it only as string literals."""

from __future__ import annotations

import glob
import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath

from fmha_harness.cases.args import Case
from fmha_harness.reporting.triage.groups import Basis, FailureGroup
from fmha_harness.reporting.triage.run import case_of, compute_cap
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.wording import printable

_HEADER = '''"""Suggested by `fmha-harness rules suggest`. Review each rule before you keep it."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, {names}, rule
'''
_TRAITS_IMPORT = "from fmha_harness.tools.triage.traits import {}\n"


def can_be_rule(group: FailureGroup) -> bool:
    return group.basis in (Basis.CONDITION, Basis.LIST)


def rules_file(groups: Sequence[FailureGroup], taken: Collection[str], results: Sequence[Result] = ()) -> str:
    """`taken` holds the names of the project's rules, which must stay unique.

    `results` are all those of the reports, which a rule must not reach by way of a shared name.
    """
    targets = {(result.kernel, result.device) for result in results}
    shared = [_has_namesake(group, targets) for group in groups]
    has_list = any(not group.atoms for group in groups)
    known = results or [result for group in groups for result in group.failures]
    cases = (case_of(result) for result in known if has_list)
    with_epsilon = {_without_epsilon(case) for case in cases if case and case.epsilon is not None}
    names, bodies = set(taken), []
    for group, by_path in zip(groups, shared, strict=True):
        stem = re.sub(r"[^a-z0-9]+", "_", f"{group.outcome} {_name_words(group)}".lower())[:60].strip("_")
        name = next(n for n in (stem, *(f"{stem}_{i}" for i in range(2, len(names) + 3))) if n not in names)
        names.add(name)
        bodies.append("\n\n" + "\n".join(_rule(group, name, by_path, with_epsilon)) + "\n")
    verdicts = ", ".join(
        sorted([*{_verdict(group) for group in groups}, *(["Kernel"] if any(shared) else [])])
    )
    codes = " ".join(atom.code for group in groups for atom in group.atoms)
    used = [name for name in ("features_in_effect", "features_on") if f" in {name}(case)" in codes]
    used += ["traits"] if any(map(_uses_traits, groups)) else []
    return (
        _HEADER.format(names=verdicts) + _TRAITS_IMPORT.format(", ".join(used)) * bool(used) + "".join(bodies)
    )


def _has_namesake(group: FailureGroup, targets: Collection[tuple[str, str]]) -> bool:
    """Whether another kernel of the same file name ran on such a GPU, as an old build beside a new one."""
    caps = set(map(compute_cap, {result.device for result in group.failures}))
    return any(
        kernel != group.kernel and _pattern(kernel) == _pattern(group.kernel) and compute_cap(device) in caps
        for kernel, device in targets
    )


def _without_epsilon(case: Case) -> str:
    return case._replace(epsilon=None).id


def _name_words(group: FailureGroup) -> str:
    words = " ".join(atom.words for atom in group.atoms) or "listed cases"
    return words.replace(">", "above").replace("<", "below").replace(" a ", " ")


def _verdict(group: FailureGroup) -> str:
    return "Skip" if group.outcome is Outcome.UNSUPPORTED else "XFail"


def _uses_traits(group: FailureGroup) -> bool:
    return any("implied." in atom.code for atom in group.atoms)


def _rule(group: FailureGroup, name: str, by_path: bool, with_epsilon: Collection[str]) -> Iterator[str]:
    verdict = _verdict(group)
    said = printable(group.typical_message)[:1000]
    said = textwrap.shorten(said if len(said) <= 120 else said.partition("; ")[0], 120, placeholder=" ...")
    reason = f"{group.condition if group.atoms else group.outcome}" + (f" ({said})" if said else "")
    arguments = repr(reason) + (f", outcome={group.outcome.value!r}" if verdict == "XFail" else "")
    yield f"@rule(kernels={_pattern(group.kernel)!r})"
    parameters = "case: FmhaArgs | FmhcaArgs, hardware: Device" + (", kernel: Kernel" if by_path else "")
    yield f"def {name}({parameters}) -> {verdict} | None:"
    yield f"    {_docstring(f'{group.headline}.')}"
    if group.atoms:
        yield f"    # {ascii(group.evidence[:300])[1:-1]}"
    if by_path:
        yield f"    if kernel.name != {group.kernel!r}:  # another kernel has the same file name"
        yield "        return None"
    ids: defaultdict[int, set[str]] = defaultdict(set)
    for result in group.failures:
        ids[compute_cap(result.device)].add(result.id)
    if group.atoms:
        yield "    case = case.as_fmha()"
        yield from ["    implied = traits(case)"] if _uses_traits(group) else []
        if not any(atom.code.startswith("hardware.compute_cap ==") for atom in group.atoms):
            yield f"    if hardware.compute_cap not in {tuple(sorted(ids))!r}:  # as seen; 0 is a CPU"
            yield "        return None"
        yield f"    if {' and '.join(atom.code for atom in group.atoms)}:"
    else:
        yield "    listed = {"
        yield from (f"        ({cap}, {id!r})," for cap in sorted(ids) for id in sorted(ids[cap]))
        yield "    }"
        if not any(case and _without_epsilon(case) in with_epsilon for case in map(case_of, group.failures)):
            yield "    case = case._replace(epsilon=None)  # which a rule that was off may add"
        yield "    if (hardware.compute_cap, case.id) in listed:"
    yield f"        return {verdict}({arguments})"
    yield "    return None"


def _pattern(kernel: str) -> str:
    """The file's name, so that the rule holds from any folder and in any checkout."""
    return glob.escape(PurePath(kernel).name or kernel)


def _docstring(text: str) -> str:
    plain = re.fullmatch(r"[\w ,.:=<>()+-]*", text, re.ASCII)
    return f'"""{text}"""' if plain else ascii(text)
