"""Text for messages."""

import re
import textwrap

_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")


def counted(number: int, noun: str) -> str:
    """As in `1 case` and `2 launches`."""
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def shortened(text: str, width: int = 200) -> str:
    """Cut between words, since a number that is cut short would read as another."""
    return textwrap.shorten(text, width, placeholder=" ...")


def printable(text: str) -> str:
    """Without colour codes, control characters and surrogates, which drive terminals or break encoders."""
    return _CONTROL.sub("", text.encode(errors="backslashreplace").decode())
