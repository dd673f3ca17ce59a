"""The fields of a case, put together from those of the features."""

from collections import namedtuple
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fmha_harness.attention.features import FIELDS
from fmha_harness.attention.features.paging import LAYOUT
from fmha_harness.attention.features.precision import PRECISION
from fmha_harness.attention.parts import Field, Fields
from fmha_harness.attention.spelling import Integer

__all__ = ["CROSS_FIELDS", "FIELDS", "LAYOUT", "PRECISION", "FmhaFields", "FmhcaFields"]

_SHARED = """min_seq_len head_dim batch num_head precision use_interleaved use_tma scale_bmm1 scale_softmax
    scale_bmm2 runs warm_up_runs epsilon skip_checks seed force_cpu extra_flags
    ones ones_q ones_k ones_v range_q range_k range_v scale_q scale_k scale_v"""
_BY_NAME = {field.name: field for field in FIELDS}

CROSS_FIELDS = (
    Field(0, "seq_len_q", Integer("-s-q", "sq"), 256),
    Field(1, "seq_len_kv", Integer("-s-kv", "skv"), 256),
    *(
        Field(place, name, _BY_NAME[name].spelling, _BY_NAME[name].default)
        for place, name in enumerate(_SHARED.split(), 2)
    ),
)


def _named_tuple(name: str, fields: Sequence[Field]) -> Any:
    return namedtuple(name, [field.name for field in fields], defaults=[field.default for field in fields])


if TYPE_CHECKING:

    class FmhaFields(Fields): ...

    class FmhcaFields(Fields):
        seq_len_q: int
        seq_len_kv: int

else:
    FmhaFields = _named_tuple("FmhaFields", FIELDS)
    FmhcaFields = _named_tuple("FmhcaFields", CROSS_FIELDS)
