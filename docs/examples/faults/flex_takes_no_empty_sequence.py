"""torch 2.13.0: `flex_attention` without keys ends in an IndexError.

torch 2.11.0 does the same on a GPU. The input passes its checks, and `scaled_dot_product_attention` gives
zeros for it. `create_block_mask` fails likewise for a length of 0.
"""

import torch
from torch.nn.attention.flex_attention import flex_attention

q, kv = torch.ones(1, 1, 2, 16), torch.ones(1, 1, 0, 16)
try:
    print(flex_attention(q, kv, kv).sum().item())
except Exception as error:
    print(error)
# prints Expected reduction dim 3 to have non-zero size, but should print 0.0
