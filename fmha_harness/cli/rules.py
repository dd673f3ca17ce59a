"""List the project's rules, audit them, start a new one, or suggest some from a report."""

import argparse
import os
import shlex
from collections import Counter
from pathlib import Path

import fmha_harness
from fmha_harness.cli._confirm import add_confirm_options, confirmed_groups
from fmha_harness.cli._scope import add_scope_options, read_scope, survey, tell, whole_project
from fmha_harness.errors import HarnessError
from fmha_harness.filters.discovery import load_rules
from fmha_harness.filters.waivers.file import read_waivers
from fmha_harness.kernels.kernel import BUILD_GATES
from fmha_harness.planning.audit import audit
from fmha_harness.project import current_root, rules_folder, waiver_file
from fmha_harness.reporting.triage.run import case_of, read_runs
from fmha_harness.reporting.triage.suggestions import can_be_rule, rules_file
from fmha_harness.results.text import table
from fmha_harness.templates.rule import write_rule
from fmha_harness.wording import counted

_CONFIRMING_LAUNCHES = 200


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_list, waivers=None)
    actions = parser.add_subparsers(metavar="ACTION")

    def add(name: str, action: object) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.set_defaults(action=action)
        return command

    add("list", _list).add_argument("--waivers", metavar="FILE", type=Path, help="in place of waivers.toml")
    add_scope_options(add("audit", _audit), default_gates="all")
    add("new", _new).add_argument("name", metavar="NAME", help="in lower case, such as no_odd_heads")
    suggest = add("suggest", _suggest)
    add_confirm_options(suggest, budget=_CONFIRMING_LAUNCHES)
    suggest.add_argument(
        "reports",
        metavar="REPORT",
        nargs="+",
        type=Path,
        help="JSON Lines, best from a run with the rules off",
    )


def execute(args: argparse.Namespace) -> int:
    code: int = args.action(args)
    return code


def _list(args: argparse.Namespace) -> int:
    """List the rules and the waivers (the default)."""
    root = current_root()
    folder, file = rules_folder(root), args.waivers or waiver_file(root)
    waivers = [
        (w.name, type(w.verdict).__name__.lower(), f"{w.expires}{' (expired)' * w.expired}", w.verdict.reason)
        for w in (read_waivers(file) if file else ())
    ]
    rows = [
        (
            rule.name,
            Path(rule.location).name,
            f"kernels {' '.join(rule.kernels)}" if rule.kernels else "where listed",
            (rule.__doc__ or "").partition("\n")[0],
        )
        for rule in load_rules(folder)
    ]
    print(f"{counted(len(rows), 'rule')} in {folder}")
    print(*table(["rule", "file", "applies", "what it does"], rows), sep="\n")
    if waivers:
        print("", *table(["waiver", "action", "expires", "reason"], waivers), sep="\n")
    return 0


def _audit(args: argparse.Namespace) -> int:
    """Find idle and shadowed rules, expired waivers and untested features."""
    whole = whole_project(BUILD_GATES)
    scope = read_scope(args, whole)
    found = audit(scope, survey)
    tell(found.notices)
    is_part = scope.paths or scope.marks or scope.gates < whole.gates or whole.gpus.keys() - scope.gpus.keys()
    if found.findings and is_part:
        tell(["only some sweeps, GPUs or build gates were chosen; an idle rule may matter to the others"])
    print(
        *table(["rule", "where", "finding"], found.findings) if found.findings else ["No findings."], sep="\n"
    )
    if found.accepted:
        print(f"Accepted by fmha_audit_accept: {', '.join(finding.rule for finding in found.accepted)}")
    print("\nFeatures that no verified case exercises:")
    for where, names in (("in no sweep", found.in_no_sweep), *found.unexercised.items()):
        print(f"  {where}: {' '.join(names) or '-'}")
    return 1 if found.findings else 0


def _new(args: argparse.Namespace) -> int:
    """Write a working rule and its test."""
    root = current_root()
    if rules_folder(root) != root / "rules":
        raise HarnessError(
            "there is no project with a rules/ folder here; make one with `fmha-harness init DIR`"
        )
    rule, test = map(os.path.relpath, write_rule(root, args.name, fmha_harness.__all__))
    print(f"Wrote {rule} and {test}. Edit both, then:\n  pytest {shlex.quote(test)} && fmha-harness plan")
    return 0


def _suggest(args: argparse.Namespace) -> int:
    """Print rules for a report's failures, as a file to review and save in rules/."""
    runs = read_runs(args.reports)
    tell(notice for run in runs for notice in run.notices)
    results = [result for run in runs for result in run.results]
    groups = confirmed_groups(runs, results, [case_of(result) for result in results], args)
    tell(f"{g.outcome} in {g.kernel}: {g.condition}: {g.evidence}" for g in groups if g.atoms)
    hints = Counter(result.hint for result in results if result.hint and result.outcome.fails)
    tell(f"{counted(count, 'failure')} may need no rule: {hint}" for hint, count in hints.items())
    tell(f"no rule for {g.outcome} in {g.kernel}: {g.headline}" for g in groups if not can_be_rule(g))
    if not groups:
        tell(["there is no failure, so there is no rule to suggest"])
    if chosen := [group for group in groups if can_be_rule(group)]:
        taken = [rule.name for rule in load_rules(rules_folder(current_root()))]
        print(rules_file(chosen, taken, results), end="")
    return 0
