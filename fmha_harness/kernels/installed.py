"""What pip has installed, as its records tell. They hold a digest of each file."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from functools import cache
from pathlib import Path

_OF_THIS_MACHINE = re.compile(rb"^(?:\.\.|/|[^,\n]*(?:\.pyc|\.pth|direct_url\.json),).*\n", re.MULTILINE)


def installed_digest() -> str:
    """Changes with any package's content, even under one version."""
    return hashlib.sha256(b"".join(sorted(_records().values()))).hexdigest()[:16]


@cache
def is_installed(file: Path) -> bool:
    return any(
        b"\n%s," % os.fsencode(file.relative_to(folder)) in listing
        for folder, listing in _records().items()
        if file.is_relative_to(folder)
    )


@cache
def _records() -> dict[Path, bytes]:
    listings = {}
    for folder in {Path(entry).resolve() for entry in sys.path}:
        records = b"\n".join(record.read_bytes() for record in sorted(folder.glob("*.dist-info/RECORD")))
        if records:
            listings[folder] = b"\n" + _OF_THIS_MACHINE.sub(b"", records)
    return listings
