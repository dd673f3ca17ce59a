"""Says in sentences how coverage has changed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from fmha_harness.planning.plan import STOPPED, Ruling, Rulings, launched
from fmha_harness.planning.planfile import Launches, StoredGpuPlan
from fmha_harness.wording import counted

_ABSENT = Launches(0, "")


def changes(gpu: str, old: StoredGpuPlan, new: StoredGpuPlan) -> list[str]:
    head_dims: defaultdict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for kind in sorted({*old.kinds, *new.kinds}):
        for count, what in _moves(old.kinds.get(kind, Counter()), new.kinds.get(kind, Counter())):
            head_dims[kind.precision, what].append((kind.head_dim, count))
    lines = []
    for (precision, what), moved in head_dims.items():
        total, sizes = sum(count for _, count in moved), ", ".join(str(size) for size, _ in moved)
        what = what.format(s="s" if total == 1 else "", are="is" if total == 1 else "are")
        lines.append(f"{gpu}: {counted(total, f'{precision} case')} with d = {sizes} {what}")
    explained = bool(lines)
    for sweep in sorted({*old.sweeps, *new.sweeps}):
        before, after = old.sweeps.get(sweep, _ABSENT), new.sweeps.get(sweep, _ABSENT)
        if before.run == after.run and before.digest != after.digest:
            lines.append(
                f"{gpu}: {sweep} still runs {after.run} cases, but their flags or expectations differ"
            )
        elif before.run != after.run and not explained:
            lines.append(f"{gpu}: {sweep} runs {counted(after.run, 'case')}, not {before.run}")
    return lines


def _moves(old: Rulings, new: Rulings) -> Iterator[tuple[int, str]]:
    """Counts, each with a predicate in which `{s}` and `{are}` await the number of its subject."""
    lost, gained, change = old - new, new - old, launched(new) - launched(old)
    stopping, freeing = _names(gained, stopped=True), _names(lost, stopped=True)
    grown = new.total() - old.total()
    if change < 0:
        causes = [stopping, "removed from the sweeps" if grown < 0 else ""]
        yield -change, f"no longer run{{s}}: {', '.join(filter(None, causes))}"
    elif change > 0:
        causes = [freeing and f"no longer stopped by {freeing}", "added to the sweeps" if grown > 0 else ""]
        yield change, f"now run{{s}}: {', '.join(filter(None, causes))}"
    elif stopping and freeing:
        yield gained.total() - launched(gained), f"{{are}} now stopped by {stopping}, not by {freeing}"
    elif stopping:
        yield grown, f"{{are}} new, but stopped by {stopping}"
    elif freeing:
        yield -grown, f"that {freeing} stopped {{are}} gone from the sweeps"
    if recast := min(launched(lost), launched(gained)):
        yield (
            recast,
            f"still run{{s}}, but {_names(gained, stopped=False)}, not {_names(lost, stopped=False)}",
        )


def _names(rulings: Rulings, *, stopped: bool) -> str:
    names = sorted(_name(ruling) for ruling in rulings if (ruling.effect in STOPPED) == stopped)
    return ", ".join(names).replace("{", "{{").replace("}", "}}")


def _name(ruling: Ruling) -> str:
    return {
        "run": "verified",
        "unverified": "with the checks off",
        "xfail": f"expected to fail by {ruling.rule}",
        "mock": f"{ruling.rule} (a mock)",
    }.get(ruling.effect, ruling.rule)
