"""NaN inside the tensors. Only a kernel that declares how it treats them gets these probes."""

from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.probes import Probe, Values, noise


def _nan_query(draw: Draw) -> Values:
    """Every third query is NaN. Its row must be NaN, not zeros, and the others must be right."""
    spoilt = (draw.indices(draw.group.queries) % 3 == 0)[:, None]
    return noise.NOISE.build(draw)._replace(nan_at=(spoilt, None, None))


def _masked_nan(draw: Draw) -> Values:
    """The keys that no row sees are NaN: in K for the odd ones, in V for the even ones."""
    key, seen = draw.indices(draw.group.keys), draw.tile(draw.indices(draw.group.queries)).visible()
    unseen = ~seen.any(-2)
    unseen = unseen.all(2) if unseen.dim() > 1 else unseen
    in_k, in_v = ((unseen & (key % 2 == parity))[..., None] for parity in (1, 0))
    return noise.NOISE.build(draw)._replace(nan_at=(None, in_k, in_v))


NAN_QUERY = Probe(name="nan_query", build=_nan_query, order=110, is_hostile=True, on_request=True)
MASKED_NAN = Probe(name="masked_nan", build=_masked_nan, order=120, is_hostile=True, on_request=True)
