"""One-path faults, drawn by seed: `fmha-harness check tests/oracle/zoo_generated.py:fault_17`.

A fault is a base kernel that gets one feature wrong on one path, which is chosen by a condition on each of
two or three dimensions. `fault_17_seed_3` is from another set. The ranges were fixed before the search that
they measure was written: to change one is to start another benchmark.
"""

import math
import random
import re
from itertools import product
from typing import NamedTuple

from zoo_bases import BASES, Shape, scale_gradient

from fmha_harness import FmhaArgs


class Within(NamedTuple):
    """A threshold, if one end is open, or an interval."""

    least: float
    most: float

    def holds(self, value):
        return self.least <= value <= self.most

    def describe(self, name):
        if self.most == math.inf:
            return f"{name} > {self.least - 1}"
        if self.least == -math.inf:
            return f"{name} <= {self.most}"
        return (
            f"{name} == {self.most}" if self.least == self.most else f"{self.least} <= {name} <= {self.most}"
        )


class Residue(NamedTuple):
    modulus: int
    within: Within

    def holds(self, value):
        return self.within.holds(value % self.modulus)

    def describe(self, name):
        return self.within.describe(f"{name} % {self.modulus}")


def above(*limits):
    return [Within(limit + 1, math.inf) for limit in limits]


def up_to(*limits):
    return [Within(-math.inf, limit) for limit in limits]


def between(*ends):
    return [Within(*pair) for pair in ends]


def multiple_of(*moduli):
    return [Residue(modulus, Within(0, 0)) for modulus in moduli]


def no_multiple_of(*moduli):
    return [Residue(modulus, Within(1, math.inf)) for modulus in moduli]


# For each dimension: its thresholds, its intervals and its residues. One of the three is drawn first.
CONDITIONS = {
    # Decode, vector and speculative paths; one query block or many; a tail that fills one warp group of two
    "queries": (
        up_to(1, 4, 8, 16, 64, 128) + above(1, 16, 64, 128, 256, 512, 1024),
        between((2, 4), (2, 8), (2, 16), (5, 16), (17, 64), (65, 128), (129, 256)),
        [*no_multiple_of(2, 16, 64, 128), *multiple_of(16, 64, 128), Residue(128, Within(1, 64))],
    ),
    # Below a vector or a tile; split-KV from 256 keys to 8,192; even, half-full and one-key last tiles
    "keys": (
        up_to(15, 64, 128, 512) + above(128, 256, 512, 1023, 2048, 4096, 8192),
        between((65, 128), (129, 256), (257, 512), (513, 1024), (1025, 2048), (2049, 4096)),
        [
            *no_multiple_of(8, 16, 64, 128),
            *multiple_of(64, 128, 256),
            Residue(128, Within(64, 64)),
            Residue(64, Within(1, 1)),
        ],
    ),
    # Self-attention, a cache, or more queries than keys; a diagonal that is not on the tiles' corners
    "prefix": (up_to(-1) + above(0, 128, 1024), between((0, 0), (1, 127)), no_multiple_of(64, 128)),
    # A scheduler's warp scans 32 sequences at a time, and graphs are captured for multiples of 8
    "batch": (
        up_to(1, 4) + above(1, 2, 4, 8, 16, 32, 64, 128),
        between((2, 4), (5, 8), (9, 32), (33, 128)),
        no_multiple_of(2, 4, 8) + multiple_of(2, 8),
    ),
    # Swizzles and clusters over heads; MLA kernels for 16, 32, 64 and 128 of them
    "heads": (
        up_to(4, 16) + above(4, 8, 16, 32, 64),
        between((5, 8), (9, 16), (17, 32), (33, 64)),
        no_multiple_of(2, 4, 8, 32, 64) + multiple_of(4, 8, 16, 64),
    ),
    "kv_heads": (
        up_to(1, 2) + above(1, 2, 4, 8),
        between((2, 4), (5, 8)),
        no_multiple_of(2, 4) + multiple_of(2, 4),
    ),
    # A template for each group up to 8; tensor cores from 4; a group that does not divide the tile
    "group": (
        up_to(1, 4) + above(1, 3, 4, 8, 16),
        between((2, 4), (5, 8), (9, 16)),
        no_multiple_of(2, 4) + multiple_of(2, 4, 8),
    ),
    "packed_rows": (
        up_to(8, 16, 32, 64) + above(16, 64, 128),
        between((9, 16), (17, 32), (33, 64), (65, 128)),
        no_multiple_of(16, 64) + multiple_of(16),
    ),
    # Head sizes are rounded up to a compiled one: 32, 64, 96, 128, 192 or 256
    "head_size": (
        up_to(32, 64) + above(64, 128),
        between((33, 64), (65, 96), (97, 128), (129, 192), (193, 256)),
        no_multiple_of(16, 32, 64) + multiple_of(64, 128),
    ),
    # Several pages in a tile, or several tiles in a page
    "page_size": (
        up_to(1, 8, 16, 32) + above(16, 32, 64, 128, 256),
        between((2, 8), (16, 32), (64, 128), (256, 1024)),
        no_multiple_of(16, 64, 128) + multiple_of(16, 64, 256),
    ),
    # Too few to fill 132 SMs; more than one wave on 108, 132, 148 or 304; clusters of two
    "tiles": (
        up_to(32, 105) + above(108, 132, 148, 264, 304, 1024),
        between((33, 132), (133, 264)),
        no_multiple_of(2, 8),
    ),
}

_ANY = "queries queries keys keys batch heads kv_heads group head_size tiles packed_rows prefix"
DIMENSIONS = {
    "dense": _ANY,
    "varlen": _ANY,
    "paged": f"{_ANY} page_size page_size",
    "decode": "keys keys batch heads kv_heads group head_size tiles page_size",
    "mla": "queries keys batch heads tiles packed_rows page_size",
    "training": _ANY,
}
"""What each base kernel dispatches on. One that is named twice is drawn twice as often."""
SHARES = {"dense": 6, "varlen": 3, "paged": 4, "decode": 3, "mla": 2, "training": 2}

SETTINGS = {
    "scale": {"scale_bmm1": 0.3},
    "causal": {"causal": True},
    "window": {"window": (2, 0)},
    "chunk_size": {"chunk_size": 4},
    "mask": {"mask_pattern": "random"},
    "softcap": {"softcap": 2.0},
    "alibi_slopes": {"alibi_non_causal": True},
    "sinks": {"sinks": True},
    "return_lse": {"save_softmax": True},
}
"""For each feature, fields with which it shows on nine keys or more."""

_LENGTHS = (9, 16, 17, 33, 64, 65, 128, 129, 192, 256, 257, 320, 512, 513, 1024, 1025, 1088, 2049, 2112, 2304)
_SIZES = {  # the first vary last, which keeps witnesses cheap
    "queries": (1, 2, 3, 5, *_LENGTHS),
    "keys": (*_LENGTHS, 4097, 4160, 4352, 8193, 8256, 8448),
    "batch": (1, 2, 3, 5, 8, 9, 16, 17, 24, 33, 40, 65, 72, 129, 136),
    "kv_heads": (1, 2, 3, 4, 5, 8, 9, 12, 17, 33, 65),
    "group": (1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 33, 64, 65),
    "head_size": (32, 40, 64, 72, 104, 128, 136, 192, 200, 256),
    "page_size": (16, 1, 2, 32, 48, 64, 128, 256, 512),
}
_OWN_SIZES = {
    "decode": {"queries": (1,)},
    "mla": {"kv_heads": (1,), "group": (16, 32, 48, 64, 80, 128), "head_size": (576,)},
}
_MADE_OF = {
    "heads": "kv_heads group",
    "tiles": "batch kv_heads group queries",
    "packed_rows": "queries group",
    "prefix": "queries keys",
}
MOST_FLOPS, MOST_KEY_ELEMENTS = 5e9, 2**25
"""A fault that no call within these shows is drawn again, since a CPU could not afford to find it."""


class Fault(NamedTuple):
    base: str
    feature: str
    conditions: tuple
    """Pairs of a dimension and its condition."""

    def __str__(self):
        path = ", ".join(condition.describe(name) for name, condition in self.conditions)
        return f"{self.base}: {self.feature} where {path}"

    def is_on_path(self, shape):
        return all(condition.holds(getattr(shape, name)) for name, condition in self.conditions)

    def kernel(self):
        return BASES[self.base].kernel(self._dispatch)

    def _dispatch(self, call):
        """The path forgets its feature. In training, it forgets to scale dK when that feature is on."""
        default_scale = call.q.shape[-1] ** -0.5
        value = getattr(call, self.feature)
        is_on = value != default_scale if self.feature == "scale" else value is not None
        if not (is_on and self.is_on_path(call.shape)):
            return call.run()
        if self.base == "training":
            return call.changed(k=scale_gradient(call.k, 1 / (call.scale or 1))).run()
        if self.feature == "return_lse":
            out, lse = call.run()
            return out, lse / math.log(2)
        return call.changed(**{self.feature: default_scale if self.feature == "scale" else None}).run()

    def witness(self):
        """A cheap case that shows the fault."""
        return case_of(self.base, next(self.shapes()), **SETTINGS[self.feature])

    def shapes(self):
        """Affordable calls that take the path, and on which the feature matters."""
        own = dict(self.conditions)
        coupled = {part for name in own for part in _MADE_OF.get(name, "").split()}
        choices = {}
        for name, sizes in _sizes(self.base).items():
            fitting = [size for size in sizes if name not in own or own[name].holds(size)]
            if name == "queries" and self.feature == "causal":  # the last query sees every key
                fitting = [size for size in fitting if size > 1]
            choices[name] = fitting if name in coupled else fitting[:1]
        return (shape for shape in _crossed(choices) if self.is_on_path(shape) and _is_affordable(shape))


def case_of(base, shape, **fields):
    """The case that makes one call of this shape."""
    paging = {"layout": "paged_kv", "tokens_per_block": shape.page_size} if shape.page_size else {}
    plain = FmhaArgs(
        precision="fp16_fp32",
        batch=shape.batch,
        num_head=shape.heads,
        num_kv_heads=shape.kv_heads,
        seq_len_q=shape.queries,
        seq_len=shape.keys,
        min_seq_len=shape.keys,
        head_dim=shape.head_size,
        head_dim_v=512 if base == "mla" else None,
    )
    return plain._replace(**paging | BASES[base].fixed | fields)


def _sizes(base):
    unpaged = {} if "block_table" in BASES[base].layout_parameters else {"page_size": (0,)}
    return _SIZES | _OWN_SIZES.get(base, {}) | unpaged


def _crossed(choices):
    return (Shape(**dict(zip(choices, sizes, strict=True))) for sizes in product(*choices.values()))


def _is_affordable(shape):
    key_elements = shape.batch * shape.kv_heads * shape.keys * shape.head_size
    return key_elements <= MOST_KEY_ELEMENTS and 4 * key_elements * shape.packed_rows <= MOST_FLOPS


def _is_always_true(base, name, condition):
    parts = _MADE_OF.get(name, name).split()
    choices = {part: sizes if part in parts else sizes[:1] for part, sizes in _sizes(base).items()}
    return all(condition.holds(getattr(shape, name)) for shape in _crossed(choices))


def _draw(chance):
    base = chance.choice([name for name, share in SHARES.items() for _ in range(share)])
    feature = chance.choice(["scale", *BASES[base].features.split()])
    count, conditions = chance.choice((2, 3)), {}
    while len(conditions) < count:
        name = chance.choice(DIMENSIONS[base].split())
        condition = chance.choice(chance.choice(CONDITIONS[name]))
        if not _is_always_true(base, name, condition):
            conditions.setdefault(name, condition)
    return Fault(base, feature, tuple(conditions.items()))


def generate(count=200, seed=0):
    chance, faults = random.Random(seed), []
    while len(faults) < count:
        fault = _draw(chance)
        if fault not in faults and any(fault.shapes()):
            faults.append(fault)
    return faults


def __getattr__(name):
    if not (match := re.fullmatch(r"fault_(\d+)(?:_seed_(\d+))?", name)):
        raise AttributeError(name)
    return generate(int(match[1]) + 1, int(match[2] or 0))[-1].kernel()
