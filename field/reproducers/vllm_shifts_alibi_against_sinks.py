"""vLLM 0.35.0 gives a token one output if it is decoded alone, and another as the second of a chunk."""

import sys
from pathlib import Path

import torch

try:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    torch.set_default_device("cuda")
except ImportError:  # installed without its dependencies
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]
    sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
    from _engine import simulate_a_gpu
    from _vllm import operator

    simulate_a_gpu()
    unified_attention = operator("triton_unified_attention").unified_attention

cache, table, keys = torch.ones(1, 16, 1, 16), torch.zeros(1, 2).int(), torch.tensor([2]).int()
for queries in (1, 2):
    q, out = torch.zeros(queries, 1, 16), torch.zeros(queries, 1, 16)
    unified_attention(
        *(q, cache, cache, out, torch.tensor([0, queries]).int(), queries, keys, 2, 1.0, True, (-1, -1)),
        *(table, 0, None, None, None),
        alibi_slopes=torch.ones(1),
        sinks=torch.zeros(1),
    )
    print(f"{out[-1, 0, 0]:.3f}")
