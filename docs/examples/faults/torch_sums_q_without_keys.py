"""torch 2.13.0: no keys and a large Q give NaN in fp16.

It happens once the sum of Q is beyond fp16.
"""

import torch

q, kv = torch.full((1, 1, 2, 64), 1000.0).half(), torch.ones(1, 1, 0, 64).half()
print(torch.nn.functional.scaled_dot_product_attention(q, kv, kv).sum().item())
# prints nan, but should print 0.0
