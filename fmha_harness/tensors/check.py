"""One call on a user's tensors, from its arguments to its verdict."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fmha_harness.tensors.call import ArgumentError, UserCall
from fmha_harness.tensors.explain import explain, other_layout
from fmha_harness.tensors.unpack import unpack
from fmha_harness.tensors.verdict import compare_all


class Checked(NamedTuple):
    margin: float
    failure: str | None
    unverified: str | None
    """Why a result that did not fail is no evidence, if it is none."""


@contextmanager
def undisturbed() -> Iterator[None]:
    """The caller's autocast would narrow the bound's own matmuls."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def check(call: UserCall) -> Checked:
    with undisturbed():
        try:
            unpacked = unpack(call)
        except ArgumentError as error:
            if other := other_layout(call):
                raise type(error)(f'{error}. The tensors would fit layout="{other.layout}"') from None
            raise
        if unpacked.wrong_write:
            return Checked(math.inf, unpacked.wrong_write, None)
        verdict = compare_all(unpacked)
        failure = explain(unpacked, verdict, call) if verdict.worst else None
    return Checked(verdict.margin, failure, verdict.unverified)
