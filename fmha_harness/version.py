"""The installed release."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version


@cache
def harness_version() -> str:
    try:
        return version("fmha-harness")
    except PackageNotFoundError:
        return "unknown"
