"""Stands in for what SGLang's Triton kernels import from the engine: a platform with no special tuning."""

from _interpreter import load


class _Architecture:
    """None that a kernel asks about."""

    num_sms = 1

    def is_sm(self, major, minor):
        return False


def operator(name):
    platforms = ("is_cuda", "is_hip", "is_gfx95_supported", "is_gfx1250_supported")
    stubs = {
        "sglang.kernels.arch": {"current_arch": _Architecture},
        "sglang.srt.environ": {"envs": None},
        "sglang.srt.utils": dict.fromkeys(platforms, lambda: False) | {"get_device_core_count": lambda _: 1},
    }
    return load(f"sglang.kernels.ops.attention.{name}", stubs)
