"""Remembers which files in a bin folder a build made, so that no other is ever overwritten."""

import hashlib
import json
import os
from pathlib import Path


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Ledger:
    """For each file name, the content hashes that we installed under it, and the recipe behind each."""

    def __init__(self, bin_dir: Path) -> None:
        self._bin_dir = bin_dir
        self._path = bin_dir / ".built.json"
        try:
            stored = json.loads(self._path.read_text())
            self._made: dict[str, dict[str, str]] = {name: dict(made) for name, made in stored.items()}
        except (FileNotFoundError, ValueError, TypeError, AttributeError):
            self._made = {}

    def _recipe(self, name: str) -> str | None:
        path = self._bin_dir / name
        if path.is_symlink() or not path.is_file() or name not in self._made:
            return None
        return self._made[name].get(_digest(path))

    def is_foreign(self, name: str) -> bool:
        return os.path.lexists(self._bin_dir / name) and self._recipe(name) is None

    def is_current(self, name: str, recipe: str) -> bool:
        return self._recipe(name) == recipe

    def install(self, name: str, built: Path) -> bool:
        """Move `built`, whose file name is its recipe, into place. False if a foreign file is there."""
        if self.is_foreign(name):
            built.unlink()
            return False
        # Recorded first and beside the old entry, so that a build killed between the two renames still
        # knows whichever file it finds.
        target = self._bin_dir / name
        made = {_digest(target): self._recipe(name) or ""} if target.exists() else {}
        self._made[name] = {**made, _digest(built): built.name}
        draft = self._path.with_suffix(".tmp")
        draft.write_text(json.dumps(self._made, indent=1))
        draft.replace(self._path)
        built.replace(target)
        return True
