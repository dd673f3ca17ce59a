"""Puts the page together. A report's text enters it only as JSON, and no other script may run."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from fmha_harness.errors import SetupError
from fmha_harness.replacing import replace_file

_OPENING = b"<!DOCTYPE html>\n<!-- fmha-harness report -->"
_SCRIPTS = ("dom.js", "charts.js", "failures.js", "tables.js", "main.js")


def require_free(path: Path) -> None:
    """An earlier page may be replaced, but no other file."""
    if path.is_dir():
        raise SetupError(f"{path} is a folder; name a file, such as {path / 'report.html'}")
    if path.is_file():
        with path.open("rb") as existing:
            if not _OPENING.startswith(existing.read(len(_OPENING))):
                raise SetupError(
                    f"{path} exists and is not a page that this command wrote; name another file"
                )


def write_page(path: Path, data: dict[str, Any]) -> None:
    style, script = _asset("style.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    page = Template(_asset("page.html")).substitute(
        style=style,
        script=script,
        style_hash=_digest(style),
        script_hash=_digest(script),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    try:
        replace_file(path, [page.encode()])
    except OSError as error:
        raise SetupError(f"{path} can't be written ({error.strerror}); name another file") from None


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
