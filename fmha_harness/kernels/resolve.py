"""Turns a kernel's name into a kernel."""

import os
import sys
from pathlib import Path

from fmha_harness.errors import SetupError, suggest
from fmha_harness.kernels.binaries.binary import BinaryKernel
from fmha_harness.kernels.binaries.dialect_file import find_dialect
from fmha_harness.kernels.binaries.dialect_kernel import DialectKernel
from fmha_harness.kernels.kernel import Host, Kernel
from fmha_harness.kernels.names import absolute, adapter_names, adapter_target, is_library
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.warm import WarmKernel
from fmha_harness.project import current_root

DEFAULT_KERNEL = "bin/fmha.exe"


def resolve(name: str, base: Path, host: Host, *, dry_run: bool, options: RunOptions) -> Kernel:
    """A relative path in `name` is taken from `base`."""
    require_python(name, base, options)
    if is_for_oracle(name, base):
        return WarmKernel(name, base, host, dry_run=dry_run, options=options)
    path = absolute(name, base)
    if dialect := find_dialect(path.name, (base, current_root())):
        return DialectKernel(name, path, host, dry_run=dry_run, dialect=dialect)
    return BinaryKernel(name, path, host, dry_run=dry_run)


def require_python(name: str, base: Path, options: RunOptions) -> None:
    """For the options that only a Python kernel takes."""
    asked = "--isolate" if options.isolate else "--device sim" if options.simulate else None
    if asked and (is_library(name) or not is_for_oracle(name, base)):
        raise SetupError(f"{asked} is for Python kernels, and {name} is none; leave it out")
    if options.isolate and sys.platform != "linux":
        raise SetupError("--isolate needs Linux; leave it out")


def is_for_oracle(name: str, base: Path) -> bool:
    """Whether the name is of a Python kernel or a library, and not of an executable."""
    path, bare = absolute(name, base), not {"/", "."}.intersection(name)
    if is_library(name):
        return True
    if path.suffix == ".py" and not (path.is_file() and os.access(path, os.X_OK)):
        raise SetupError(f"name the function too, as in {name}:attention")
    if path.is_file():
        return False
    if ":" in path.name or (bare and adapter_target(name)):
        return True
    if bare and not path.exists():
        raise SetupError(f"{name!r} is neither a file nor an adapter; {suggest(name, adapter_names())}")
    return False
