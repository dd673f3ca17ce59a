"""The kinds of field that a case has, and how each is checked and spelt in flags and in ids."""

from __future__ import annotations

import hashlib
import math
import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fmha_harness.errors import suggest

MAX_INT = 2**31 - 1
"""The binaries read integers into 32 bits."""

Reader = Callable[[str], Any]


class Spelling(ABC):
    """`check` and the readers raise ValueError with the reason; the caller adds the field's name."""

    @abstractmethod
    def check(self, value: Any) -> Any:
        """The value in its canonical type."""

    @abstractmethod
    def render(self, value: Any) -> list[str]:
        """The flags for a value."""

    @abstractmethod
    def token(self, value: Any) -> str:
        """The part of an id for a value. It holds no dash."""

    @abstractmethod
    def read_token(self, token: str) -> Any:
        """The inverse of `token`."""

    def bare_flags(self) -> Mapping[str, Any]:
        """The flags that take no argument, with the value that each sets."""
        return {}

    def valued_flags(self) -> Mapping[str, Reader]:
        """The flags that take an argument, with the reader of each."""
        return {}


class Switch(Spelling):
    """True gives the flag. The id names the value that is not the default."""

    def __init__(self, flags: str, token: str, *, token_means: bool = True) -> None:
        self._flags = flags.split()
        self._token = token
        self._token_means = token_means

    def check(self, value: Any) -> bool:
        if value not in (True, False):
            raise ValueError("must be True or False")
        return bool(value)

    def render(self, value: bool) -> list[str]:
        return self._flags[:1] if value else []

    def token(self, value: bool) -> str:
        return self._token

    def read_token(self, token: str) -> bool:
        if token != self._token:
            raise ValueError(token)
        return self._token_means

    def bare_flags(self) -> Mapping[str, Any]:
        return dict.fromkeys(self._flags, True)


class Choice(Spelling):
    """One flag for each name. An empty flag is the binary's default."""

    def __init__(self, prefix: str = "", /, **flags: str) -> None:
        self._prefix = prefix
        self.flags = flags

    def check(self, value: Any) -> str:
        if not isinstance(value, str) or value not in self.flags:
            raise ValueError(f"is not known; {suggest(value, self.flags)}")
        return value

    def render(self, value: str) -> list[str]:
        return self.flags[value].split()

    def token(self, value: str) -> str:
        return self._prefix + value

    def read_token(self, token: str) -> str:
        return self.check(_after(self._prefix, token))

    def bare_flags(self) -> Mapping[str, Any]:
        return {flag: name for name, flag in self.flags.items() if flag}


class Valued(Spelling):
    """A flag followed by one argument."""

    def __init__(self, flags: str, prefix: str) -> None:
        self._flags = flags.split()
        self._prefix = prefix

    @abstractmethod
    def read(self, text: str) -> Any: ...

    def write(self, value: Any) -> str:
        return str(value)

    def render(self, value: Any) -> list[str]:
        return [self._flags[0], self.write(value)]

    def token(self, value: Any) -> str:
        return self._prefix + self.write(value)

    def read_token(self, token: str) -> Any:
        return self.read(_after(self._prefix, token))

    def valued_flags(self) -> Mapping[str, Reader]:
        return dict.fromkeys(self._flags, self.read)


class Integer(Valued):
    def __init__(self, flags: str, prefix: str, *, least: int = 1) -> None:
        super().__init__(flags, prefix)
        self._least = least

    def check(self, value: Any) -> int:
        return _whole(value, self._least)

    def read(self, text: str) -> int:
        return _read_whole(text)


class KvHeads(Integer):
    """One KV head has a flag of its own."""

    def render(self, value: int) -> list[str]:
        return ["-multi-query-attention"] if value == 1 else super().render(value)

    def bare_flags(self) -> Mapping[str, Any]:
        return {"-multi-query-attention": 1, "-mqa": 1}


class Real(Valued):
    def __init__(self, flags: str, prefix: str, *, least: float = -math.inf) -> None:
        super().__init__(flags, prefix)
        self._least = least

    def check(self, value: Any) -> float:
        if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
            raise ValueError("must be a number")
        if not abs(value) <= 3.4e38:  # type: ignore[operator]
            raise ValueError("must be finite in float32")
        if float(value) < self._least:
            raise ValueError(f"must be at least {self._least:g}")
        return float(value) + 0.0  # -0.0 equals 0.0, so it must not get another id

    def read(self, text: str) -> float:
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text, re.ASCII):
            raise ValueError("must be a number")
        return float(text)

    def write(self, value: float) -> str:
        return repr(value).removesuffix(".0").replace("+", "")

    def token(self, value: float) -> str:
        return super().token(value).replace("-", "m")

    def read_token(self, token: str) -> float:
        return self.read(_after(self._prefix, token).replace("m", "-"))


class Name(Valued):
    def check(self, value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", value):
            raise ValueError("must be a name in lower-case letters, digits and underscores")
        return value

    def read(self, text: str) -> str:
        return self.check(text)


class Lengths(Valued):
    """Whole numbers from 0, joined by commas."""

    MOST = 8192
    """Keeps the argument below the 128 KiB that Linux allows."""

    def check(self, value: Any) -> tuple[int | None, ...]:
        items = _sequence(value)
        if not 1 <= len(items) <= self.MOST:
            raise ValueError(f"must hold 1 to {self.MOST} lengths")
        return tuple(_whole(item, 0) for item in items)

    def read(self, text: str) -> tuple[int | None, ...]:
        return tuple(None if item == "none" else _read_whole(item) for item in text.split(","))

    def write(self, value: tuple[int | None, ...]) -> str:
        return ",".join(map(str, value)).lower()

    def token(self, value: tuple[int | None, ...]) -> str:
        if len(value) > 16:
            return f"{self._prefix}x{_digest(value)}"
        return super().token(value).replace(",", "_")

    def read_token(self, token: str) -> tuple[int | None, ...]:
        return self.read(_after(self._prefix, token).replace("_", ","))


class Window(Lengths):
    def check(self, value: Any) -> tuple[int | None, ...]:
        items = _sequence(value)
        if len(items) != 2:
            raise ValueError("must be (left, right), with None for an open side")
        return tuple(None if item is None else _whole(item, 0) for item in items)


class Assignments(Valued):
    """Pairs of a name and a value's label, written as `name=label,name=label`."""

    def check(self, value: Any) -> tuple[tuple[str, str], ...]:
        pairs = tuple(map(_sequence, _sequence(value.items() if isinstance(value, Mapping) else value)))
        if not pairs or not all(
            len(p) == 2 and re.fullmatch(r"\w+=\w+", f"{p[0]}={p[1]}", re.ASCII) for p in pairs
        ):
            raise ValueError("must hold names and their values, as in num_splits=8")
        return tuple((str(name), str(label)) for name, label in pairs)

    def read(self, text: str) -> tuple[tuple[str, str], ...]:
        return self.check(pair.split("=") for pair in text.split(","))

    def write(self, value: tuple[tuple[str, str], ...]) -> str:
        return ",".join(map("=".join, value))

    def token(self, value: tuple[tuple[str, str], ...]) -> str:
        return ".".join([self._prefix, *map(".".join, value)])

    def read_token(self, token: str) -> tuple[tuple[str, str], ...]:
        words = _after(f"{self._prefix}.", token).split(".")
        return self.check(zip(words[::2], words[1::2], strict=True))


class PassThrough(Spelling):
    """Flags that we don't know, handed to the kernel as they are."""

    def check(self, value: Any) -> tuple[str, ...]:
        items = _sequence(value)
        if not all(isinstance(item, str) and "\0" not in item for item in items):
            raise ValueError("must hold only strings without NUL characters")
        return items

    def render(self, value: tuple[str, ...]) -> list[str]:
        return list(value)

    def token(self, value: tuple[str, ...]) -> str:
        words = "_".join(re.findall(r"[A-Za-z0-9]+", " ".join(value)))
        return f"extra_{words[:24]}_{_digest(value)}"

    def read_token(self, token: str) -> Any:
        raise ValueError(token)


class Commands(PassThrough):
    """Whole command lines, each as the argument of one flag."""

    def __init__(self, flag: str, prefix: str) -> None:
        self._flag, self._prefix = flag, prefix

    def render(self, value: tuple[str, ...]) -> list[str]:
        return [word for command in value for word in (self._flag, command)]

    def token(self, value: tuple[str, ...]) -> str:
        return f"{self._prefix}_{_digest(value)}"

    def valued_flags(self) -> Mapping[str, Reader]:
        return {self._flag: lambda command: (command,)}


def _after(prefix: str, token: str) -> str:
    if not token.startswith(prefix):
        raise ValueError(token)
    return token[len(prefix) :]


def _whole(value: Any, least: int) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise ValueError("must be a whole number")
    value = int(value)
    if value < least:
        raise ValueError(f"must be at least {least}")
    if value > MAX_INT:
        raise ValueError(f"must be at most {MAX_INT}")
    return int(value)


def _read_whole(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,20}(\.0*)?", text):  # NVIDIA's rules divide with `/`
        raise ValueError(f"must be a whole number up to {MAX_INT}")
    return int(text.partition(".")[0])


def _sequence(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise ValueError("must be a list or a tuple")
    return tuple(value)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
