"""Orders of axes, and the code that goes from one to another.

A pattern is written as `b s hd`: b is the batch or the page, s the sequence or the place in a page, t the
packed tokens. Letters that stand together are one axis, and a letter that is left out has the size 1.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

_WORDS = {"b": "batch", "h": "heads", "s": "seq", "t": "tokens", "d": "dim", "k": "keys", "1": "1"}
_CACHE_WORDS = _WORDS | {"b": "pages", "s": "page_size"}


def described(pattern: str, *, paged: bool = False) -> str:
    words = _CACHE_WORDS if paged else _WORDS
    return f"[{', '.join(' * '.join(map(words.__getitem__, axis)) for axis in pattern.split())}]"


def shape_of(pattern: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[letter] for letter in axis) for axis in pattern.split())


def to_theirs(code: str, ours: str, pattern: str, *, copy: bool = False) -> str:
    """`ours` is one of the contract's orders, such as `bshd`."""
    letters = pattern.replace(" ", "")
    if len(letters) < len(ours):
        index = [":" if letter in letters else "0" for letter in ours]
        code += f"[{', '.join(index).rstrip(', :')}]"
    moved = _permutation("".join(letter for letter in ours if letter in letters), letters)
    code += moved
    for at, axis in enumerate(pattern.split()):
        code += f".flatten({at}, {at + 1})" if len(axis) > 1 else ""
    return code + (".contiguous()" if copy and bool(moved) else "")


def to_ours(code: str, pattern: str, ours: str, sizes: Mapping[str, str]) -> str:
    letters = pattern.replace(" ", "")
    for at, axis in reversed(list(enumerate(pattern.split()))):
        if len(axis) > 1:
            code += f".unflatten({at}, ({', '.join(sizes[letter] for letter in axis)}))"
    code += _permutation(letters, "".join(letter for letter in ours if letter in letters))
    return code + "".join(f".unsqueeze({at})" for at, letter in enumerate(ours) if letter not in letters)


def _permutation(before: str, after: str) -> str:
    order = [before.index(letter) for letter in after]
    moved = [at for at, source in enumerate(order) if at != source]
    if len(moved) == 2:
        return f".transpose({moved[0]}, {moved[1]})"
    return f".permute({', '.join(map(str, order))})" if moved else ""
