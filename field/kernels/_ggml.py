"""Runs a graph of one `flash_attn_ext` in libggml, by ctypes, on numpy's arrays."""

import ctypes
import os
import sys
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np


class Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


os.environ["GGML_NO_BACKTRACE"] = "1"  # or a failed assertion starts gdb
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
PRECISION_F32 = 10
_TYPES = {"float32": 0, "float16": 1, "int16": 30}  # the last holds the bits of bf16


def _tensor(context, array):
    if array is None:
        return None
    array = np.ascontiguousarray(array)
    tensor = new_tensor(context, _TYPES[array.dtype.name], *reversed(array.shape))
    ctypes.memmove(data(tensor), array.ctypes.data, array.nbytes)
    return tensor


def attend(q, k, v, mask=None, sinks=None, scale=1.0, softcap=0.0, threads=1):
    """Each array has four axes. The inputs are bhsd, and the output is bshd."""
    out = np.empty((len(q), q.shape[2], q.shape[1], v.shape[3]), np.float32)
    context = init(Memory(sum(a.nbytes for a in (q, k, v, mask, out) if a is not None) + 2**23))
    node = flash_attn_ext(context, *(_tensor(context, a) for a in (q, k, v, mask)), scale, 0, softcap)
    set_precision(node, PRECISION_F32)
    add_sinks(node, _tensor(context, sinks))
    graph = new_graph(context)
    build_forward(graph, node)
    compute(context, graph, threads)
    ctypes.memmove(out.ctypes.data, data(node), out.nbytes)
    free(context)
    return out
