"""torch 2.13.0: compiled `flex_attention` without keys kills the process.

On an x86 CPU.
"""

import torch
from torch.nn.attention.flex_attention import flex_attention

q, k, v = torch.ones(2, 2, 5, 64), torch.ones(2, 2, 0, 64), torch.ones(2, 2, 0, 64)
print(torch.compile(flex_attention)(q, k, v).sum().item())
# ends with SIGFPE, but should print 0.0
