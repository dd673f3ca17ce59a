"""What pip has installed, as its records tell. They hold a digest of each file."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

_OF_THIS_MACHINE = (".pyc", ".pth", "direct_url.json", ".dist-info/RECORD")


class Installed:
    def __init__(self) -> None:
        self.files: set[str] = set()
        self.edited: set[Path] = set()
        """Those that are newer than their record, which then no longer describes them."""
        rows = []
        for folder in {os.path.realpath(entry) for entry in sys.path}:
            for record in Path(folder).glob("*.dist-info/RECORD"):
                written = record.stat().st_mtime
                for row in os.fsdecode(record.read_bytes()).splitlines():
                    if (name := row.rsplit(",", 2)[0]).endswith(_OF_THIS_MACHINE) or name.startswith(
                        ("..", "/")
                    ):
                        continue
                    rows.append(row)
                    self.files.add(file := f"{folder}/{name}")
                    with suppress(OSError):
                        if int(os.stat(file).st_mtime) > written:
                            self.edited.add(Path(file))
        self.digest = hashlib.sha256(os.fsencode("\n".join(sorted(rows)))).hexdigest()
