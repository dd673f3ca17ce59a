"""llama.cpp b9222 prints 1.000 and 0.731, but should print 1.000 twice: every value of V is 1."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
from _ggml import attend

keys = np.ones((1, 1, 32, 16), np.float32)
for queries in (63, 64):
    print(f"{attend(np.zeros((1, 1, queries, 16), np.float32), keys, keys, softcap=1.0).mean():.3f}")
