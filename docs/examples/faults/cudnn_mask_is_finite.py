"""cuDNN 9.19.0 under torch 2.11.0, on sm90: a boolean mask lets hidden keys through.

torch turns the mask into a bias of -65,504, so a hidden key wins if its score is that much higher, and a
row with no visible key is not zero.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

q = torch.full((1, 1, 2, 64), 200.0, dtype=torch.bfloat16, device="cuda")
k, v = torch.zeros_like(q), torch.zeros_like(q)
k[:, :, 1], v[:, :, 1] = 200, 1
only_the_first_key = torch.tensor([[True, False], [True, False]], device="cuda")
print(sdpa(q, k, v, only_the_first_key).max().item())
# prints 1.0, but should print 0.0
