"""Calls the C entry point through ctypes, with the struct and the constants read from fmha.h itself."""

import ctypes
import re

import numpy as np

from fmha_harness.bundled import CSRC

_HEADER = re.sub(r"/\*.*?\*/", "", (CSRC / "fmha.h").read_text(), flags=re.DOTALL)
_TYPES = {"uint32_t": ctypes.c_uint32, "int32_t": ctypes.c_int32, "int64_t": ctypes.c_int64}
_TYPES["float"] = ctypes.c_float

FMHA = {
    name: int(value) << int(shift or 0)
    for name, value, shift in re.findall(r"FMHA_(\w+) = (\d+)(?: << (\d+))?", _HEADER)
}


def _struct(name):
    body = re.search(rf"struct {name} {{(.*?)}}", _HEADER, re.DOTALL)[1]
    fields = [
        (field.strip(" *"), ctypes.c_void_p if "*" in field else _TYPES[kind])
        for kind, names in re.findall(r"(?:const )?(\w+) (.*?);", body)
        for field in names.split(",")
    ]
    _TYPES[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return _TYPES[name]


Tensor, Params = _struct("fmha_tensor"), _struct("fmha_params")


def tensor(array):
    return Tensor(array.ctypes.data, *(stride // array.itemsize for stride in array.strides[:3]))


def dense(q, k, v, out, precision, *features, **fields):
    """The arrays are [batch, heads, tokens, size], and must outlive the result."""
    (batch, heads, s_q, d), (_, kv_heads, s_kv, dv) = q.shape, v.shape
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "s_q": s_q, "s_kv": s_kv, "d": d, "dv": dv}
    tensors = {"q": tensor(q), "k": tensor(k), "v": tensor(v), "out": tensor(out)}
    bits = sum(FMHA[feature] for feature in features)
    usual = {"version": 1, "precision": FMHA[precision], "features": bits, "scale": d**-0.5}
    return Params(**{**usual, **sizes, **tensors, **fields})


class Library:
    def __init__(self, path):
        self.dll = ctypes.CDLL(str(path))

    def call(self, function, params):
        reason = ctypes.create_string_buffer(256)
        status = getattr(self.dll, function)(ctypes.byref(params), reason, ctypes.c_size_t(len(reason)))
        return status, reason.value.decode()

    def attend(self, q, k, v, precision, *features, out_type=np.float32, **fields):
        """By default the output is fp32, so that its rounding hides nothing."""
        out = np.full((*q.shape[:3], v.shape[3]), 99, out_type)
        if precision != "FP32" or "out_precision" in fields:
            features = (*features, "OUT_PRECISION")
        assert self.call("fmha_forward", dense(q, k, v, out, precision, *features, **fields)) == (0, "")
        return out


def attention(q, k, v, scale, visible=True, softcap=None):
    """In float64. Returns the output and the log of each denominator."""
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], axis=1) for x in (q, k, v))
    scores = float(np.float32(scale)) * (q @ k.swapaxes(2, 3))
    scores = np.where(visible, softcap * np.tanh(scores / softcap) if softcap else scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=3, keepdims=True)
    return np.exp(scores - np.where(np.isinf(lse), 0, lse)) @ v, lse[..., 0]
