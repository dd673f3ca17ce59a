"""Module paths of earlier releases. Importing one gives the module that has taken its place."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "build": "bundled",
    "cases.meaning": "cases.geometry",
    "engine": "filters",
    "harness": "api.harness",
    "launch": "kernels",
    "outcome": "results.outcome",
    "precision": "attention.precision",
    "report": "results",
    "runner": "running.runner",
    "settings": "running.settings",
    "sweep": "running.sweep",
    "triage": "tools.triage",
}
"""A package's modules moved with it."""


def _new_name(name: str) -> str | None:
    for old, new in MOVED.items():
        if f"{name}.".startswith(f"{__package__}.{old}."):
            return name.replace(f".{old}", f".{new}", 1)
    return None


class _Redirect:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _new_name(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(str(_new_name(module.__name__)))


def install() -> None:
    sys.meta_path.insert(0, _Redirect())
