"""torch 2.13.0: compiled `flex_attention` overruns K when d is 8 or 16.

With AVX2, and 8 keys more than a multiple of 16. It takes the last 8 keys for 16, so it reads beyond K and
writes over the rows' maxima. Ordinary inputs then give wrong results, depending on what follows K in
memory.
"""

import os

os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
import torch
from torch.nn.attention.flex_attention import flex_attention

q, memory, v = torch.ones(1, 1, 2, 16), torch.ones(1, 1, 16, 16), torch.ones(1, 1, 8, 16)
memory[:, :, 8:] = torch.nan
print(torch.compile(flex_attention)(q, memory[:, :, :8], v).sum().item())
# prints nan, but should print 32.0
