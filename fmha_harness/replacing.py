"""Replaces a file in one step, so that a full disk or a kill leaves the old one whole."""

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path


def replace_file(path: Path, pieces: Iterable[bytes]) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device holds nothing to lose
        with path.open("wb") as stream:
            stream.writelines(pieces)
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".fmha-{uuid.uuid4().hex[:12]}")
    try:
        with draft.open("xb") as file:
            file.writelines(pieces)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
