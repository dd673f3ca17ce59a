"""`FmhaArgs` and `FmhcaArgs`: named tuples that refuse what has no meaning."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from fmha_harness.cases.fields import CROSS_FIELDS, FIELDS, FmhaFields, FmhcaFields
from fmha_harness.cases.table import Table
from fmha_harness.errors import CaseError

Self = TypeVar("Self", bound="_Case")
_new_tuple: Any = tuple.__new__


class _Case:
    __slots__ = ()
    table: ClassVar[Table]
    _binary_defaults: ClassVar[dict[str, Any]]

    # Type checkers keep the named tuple's signatures.
    if not TYPE_CHECKING:

        def __new__(cls, *args, **fields):
            if len(args) > len(cls._fields):
                raise TypeError(f"{cls.__name__} takes at most {len(cls._fields)} fields")
            positional = dict(zip(cls._fields, args, strict=False))
            return cls._build(cls.table.defaults.values(), dict(**positional, **fields))

        @classmethod
        def _make(cls, values):
            return cls(*values)

        def _replace(self, /, **changes):
            return self._build(self, changes)

        __replace__ = _replace

    @classmethod
    def _build(cls: type[Self], values: Any, changes: dict[str, Any]) -> Self:
        case: Any = _new_tuple(cls, cls.table.changed(values, changes))
        cls.table.refuse_conflicts(case)
        return cast("Self", case)

    @property
    def id(self) -> str:
        """Made from the values alone, such as `fp16-s256-d64-b3-h4-causal`."""
        return self.table.identify(cast("Sequence[Any]", self))

    @classmethod
    def from_id(cls: type[Self], text: str) -> Self:
        return cls._build(cls.table.defaults.values(), cls.table.read_id(text))

    def to_flags(self) -> list[str]:
        return self.table.render(cast("Sequence[Any]", self))

    @classmethod
    def from_flags(cls: type[Self], flags: Iterable[str]) -> Self:
        """Reads a command line. What it leaves out takes the binary's default, not the field's."""
        fields = cls._binary_defaults | cls.table.parse(_flag_list(flags), list(cls.table.defaults.values()))
        fields.setdefault("min_seq_len", fields.get("seq_len"))
        return cls._build(cls.table.defaults.values(), fields)

    def with_flags(self: Self, flags: Iterable[str]) -> Self:
        """This case with more flags folded in. Those that we don't know go to `extra_flags`."""
        return self._build(self, self.table.parse(_flag_list(flags), cast("Sequence[Any]", self)))

    def __repr__(self) -> str:
        pairs = zip(self.table.defaults.items(), cast("Sequence[Any]", self), strict=True)
        fields = ", ".join(f"{name}={value!r}" for (name, default), value in pairs if value != default)
        return f"{type(self).__name__}({fields})"


class FmhaArgs(_Case, FmhaFields):
    """A case for `fmha.exe`, a Python kernel or a library."""

    __slots__ = ()
    table = Table(FIELDS, always=["precision", "seq_len", "head_dim", "batch", "num_head"])
    _binary_defaults: ClassVar[dict[str, Any]] = {
        "batch": 128,
        "num_head": 16,
        "seq_len": 384,
        "force_non_warp_specialization": False,
    }

    def to_flags(self) -> list[str]:
        flags = super().to_flags()
        if self.seq_len_q is not None and self.seq_len_q > self.seq_len:
            flags[flags.index("-s-q")] = "-x-s-q"  # NVIDIA's flag stops at s
        return flags

    def as_fmha(self) -> FmhaArgs:
        return self


class FmhcaArgs(_Case, FmhcaFields):
    """A cross-attention case, for `fmhca.exe`."""

    __slots__ = ()
    table = Table(
        CROSS_FIELDS, always=["precision", "seq_len_q", "seq_len_kv", "head_dim", "batch", "num_head"]
    )
    _binary_defaults: ClassVar[dict[str, Any]] = {
        "batch": 128,
        "num_head": 16,
        "seq_len_q": 4096,
        "seq_len_kv": 77,
        "min_seq_len": 4096,
    }

    def as_fmha(self) -> FmhaArgs:
        """The same problem, at full lengths, for kernels that have no separate cross attention."""
        fields = self._asdict()
        keys = fields.pop("seq_len_kv")
        fields.update(seq_len=keys, min_seq_len=keys, layout="contiguous_q_kv")
        return FmhaArgs(**fields)


Case = FmhaArgs | FmhcaArgs


def _flag_list(flags: Iterable[str]) -> list[str]:
    if isinstance(flags, str):
        raise CaseError(f"flags must be a list of strings, such as {flags.split()!r}")
    return list(flags)
