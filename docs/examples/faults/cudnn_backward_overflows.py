"""cuDNN 9.19.0 under torch 2.11.0, on sm90: very low scores make dQ NaN.

It takes 64 keys more than a multiple of 128, no `is_causal`, and an LSE below -88.7.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

k = torch.full((1, 1, 64, 64), 4.0, dtype=torch.bfloat16, device="cuda")
q = (-k).requires_grad_()
sdpa(q, k, k).sum().backward()
print(q.grad.isnan().any().item())
# prints True, but should print False
