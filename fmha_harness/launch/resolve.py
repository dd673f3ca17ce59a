"""Turns a kernel's name into a kernel."""

import os
from pathlib import Path

from fmha_harness.launch.binary import BinaryKernel
from fmha_harness.launch.kernel import Host, Kernel

DEFAULT_KERNEL = "bin/fmha.exe"


def resolve(name: str, base: Path, host: Host, *, dry_run: bool) -> Kernel:
    """A relative path in `name` is taken from `base`."""
    path = Path(os.path.abspath(base / os.path.expanduser(name)))
    return BinaryKernel(name, path, host, dry_run=dry_run)
