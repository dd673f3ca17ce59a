"""What the operators of flash-attn 2.8.3 do to a call before they launch it. torch has a copy of them."""

from plain_attention import require

FOLDS = []
"""For each call, whether it took the path that turns a group of heads into queries."""


def check(q, k, v, queries, launches=True):
    require(q.dtype == k.dtype == v.dtype, "Q, K and V must have one type")
    require(k.shape == v.shape and q.shape[-1] == k.shape[-1] <= 256, "one head size, up to 256")
    require(q.shape[-2] % k.shape[-2] == 0, "the KV heads must divide the heads")
    require(queries or not launches, "CUDA error: invalid configuration argument")


def sides(causal, window, queries, slopes):
    """One query sees every key, so a causal flag is dropped for it."""
    return window[0], 0 if causal and (queries != 1 or slopes is not None) else window[1]


def folds(q, k, queries, window, slopes, dropout=0):
    is_plain = max(window) < 0 and slopes is None and not dropout
    FOLDS.append(queries == 1 and q.shape[-2] > k.shape[-2] and is_plain)
    return FOLDS[-1]


def opened(window, keys):
    return tuple(-1 if side >= keys else side for side in window)


def launched(window, keys):
    """Beside a closed left side, an open right one becomes the number of keys."""
    left, right = opened(window, keys)
    return left, keys if left >= 0 > right else right


def packed_window(q, k, v, starts, queries, keys, causal, window, slopes=None, dropout=0):
    check(q, k, v, queries, launches=keys > 0)
    window = sides(causal, window, queries, slopes)
    if folds(q, k, queries, window, slopes, dropout):
        require(len(q) == len(starts) - 1, f"shape is invalid for input of size {q.numel()}")
    return launched(window, keys)
