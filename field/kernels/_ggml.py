"""The few functions of libggml that one graph needs, by ctypes."""

import ctypes
import sys
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path


class Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


_library = ctypes.CDLL(Path(sys.prefix) / "conda" / "lib" / "libggml-cpu.so")


def _function(name, returns, *takes):
    return ctypes.CFUNCTYPE(returns, *takes)((f"ggml_{name}", _library))


init = _function("init", c_void_p, Memory)
free = _function("free", None, c_void_p)
new_tensor = _function("new_tensor_4d", c_void_p, c_void_p, c_int, *[c_int64] * 4)
data = _function("get_data", c_void_p, c_void_p)
flash_attn_ext = _function("flash_attn_ext", c_void_p, *[c_void_p] * 5, *[c_float] * 3)
set_precision = _function("flash_attn_ext_set_prec", None, c_void_p, c_int)
add_sinks = _function("flash_attn_ext_add_sinks", None, c_void_p, c_void_p)
new_graph = _function("new_graph", c_void_p, c_void_p)
build_forward = _function("build_forward_expand", None, c_void_p, c_void_p)
compute = _function("graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int)
F32, F16, BF16, PRECISION_F32 = 0, 1, 30, 10
