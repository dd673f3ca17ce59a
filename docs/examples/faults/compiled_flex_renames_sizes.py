"""torch 2.13.0: compiled `flex_attention` with a mask of dynamic size fails to build.

On a CPU. It renames a size in its generated C++ by replacing text, which also hits longer names that start
alike. Whether that happens depends on what was compiled before, so no rule could predict it: the adapter
passes a flat mask of a fixed size.
"""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

q, k, v = (torch.ones(2, 3, 20, 16) for _ in "qkv")
mask = torch.ones(2, 3, 20, 20, dtype=torch.bool)
blocks = create_block_mask(lambda b, h, i, j: mask[b, h, i, j], 2, 3, 20, 20, "cpu")
try:
    print(torch.compile(flex_attention, dynamic=True)(q, k, v, block_mask=blocks).sum().item())
except Exception as error:
    print(error)
# prints C++ compile error, but should print 1920.0
