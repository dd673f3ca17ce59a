"""JAX 0.10.2: fp16 fails under `jit` on a CPU.

The function catches this error and falls back to another matmul, which works only outside `jit`. So on a
CPU the adapter verifies no fp16 result.
"""

import jax

x = jax.numpy.ones((1, 4, 2, 8), "float16")
assert jax.nn.dot_product_attention(x, x, x).sum() == 64
try:
    print(jax.jit(jax.nn.dot_product_attention)(x, x, x).sum())
except Exception as error:
    print(error)
# prints 'F16_F16_F32' is not supported by dot_general on CPU, but should print 64.0
