"""pytest loads this in every project. It acts only when one of our options is followed by a space and a path.

pytest looks for the project before it knows a plugin's options. It takes the path in
`--fmha-kernel /opt/fmha.exe` for a test's, and so settles on the wrong root, ini file and conftest.py.
We start it again, with an `=`.
"""

import os
from collections.abc import Sequence

import pytest

_JOINED = pytest.StashKey[list[str]]()


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    given = list(map(str, early_config.invocation_params.args))
    if (joined := _join_paths(given)) != given:
        early_config.stash[_JOINED] = joined
        early_config.known_args_namespace.noconftest = True
        args.clear()


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if _JOINED not in config.stash:
        return None
    return pytest.main(config.stash[_JOINED], list(config.invocation_params.plugins or ()))


def _join_paths(args: Sequence[str]) -> list[str]:
    joined: list[str] = []
    for arg in args:
        if joined and joined[-1].startswith("--fmha-") and os.path.exists(arg) and _takes_value(joined[-1]):
            joined[-1] += f"={arg}"
        else:
            joined.append(arg)
    return joined


def _takes_value(spelling: str) -> bool:
    from fmha_harness.running.options import declared
    from fmha_harness.running.settings import CaseOptions, Settings

    return any(
        each.option.metavar and spelling in each.spellings("pytest")
        for each in declared(Settings, CaseOptions)
    )
