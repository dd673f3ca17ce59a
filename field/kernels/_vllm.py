"""Stands in for what vLLM's Triton kernels import from the engine: a platform with no special tuning."""

import enum
import logging
import math

import torch
import triton
from _engine import load

Mode = enum.IntEnum(
    "KVQuantMode", "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD", start=0
)
STEP = {"always_causal": True, "always_quantized": True, "padded_batches": True, "differentiable": False}
STEP |= {"head_dims": (64, 80, 128), "page_sizes": (32, 64), "tiles": (16, 32), "cache": "nhd"}
"""Of a write and then attention. Smaller pages meet a fault that the unified kernel's own trial has."""


class _Platform:
    def fp8_dtype(self):
        return torch.float8_e4m3fn

    def has_device_capability(self, capability):
        return capability <= 90

    def __getattr__(self, question):
        return lambda *arguments: False


def operator(name):
    return module(f"vllm.v1.attention.ops.{name}")


def module(name):
    stubs = {
        "vllm.envs": {"VLLM_BATCH_INVARIANT": False},
        "vllm.logger": {"init_logger": logging.getLogger},
        "vllm.platforms": {"current_platform": _Platform()},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.math_utils": {"RCP_LN2": 1 / math.log(2)},
        "vllm.utils.mem_utils": {"get_max_shared_memory_bytes": None},
        "vllm.v1.kv_cache_interface": {
            "KVQuantMode": Mode,
            "is_quantized_kv_cache": lambda name: name != "auto",
        },
        "vllm.model_executor.layers.quantization.utils.quant_utils": {
            "FP8_DTYPE": torch.float8_e4m3fn,
            "get_fp8_min_max": lambda: (-448.0, 448.0),
        },
    }
    return load(name, stubs)
