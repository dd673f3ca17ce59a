"""SGLang 1.0.1 gives an LSE of inf, but should give 0.0: the sink is 0, and the one score is -96."""

import sys
from pathlib import Path

import torch

try:
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    torch.set_default_device("cuda")
except ImportError:  # installed without its dependencies
    for name in [name for name in sys.modules if name.partition(".")[0] == "sglang"]:
        del sys.modules[name]
    sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
    from _engine import simulate_a_gpu
    from _sglang import operator

    simulate_a_gpu()
    extend_attention_fwd = operator("extend_attention").extend_attention_fwd

k, out, lse = torch.ones(1, 1, 16), torch.zeros(1, 1, 16), torch.zeros(1, 1)
extend_attention_fwd(
    *(-6 * k, k, k, out, k, k, torch.tensor([0, 1]).int(), torch.zeros(2).int(), torch.zeros(1).long()),
    *(None, True, None, 1, 1.0, 1.0, 1.0),
    sinks=torch.zeros(1),
    lse_extend=lse,
)
print(lse.item())
