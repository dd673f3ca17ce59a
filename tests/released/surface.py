"""Prints what an installed fmha-harness offers to other programs. 0.1.0/surface.jsonl is from 0.1.0.

Run it in a project. Later releases may add to any table or set here, and to the end of any list.
"""

import contextlib
import dataclasses
import hashlib
import importlib
import inspect
import io
import json
import re
import subprocess
import sys

import fmha_harness
from fmha_harness.cli import main

COMMANDS = (
    *("", "build", "check", "compare", "devices", "init", "merge", "plan", "report", "run", "shrink"),
    *("rules", "rules audit", "rules list", "rules new", "rules suggest"),
)
MODULES = {
    "": " ".join(fmha_harness.__all__),
    ".bundled": "CSRC build",
    ".cases.builders": "BASE_HEAD_DIMS BASE_SEQ_LENS grid",
    ".cases.geometry": "Group Masking flops masking query_length sequence_groups",
    ".devices.catalogue": "ARCHITECTURES CATALOGUE device_with_cap find_device is_architecture is_model",
    ".devices.device": "CPU Device GIB HOST_MEMORY",
    ".dialects": "Completed Outcome Reading masking sequence_groups",
    ".attention.precision.recipes": "PER_TENSOR QUANTIZERS RECIPES Recipe find_recipe with_recipe",
    ".tools.triage.traits": "Traits traits",
}


def as_set(names):
    return dict.fromkeys(sorted(names), True)


def call_shape(function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return {
        "positional": [p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD],
        "keywords": as_set(p.name for p in named),
        "required": " ".join(p.name for p in named if p.default is p.empty),
    }


def describe(value):
    if inspect.isfunction(value):
        return call_shape(value)
    if not inspect.isclass(value) or issubclass(value, Exception):
        return {}
    if hasattr(value, "_fields"):
        return {
            "fields": list(value._fields),
            "defaults": {k: repr(v) for k, v in value._field_defaults.items()},
        }
    owners = [kind for kind in value.__mro__ if kind.__module__.startswith("fmha_harness")]
    members = as_set(name for kind in owners for name in vars(kind) if not name.startswith("_"))
    return {"members": members} | (call_shape(value) if dataclasses.is_dataclass(value) else {})


def names():
    modules = {path: importlib.import_module(f"fmha_harness{path}") for path in MODULES}
    return {
        f"fmha_harness{path}.{name}": describe(getattr(module, name))
        for path, module in modules.items()
        for name in MODULES[path].split()
    }


def options_in(text):
    """Those that open a row of a help text."""
    rows = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
    return as_set(option for row in rows for option in re.findall(r"(?:^|, )(--?[\w-]+)", row))


def commands():
    found = {}
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        found[f"fmha-harness {command}".strip()] = options_in(text.getvalue())
    return found


def plugin():
    def ask(*args):
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *args]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    usage, fixtures = ask("--help"), ask("--fixtures", "tests/sweeps/test_debug.py")
    return {
        "options": as_set(o for o in options_in(usage) if re.search("fmha|dry|disable.rules|mock", o)),
        "ini": as_set(re.findall(r"^  (fmha_\w+) \(", usage, re.MULTILINE)),
        "fixtures": as_set(re.findall(r"^(\w+) .*fmha_harness/", fixtures, re.MULTILINE)),
    }


def builders():
    """A digest of the ids and flags of each list of cases."""
    lists = {name: getattr(fmha_harness, name)() for name in fmha_harness.__all__ if "combinations" in name}
    return {
        name: hashlib.sha256(repr([(case.id, case.to_flags()) for case in cases]).encode()).hexdigest()[:16]
        for name, cases in lists.items()
    }


if __name__ == "__main__":
    surface = {"names": names(), "commands": commands(), "plugin": plugin(), "builders": builders()}
    for part, table in surface.items():
        for name, value in table.items():
            print(json.dumps({f"{part}: {name}": value}))
