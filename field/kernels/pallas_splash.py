"""JAX's Pallas splash attention for TPUs, with its own kinds of mask, in interpret mode."""

import functools
import operator

import jax
from _pallas import DECLARED, call
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from fmha_harness import kernel

_LENGTHS = range(128, 1 << 20, 128)


@functools.lru_cache(8)
def _compiled(shape, heads, causal, window, softcap, return_lse):
    offset = shape[1] - shape[0]
    masks = [splash.CausalMask(shape, offset)] * causal
    masks += [splash.LocalMask(shape, window, offset)] if window else []
    mask = functools.reduce(operator.and_, masks) if masks else splash.FullMask(shape)
    one = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        attn_logits_soft_cap=softcap,
        save_residuals=return_lse,
        interpret=True,
    )
    return jax.jit(jax.vmap(lambda q, k, v, sinks: one(q, k, v, sinks=sinks), (0, 0, 0, None)))


@kernel(precisions=("fp32", "bf16"), query_lens=_LENGTHS, key_lens=_LENGTHS, tiles=128, **DECLARED)
def attention(q, k, v, scale, causal=False, window=None, softcap=None, sinks=None, return_lse=False):
    compiled = _compiled((q.shape[2], k.shape[2]), q.shape[1], causal, window, softcap, return_lse)
    found = call(compiled, q * scale, k, v, sinks)
    return (found[0], found[1][0]) if return_lse else found
