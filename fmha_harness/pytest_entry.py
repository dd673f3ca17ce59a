"""pytest loads this everywhere. It brings in the plugin, but only for one of our projects or options.

pytest looks for the project before it knows a plugin's options. It takes the path in
`--fmha-kernel /opt/fmha.exe` for a test's, and so settles on the wrong root, ini file and conftest.py.
We start it again, with an `=`.
"""

import os
import sys
from collections.abc import Generator, Sequence

import pytest

from fmha_harness.project import project_around

_PLUGIN = "fmha_harness.plugin"
_JOINED = pytest.StashKey[list[str]]()


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str]
) -> Generator[None, None, None]:
    given = list(map(str, early_config.invocation_params.args))
    if (joined := _join_paths(given)) != given:
        early_config.stash[_JOINED] = joined
        early_config.known_args_namespace.noconftest = True
        args.clear()
    yield
    if _JOINED not in early_config.stash and _wants_plugin(early_config, args):
        early_config.pluginmanager.import_plugin(_PLUGIN)


def _wants_plugin(config: pytest.Config, args: Sequence[str]) -> bool:
    """`init --kernel` writes no conftest.py, since its files may join a suite that has one."""
    if config.pluginmanager.has_plugin(_PLUGIN) or any(str(arg).startswith("--fmha-") for arg in args):
        return True
    here = config.invocation_params.dir
    paths = (here / str(arg).partition("::")[0] for arg in config.known_args_namespace.file_or_dir)
    named = [path for path in paths if os.path.exists(path)]
    return bool(project_around(named or [here, *(config.rootpath / p for p in config.getini("testpaths"))]))


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Module, name: str, obj: object) -> None:
    """Without the plugin a sweep would be passed over in silence."""
    sweeps = sys.modules.get("fmha_harness.running.sweep")
    is_sweep = sweeps and isinstance(obj, sweeps.Sweep) and collector.funcnamefilter(name)
    if is_sweep and not collector.config.pluginmanager.has_plugin(_PLUGIN):
        raise collector.CollectError(
            f"{name} is a Sweep, which needs fmha-harness's plugin: give pytest `-p {_PLUGIN}`, or put "
            f'pytest_plugins = ["{_PLUGIN}"] in the topmost conftest.py'
        )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if _JOINED not in config.stash:
        return None
    return pytest.main(config.stash[_JOINED], list(config.invocation_params.plugins or ()))


def _join_paths(args: Sequence[str]) -> list[str]:
    joined: list[str] = []
    for arg in args:
        option = joined[-1] if joined else ""
        # The report exists by the time that xdist's workers read these arguments.
        is_path = os.path.exists(arg) or (option in ("--fmha-report", "--fmha-resume") and arg[:1] != "-")
        if option.startswith("--fmha-") and is_path and _takes_value(option):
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
