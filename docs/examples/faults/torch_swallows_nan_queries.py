"""torch 2.13.0: a NaN query gives zeros.

On a CPU, with fewer keys than a vector has fp32 lanes: 16 with AVX-512, 8 with AVX2. The math back end
gives NaN.
"""

import torch

q, kv = torch.full((1, 1, 1, 8), torch.nan), torch.ones(1, 1, 3, 8)
print(torch.nn.functional.scaled_dot_product_attention(q, kv, kv).sum().item())
# prints 0.0, but should print nan
