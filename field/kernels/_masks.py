"""For libraries that have one parameter for all that hides or biases a key."""

import torch


def merged(queries, keys, causal, mask, bias):
    """A boolean mask, an additive one if there is a bias, or None. It has four axes."""
    if causal:
        below = torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
        mask = below if mask is None else mask & below
    if bias is None:
        return mask
    return bias if mask is None else bias.masked_fill(~mask, -torch.inf)


def additive(queries, keys, causal, mask, bias):
    """The same, but never boolean."""
    mask = merged(queries, keys, causal, mask, bias)
    return torch.where(mask, 0.0, -torch.inf) if mask is not None and mask.dtype == torch.bool else mask
