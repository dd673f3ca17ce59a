"""llama.cpp b9222 prints 1.0 and 0.25, but should print 1.0 twice: every value of V is 1."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
from _ggml import attend

keys = np.ones((1, 1, 8192, 16), np.float16)
for queries in (64, 1):
    print(attend(np.zeros((1, 1, queries, 16), np.float32), keys, keys).mean())
