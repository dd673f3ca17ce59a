"""The plugin's command-line options, ini keys and markers."""

from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

import pytest

from fmha_harness.kernels.python.options import SIMULATOR
from fmha_harness.project import project_around
from fmha_harness.running.options import declared, read_count, read_options
from fmha_harness.running.settings import CaseOptions, Settings, case_fields

OPTIONS = declared(Settings, CaseOptions)
AUDIT_ACCEPT = "fmha_audit_accept"
MARKERS = {
    "debug": "four quick tests that show the set-up works",
    "smoke": "every feature of the binary, in seconds",
    "fmha": "the nine self-attention sweeps",
    "fmhca": "the cross-attention sweep",
    "bench": "shapes for timing; each launch gets a GPU to itself",
}
_NVIDIAS = {"--dryrun", "--disable_rules"}
"""NVIDIA's conftest.py declares these too, and a user may have kept it."""


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("fmha", "fused attention kernels")
    common = {*_NVIDIAS, "--dry-run"}  # a suite that a kernel's tests have joined may have its own
    taken = common.difference(parser.parse_known_and_unknown_args(list(common))[1])
    for each in OPTIONS:
        group.addoption(
            *(name for name in each.spellings("pytest") if name not in taken), **each.keywords("pytest")
        )
    _ignore_second_declarations(parser)
    parser.addini(
        AUDIT_ACCEPT, "rules that `fmha-harness rules audit` does not hold against you", type="args"
    )
    parser.addini("fmha_min_executed", "the default of --fmha-min-executed", default="")


def _ignore_second_declarations(parser: Any) -> None:
    """A conftest.py that is loaded after us would end in argparse's traceback. Its fixtures can read ours."""
    declare = parser.addoption

    def addoption(*spellings: str, **keywords: Any) -> None:
        if "--dry-run" in spellings:  # a suite's own, which keeps its value under another spelling
            others = [
                spelling for spelling in spellings if spelling != "--dry-run" and spelling not in _NVIDIAS
            ]
            declare(*others or ["--suite-dry-run"], **{"dest": "dry_run", **keywords})
        elif _NVIDIAS.isdisjoint(spellings):
            declare(*spellings, **keywords)

    parser.addoption = addoption


def read_settings(config: pytest.Config) -> Settings:
    given, cwd = (
        {each.name: config.getoption(each.dest("pytest")) for each in OPTIONS},
        config.invocation_params.dir,
    )
    fields = case_fields(**read_options(CaseOptions, given, cwd))
    return Settings(
        root=_root(config),
        cwd=cwd,
        fields=fields,
        simulate=given["device"] == SIMULATOR,
        **read_options(Settings, given, cwd),
    )


def _root(config: pytest.Config) -> Path:
    """Without an ini file, pytest's root may lie within the project. In a large repository it lies above."""
    if project_around([config.rootpath]) == config.rootpath:
        return config.rootpath
    found = project_around(config.invocation_params.dir / str(arg) for arg in config.args)
    return found if found and (found / "rules").is_dir() else config.rootpath


def project_min_executed(config: pytest.Config) -> int | None:
    text = str(config.getini("fmha_min_executed"))
    try:
        return read_count(text) if text else None
    except ArgumentTypeError as error:
        raise pytest.UsageError(f"fmha_min_executed in {config.inipath}: {error}") from None
