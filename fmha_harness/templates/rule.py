"""Writes a new rule and its test into a project."""

import keyword
import re
from collections.abc import Collection
from pathlib import Path

from fmha_harness.errors import HarnessError
from fmha_harness.filters.discovery import load_rules

_RULE = '''\
"""A rule that applies by itself. Without `@rule`, it would apply only where a sweep lists it."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Skip, rule


@rule(kernels="*")
def {name}(case: FmhaArgs | FmhcaArgs, device: Device) -> Skip | None:
    """Skips heads above 1024 on sm89. Put your own limit here and in the test."""
    if device.compute_cap == 89 and case.head_dim > 1024:
        return Skip("sm89 has no kernel for d above 1024")
    return None
'''
_TEST = """\
import pytest

from fmha_harness import FmhaArgs, Skip
from fmha_harness.devices.catalogue import find_device
from rules import {name}


@pytest.mark.parametrize(
    ("gpu", "case", "skipped"),
    [
        ("sm89", FmhaArgs(head_dim=1025), True),
        ("sm89", FmhaArgs(head_dim=1024), False),
        ("sm90", FmhaArgs(head_dim=1025), False),
    ],
)
def test_{name}(gpu, case, skipped):
    assert isinstance({name}(case, find_device(gpu)), Skip) == skipped
"""
_TAKEN = {"pytest", "find_device", "isinstance", "gpu", "case", "skipped"}


def write_rule(root: Path, name: str, public: Collection[str] = ()) -> list[Path]:
    """Returns the rule's file and the test's. It writes neither if a file or a name would be lost."""
    usable = re.fullmatch(r"(?!test|conftest)[a-z][a-z0-9_]{0,79}", name) and not keyword.iskeyword(name)
    if not usable:
        raise HarnessError(
            f"{name[:80]!r} can't name a rule; use up to 80 lower-case letters, digits and underscores, "
            "as in no_odd_heads, and don't start with `test`"
        )
    if name in _TAKEN or name in public or name in (rule.name for rule in load_rules(root / "rules")):
        raise HarnessError(f"the name {name} is taken; choose another")
    files = {root / "rules" / f"{name}.py": _RULE, root / "tests" / f"test_rule_{name}.py": _TEST}
    for path in files:
        if path.exists() or path.is_symlink():
            raise HarnessError(f"{path} exists, so nothing was written; choose another name")
    for path, template in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(template.format(name=name))
    return list(files)
