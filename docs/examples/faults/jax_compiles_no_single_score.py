"""JAX 0.10.2: a single bf16 score fails to compile on a CPU.

One query, one key and one head, in a batch of one. Two of any of them work.
"""

import jax

x = jax.numpy.ones((1, 1, 1, 8), "bfloat16")
try:
    print(jax.jit(jax.nn.dot_product_attention)(x, x, x).sum())
except Exception as error:
    print(error)
# prints Algorithm not supported by the ElementalIrEmitter, but should print 8
