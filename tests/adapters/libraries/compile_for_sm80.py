"""Prints the PTX of the Triton example for an sm80 that is not there. The interpreter accepts more."""

from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

with patch("torch.cuda.is_available", return_value=True):
    from fmha_harness.adapters import triton_flash

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 80, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)


class CompileOnly:
    def __init__(self, function):
        self._function = function

    def __getitem__(self, grid):
        return lambda *args, **options: print(self._function.warmup(*args, grid=grid, **options).asm["ptx"])


triton_flash._forward = CompileOnly(triton_flash._forward)
q = torch.zeros(2, 3, 100, 72, dtype=torch.bfloat16)
triton_flash.attention(q, q, q, 0.1, causal=True)
