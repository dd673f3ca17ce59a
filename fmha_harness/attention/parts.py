"""What a feature is described with: its case fields, its kernel parameters, and its known mistakes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from fmha_harness.attention.spelling import Spelling

Tensor = Any
"""A torch tensor. Features use only its methods, so that a dry run needs no torch."""
Setting = dict[str, Any]
"""Values for some of a case's fields."""
Arguments = Mapping[str, Any]
"""Values for some of a kernel's parameters."""

MASK_TYPE = "mask type"
"""The group of NVIDIA's mask flags. On a command line, the last of them wins."""
OWN_PARAMETERS = "own"
"""The argument that holds values for parameters of the kernel's own, which the contract lacks."""
TOP_LEFT = "is aligned at the top left: it counts from row i, not from i + keys - queries"

if TYPE_CHECKING:
    Self = TypeVar("Self", bound="Fields")

    class Fields(tuple[Any, ...]):
        """A case, for type checkers. The class itself is put together from the features' fields."""

        seq_len: int
        min_seq_len: int
        head_dim: int
        batch: int
        num_head: int
        precision: str
        num_kv_heads: int | None
        head_dim_v: int | None
        seq_len_q: int | None
        q_lens: tuple[int, ...] | None
        kv_lens: tuple[int, ...] | None
        layout: str
        tokens_per_block: int | None
        seed: int | None
        probe: str | None
        runs: int | None
        warm_up_runs: int | None
        dropout_p: float | None
        _fields: ClassVar[tuple[str, ...]]

        def __new__(cls: type[Self], *values: Any, **fields: Any) -> Self: ...
        def __getattr__(self, name: str) -> Any: ...
        def _replace(self: Self, /, **changes: Any) -> Self: ...
        def _asdict(self) -> dict[str, Any]: ...

else:
    Fields = tuple


@dataclass(frozen=True)
class Field:
    place: int
    """Its index in a case, and so its turn in flags and ids. A new field takes the next free one."""
    name: str
    spelling: Spelling
    default: Any = None
    """None and False leave the flag out."""
    _: KW_ONLY
    one_of: tuple[str, ...] = ()
    """Groups of fields, of which a case may set only one."""
    check: Callable[[Fields], str | None] | None = None
    """Why the case has no meaning. Asked only where this field is set."""


class Form(NamedTuple):
    """A library's own way to give a parameter's value."""

    names: tuple[str, ...]
    meaning: str
    fits: Callable[[Any], bool]
    """Whether a value, or a parameter's default, has this form. A missing default is asked as None."""
    encode: Callable[..., Any]
    """From the contract's value, or None for off, and the parameter's `default`."""
    decode: Callable[[Any], Any]


@dataclass(frozen=True)
class Parameter:
    name: str
    meaning: str
    """Its row in the manual."""
    _: KW_ONLY
    off: Any = None
    spellings: tuple[str, ...] = ()
    """Other names under which kernels take the same value."""
    forms: tuple[Form, ...] = ()
    beside: tuple[str, ...] = ()
    """It counts only for a kernel that names these too."""
    axes: str = ""
    """Of a tensor that is drawn: b sequence, h head, g KV head, q row, k key, and a dot for any other."""
    key_unit: str | None = None
    """The argument that says how many keys a step along `k` is."""
    follows_q: bool = False
    """Whether it is laid out as q is. Otherwise a ragged batch's is padded to the longest lengths."""
    padding: float | None = None
    may_be_expanded: bool = False
    neutral: float | None = None
    """Filled with this, the tensor hides no key and leaves equal scores equal."""
    tensor_if: str | None = None
    """The keyword of `@kernel` that makes it a tensor. Off is then None."""
    gradient: str | None = None
    """The name of its gradient, if it has one."""

    @property
    def names(self) -> tuple[str, ...]:
        """All that it goes by, the contract's own first."""
        of_forms = (name for form in self.forms for name in form.names)
        return tuple(dict.fromkeys((self.name, *self.spellings, *of_forms)))


class Keyword(NamedTuple):
    """A keyword of `@kernel`."""

    name: str
    default: Any
    meaning: str
    check: Callable[[Any], Any]
    """Gives the value as plain data, or raises ValueError with what it must be."""


class Size(NamedTuple):
    """A number in a case that shrinking can lower."""

    read: Callable[[Any], int | None]
    """None where the case has no such size."""
    write: Callable[[Any, int], Setting]
    least: int = 1
    aligned: bool = False
    """Whether powers of two are its natural values. Lengths break just past them."""
    counts_keys: bool = False
    """If so, the search draws it against the case's lengths, and those against it."""


@dataclass(frozen=True)
class Mistake:
    """A wrong way to compute a feature, as a change to the right one."""

    name: str
    """Mistakes that share it are forms of one, and the likeliest comes first."""
    text: str
    arguments: Arguments | Callable[[Arguments], Arguments] = field(default_factory=dict)
    """What the kernel acts as if it had been given. None takes an argument away."""
    _: KW_ONLY
    instead: Mapping[str, Any] = field(default_factory=dict)
    """Methods or attributes that replace the feature's own."""
    reweigh: Callable[[Any], tuple[Tensor, Tensor]] | None = None
    """From a block of the right answer, other scores and another visibility."""
    lse: Callable[[Any], Tensor] | None = None
    """From such a block, a wrong LSE beside the right output."""
    spoils: Callable[[Any], tuple[Tensor, Tensor]] | None = None
    """For a mistake that gives NaN: the rows of such a block in which it must, and those in which it may."""
    control: Setting | None = None
    """Makes a case on which the mistake does no harm, so that the kernel must pass it."""
    varied: tuple[str | Callable[[Fields], Iterable[Setting]], ...] = ()
    """What must change to tell it from mistakes that give the same numbers on a small case: `length`,
    `head_size`, `scale`, `heads`, `batch`, or settings to try on a longer case."""


def changed(name: str, change: Callable[[Tensor], Tensor | None]) -> Callable[[Arguments], Arguments]:
    return lambda given: {name: change(given[name])}


def broadcast_mistakes(parameter: Parameter) -> Iterator[Mistake]:
    """A stride of 0 where the tensor has another."""
    name = parameter.name

    def first_only(axis: int, given: Arguments) -> Arguments:
        return {name: given[name].narrow(axis, 0, 1).expand(given[name].shape)}

    for letters, what, varied in (("hg", "head", "heads"), ("b", "sequence", "batch")):
        for axis in (axis for axis, letter in enumerate(parameter.axes) if letter in letters):
            text = f"every {what} uses the `{name}` of {what} 0"
            yield Mistake(f"{name}_of_first_{what}", text, partial(first_only, axis), varied=(varied,))


def first_reason(*limits: tuple[object, str]) -> str | None:
    return next((reason for exceeded, reason in limits if exceeded), None)


def each(name: str, *values: object) -> list[Setting]:
    return [{name: value} for value in values]


def size_of(name: str, *, least: int = 1, aligned: bool = False, counts_keys: bool = False) -> Size:
    return Size(
        lambda case: getattr(case, name, None), lambda _, value: {name: value}, least, aligned, counts_keys
    )


def shape(queries: int, keys: int, batch: int = 1, **more: Any) -> Setting:
    setting = {"seq_len": keys, "min_seq_len": keys, "batch": batch}
    return setting | ({} if queries == keys else {"seq_len_q": queries, "layout": "separate_q_k_v"}) | more


def one_of(*known: Any) -> Callable[[Any], Any]:
    """A keyword's check."""

    def check(value: Any) -> Any:
        if not any(type(value) is type(other) and value == other for other in known):
            raise ValueError(" or ".join(map(repr, known)))
        return value

    return check


true_or_false = one_of(True, False)
