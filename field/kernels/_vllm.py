"""Stands in for what vLLM's Triton kernels import from the engine: a platform with no special tuning."""

import enum
import logging
import math

import torch
import triton
from _engine import load


class _Platform:
    def fp8_dtype(self):
        return torch.float8_e4m3fn

    def __getattr__(self, question):
        return lambda *arguments: False


def operator(name):
    return module(f"vllm.v1.attention.ops.{name}")


def module(name):
    modes = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
    stubs = {
        "vllm.envs": {"VLLM_BATCH_INVARIANT": False},
        "vllm.logger": {"init_logger": logging.getLogger},
        "vllm.platforms": {"current_platform": _Platform()},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.math_utils": {"RCP_LN2": 1 / math.log(2)},
        "vllm.utils.mem_utils": {"get_max_shared_memory_bytes": None},
        "vllm.v1.kv_cache_interface": {"KVQuantMode": enum.IntEnum("KVQuantMode", modes, start=0)},
    }
    return load(name, stubs)
