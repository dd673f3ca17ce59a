"""JAX 0.10.2 prints inf, but should print 16.0, the mean of 4,096 values of 16."""

import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

q, k = jnp.zeros((1, 1, 16), jnp.float16), jnp.zeros((1, 256, 16, 16), jnp.float16)
table, lengths = jnp.arange(256)[None], jnp.array([4096])
print(paged_attention(q, k, k + 16, table, lengths, interpret=True)[0, 0, 0])
