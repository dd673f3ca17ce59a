"""The names of kernels that the oracle checks. Recognising one imports nothing."""

import os
import pkgutil
from importlib.metadata import entry_points
from pathlib import Path

ENTRY_POINT_GROUP = "fmha_harness.kernels"
_ADAPTERS = [str(Path(__file__).parents[1] / "adapters")]


def adapter_names() -> list[str]:
    own = [info.name.replace("_", "-") for info in pkgutil.iter_modules(_ADAPTERS)]
    return [name for name in own if not name.startswith("-")] + sorted(
        entry_points(group=ENTRY_POINT_GROUP).names
    )


def adapter_target(name: str) -> str | None:
    """`module:function` for an adapter's name.

    `torch-sdpa` is `attention` in our adapters/torch_sdpa.py, and `torch-sdpa-math` is `math` there.
    """
    for point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        return point.value
    for info in sorted(pkgutil.iter_modules(_ADAPTERS), key=lambda info: -len(info.name)):
        stem = info.name.replace("_", "-")
        if name == stem or name.startswith(f"{stem}-"):
            function = name[len(stem) + 1 :].replace("-", "_") or "attention"
            return f"fmha_harness.adapters.{info.name}:{function}"
    return None


def is_library(name: str) -> bool:
    return bool({".so", ".dylib"}.intersection(Path(name).suffixes)) and ":" not in Path(name).name


def absolute(name: str, base: Path) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(name)))
