"""SGLang 1.0.1 decodes one key, whose V is 1, to 1 with two query heads and to NaN with one."""

import sys
from pathlib import Path

import torch

try:
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    torch.set_default_device("cuda")
except ImportError:  # installed without its dependencies
    for name in [name for name in sys.modules if name.partition(".")[0] == "sglang"]:
        del sys.modules[name]
    sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
    from _engine import simulate_a_gpu
    from _sglang import operator

    simulate_a_gpu()
    decode_attention_fwd = operator("decode_attention").decode_attention_fwd

k, v = torch.zeros(1, 1, 16).half(), torch.ones(1, 1, 16).half()
k[..., 0] = 256
for heads in (2, 1):
    q, out = k.repeat(1, heads, 1), torch.zeros(1, heads, 16).half()
    decode_attention_fwd(
        *(q, k, v, out, torch.tensor([0, 1]).int(), torch.tensor([0])),
        *(torch.zeros(1, heads, 1, 16), torch.zeros(1, heads, 1), torch.ones(1).int(), 1, 0.25, 1.0, 1.0),
    )
    print(out[0, 0, 0].item())
