"""torch 2.13.0: the CPU's flash kernel sums gradients in 16 bits.

Each tile's part is added to a 16-bit dK or dV, so long sums lose precision and in the end stall. Whether a
given case passes depends on its random inputs, so this is no rule but a declared precision: `torch-sdpa`
and `torch-sdpa-flash` have `gradient_tile=32` on a CPU. The other back ends are held to fp32.
"""

import torch

q = torch.zeros(1, 1, 262144, 8, dtype=torch.bfloat16)
k, v = (torch.zeros(1, 1, 1, 8, dtype=torch.bfloat16, requires_grad=True) for _ in "kv")
torch.nn.functional.scaled_dot_product_attention(q, k, v).backward(torch.ones_like(q))
print(v.grad.max().item())
# prints 65536.0, but should print 262144.0
