"""Stands in for what SGLang's Triton kernels import from the engine: a platform with no special tuning."""

import torch
from _engine import load


class _Architecture:
    """None that a kernel asks about."""

    num_sms = 1

    def is_sm(self, major, minor=None):
        return False

    is_sm_at_least = is_sm


def operator(name):
    platforms = ("is_cuda", "is_hip", "is_gfx95_supported", "is_gfx1250_supported")
    stubs = {
        "sglang.kernels.arch": {"current_arch": _Architecture},
        "sglang.srt.environ": {"envs": None},
        "sglang.srt.utils": dict.fromkeys(platforms, lambda: False) | {"get_device_core_count": lambda _: 1},
    }
    return load(f"sglang.kernels.ops.attention.{name}", stubs)


def slots_of(block_table, page, first, stop):
    """Where the keys from `first` to `stop` of each sequence lie in a pool of single slots."""
    slots = (block_table[:, :, None].long() * page + torch.arange(page, device=block_table.device)).flatten(1)
    keys = torch.arange(slots.shape[1], device=slots.device)
    return slots[(first[:, None] <= keys) & (keys < stop[:, None])]


def starts_of(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
