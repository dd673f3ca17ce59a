"""Each mask is a way to cut the inputs into sequences, and the sides of a band. A side of -1 is open."""

import torch
from plain_attention import gather


class AttentionBias:
    sides = (-1, -1)

    def sequences(self, q, k, v):
        return zip(q, k, v, strict=True)


class LowerTriangularFromBottomRightMask(AttentionBias):
    sides = (-1, 0)


class LowerTriangularFromBottomRightLocalAttentionMask(AttentionBias):
    def __init__(self, _window_size):
        assert _window_size > 0
        self.sides = (_window_size - 1, 0)


class LocalAttentionFromBottomRightMask(AttentionBias):
    def __init__(self, window_left, window_right):
        assert min(window_left, window_right) >= 0
        self.sides = (window_left, window_right)


class BlockDiagonalMask(AttentionBias):
    @classmethod
    def from_seqlens(cls, q_seqlen, kv_seqlen=None, *, device=None):
        mask = cls()
        mask.queries, mask.keys = q_seqlen, kv_seqlen or q_seqlen
        return mask

    def make_causal_from_bottomright(self):
        return self.make_local_attention_from_bottomright(max(self.keys))

    def make_local_attention_from_bottomright(self, window_size):
        assert window_size > 0
        assert all(queries <= keys for queries, keys in zip(self.queries, self.keys, strict=True))
        mask = self.from_seqlens(self.queries, self.keys)
        mask.sides = (window_size - 1, 0)
        return mask

    def sequences(self, q, k, v):
        [q], [k], [v] = q, k, v
        return zip(q.split(self.queries), k.split(self.keys), v.split(self.keys), strict=True)


class PagedBlockDiagonalPaddedKeysMask(AttentionBias):
    @classmethod
    def from_seqlens(cls, q_seqlen, kv_seqlen, block_tables, page_size, *, device=None):
        mask = cls()
        mask.queries, mask.keys = q_seqlen, torch.tensor(kv_seqlen, dtype=torch.int32)
        mask.table, mask.size = block_tables, page_size
        return mask

    def sequences(self, q, k, v):
        [q], [k], [v] = q, k, v
        kv = (gather(pool.unflatten(0, (-1, self.size)), self.table, self.keys) for pool in (k, v))
        return zip(q.split(self.queries), *kv, strict=True)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    sides = (-1, 0)
