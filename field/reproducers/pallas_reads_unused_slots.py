"""JAX 0.10.2 prints nan, but should print 1.0: the page's last slot is not in use."""

import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

q, k = jnp.ones((1, 1, 16)), jnp.ones((1, 1, 16, 16))
v = k.at[:, :, -1].set(jnp.nan)
table, lengths = jnp.array([[0]]), jnp.array([15])
print(paged_attention(q, k, v, table, lengths, k_splits=1, interpret=True)[0, 0, 0].round(3))
