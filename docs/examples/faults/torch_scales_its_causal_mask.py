"""torch 2.13.0: a causal mask with a scale of 0 or less gives NaN.

In the CPU's flash back end.
"""

import torch

x = torch.ones(1, 1, 2, 8)
print(torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.0).sum().item())
# prints nan, but should print 16.0
