"""List the project's rules."""

import argparse
from pathlib import Path

from fmha_harness.engine.discovery import load_rules
from fmha_harness.project import current_root, rules_folder
from fmha_harness.report.text import table


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def execute(args: argparse.Namespace) -> int:
    folder = rules_folder(current_root())
    rows = [
        (
            rule.name,
            Path(rule.location).name,
            f"kernels {' '.join(rule.kernels)}" if rule.kernels else "where listed",
            (rule.__doc__ or "").partition("\n")[0],
        )
        for rule in load_rules(folder)
    ]
    print(
        f"{len(rows)} rules in {folder}", *table(["rule", "file", "applies", "what it does"], rows), sep="\n"
    )
    return 0
