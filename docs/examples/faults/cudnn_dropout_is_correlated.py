"""cuDNN 9.19.0 under torch 2.11.0, on sm90: dropout drops the same keys in nearby rows.

The rate is right, but in each eight rows the four even ones share one mask, and so do the four odd ones.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

q = torch.zeros(1, 1, 1024, 128, dtype=torch.bfloat16, device="cuda")
v = torch.eye(128).to(q)[None, None]
kept = sdpa(q, 0 * v, v, dropout_p=0.5)[0, 0] != 0
print(round((kept[:-2] == kept[2:]).float().mean().item(), 1))
# prints 0.9, but should print 0.5
