"""Each rule's verdict on one case."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator

from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.errors import CaseError
from fmha_harness.filters.decision import Question, RuleStep, decide, hear_all
from fmha_harness.planning.plan import ruling_of
from fmha_harness.planning.scope import Scope
from fmha_harness.planning.survey import PlannedCase, Survey
from fmha_harness.results import text
from fmha_harness.running.runner import Runner
from fmha_harness.wording import printable


def explain(wanted: str, scope: Scope, survey: Survey) -> list[str]:
    """`wanted` is a case's id, its flags, or a test's id."""
    wanted = wanted.strip()
    readings, complaint = _read(wanted)
    found: list[PlannedCase] = []

    def look(planned: PlannedCase) -> None:
        named = wanted == planned.name or (
            wanted.endswith(f"{planned.name}]") and planned.test.endswith(wanted)
        )
        if named or planned.case in readings or planned.decision.case in readings:
            found.append(planned)

    runner = survey(scope, look).runner
    if not found and not readings:
        raise CaseError(f"no test has that id, and it is no case: {complaint}")
    lines: list[str] = []
    for gpu in scope.gpus:
        # Sweeps often share their rules, and then one table serves them all.
        alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for planned in (planned for planned in found if gpu in planned.gpus):
            alike[tuple(_verdicts(planned.question(gpu), runner, scope))].append(f"{planned.test} on {gpu}")
        for verdicts, tests in alike.items():
            lines += [*tests, *verdicts, ""]
        if not found:
            lines += _outside_sweeps(readings[0], gpu, runner, scope)
    return [printable(line) for line in lines[:-1]]


def _read(wanted: str) -> tuple[list[Case], str]:
    """Flags can suit either binary, so there may be two readings. With none, the text says why."""
    try:
        words = shlex.split(wanted)
    except ValueError as error:
        return [], str(error)
    flags = words[next((at for at, word in enumerate(words) if word.startswith("-")), len(words)) :]
    readings: list[Case] = []
    complaints = []
    for kind in (FmhaArgs, FmhcaArgs):
        try:
            readings.append(kind.from_flags(flags) if flags else kind.from_id(wanted))
        except CaseError as error:
            complaints.append(str(error))
    readings.sort(key=lambda case: len(case.extra_flags))
    return readings, "".join(complaints[:1])


def _verdicts(question: Question, runner: Runner, scope: Scope) -> Iterator[str]:
    decision, reached = decide(*question), True
    rows = []
    for _, steps in hear_all(question):
        for step in steps:
            rows.append(_row(step) if reached else _row(step, unreached=True))
        reached = reached and not any(step.effect in ("skip", "error") for step in steps)
    yield from text.table(["rule", "verdict", "reason"], rows)
    effect, rule = ruling_of(decision)
    if decision.stop:
        yield f"=> {'skipped by' if effect == 'skip' else 'an error in'} {rule}: {decision.stop.reason}"
    elif effect == "mock":
        yield f"=> mocked by {rule}"
    else:
        manner = {"xfail": f", and must fail as {rule} says", "unverified": " with the checks off"}.get(
            effect, ""
        )
        command = runner.command(decision.case, question.context["kernel"])
        yield f"=> runs{manner}: {text.command_line(command, scope.cwd)}"


def _row(step: RuleStep, *, unreached: bool = False) -> tuple[str, str, str]:
    if step.effect == "none":
        return step.rule, "(not reached)" if unreached else "no opinion", ""
    return step.rule, f"(not reached; would {step.effect})" if unreached else step.effect, step.reason


def _outside_sweeps(case: Case, gpu: str, runner: Runner, scope: Scope) -> list[str]:
    kernel = runner.kernel("bin/fmhca.exe") if isinstance(case, FmhcaArgs) else runner.kernel()
    [question] = runner.questions(case, [], kernel, [scope.gpus[gpu]])
    listable = [rule for rule in runner.project_rules if not rule.kernels]
    steps = [step for rule in listable for step in decide(case, [rule], *question[2:]).steps]
    return [
        f"No sweep has {case.id}. On {gpu}, these rules apply by themselves:",
        *_verdicts(question, runner, scope),
        "",
        "These would apply if a sweep listed them:",
        *text.table(["rule", "verdict", "reason"], map(_row, steps)),
        "",
    ]
