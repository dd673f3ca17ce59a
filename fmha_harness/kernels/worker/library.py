"""A shared library that exports the C entry point of csrc/fmha.h, as a kernel under the contract."""

from __future__ import annotations

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint32, c_void_p
from enum import IntFlag, auto
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.formats import is_quantized
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import masking
from fmha_harness.contract.claims import kernel
from fmha_harness.contract.limits import needed_parameters
from fmha_harness.errors import HarnessError
from fmha_harness.oracle.memory import Guarded, contiguous_strides
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import Subject

_VERSION = 1
_PRECISIONS = {"fp32": 0, "fp16": 1, "fp16_fp32": 2, "bf16": 3, "e4m3": 4, "int8": 5}
_UNSUPPORTED, _OUT_OF_MEMORY = 1, 3
_ANY_ADDRESS = 256


class FeatureBit(IntFlag):
    CAUSAL = auto()
    WINDOW_LEFT = auto()
    WINDOW_RIGHT = auto()
    CHUNKS = auto()
    MASK = auto()
    SOFTCAP = auto()
    ALIBI = auto()
    SINKS = auto()
    LSE = auto()
    DECODE_SCALES = auto()
    OUT_PRECISION = auto()
    PACKED_Q = auto()
    PACKED_KV = auto()
    Q_LENS = auto()
    KV_LENS = auto()
    PAGED_KV = auto()
    INT8_WEIGHTS = auto()


def _fields(*groups: tuple[str, Any]) -> list[tuple[str, Any]]:
    return [(name, kind) for names, kind in groups for name in names.split()]


class CTensor(ctypes.Structure):
    _fields_ = _fields(("data", c_void_p), ("batch_stride head_stride token_stride", c_int64))


class Params(ctypes.Structure):
    _fields_ = _fields(
        ("version", c_uint32),
        ("memory precision", c_int32),
        ("features", c_uint32),
        ("batch heads kv_heads s_q s_kv d dv", c_int64),
        ("q k v out", CTensor),
        ("stream", c_void_p),
        ("scale softcap", c_float),
        ("window_left window_right chunk_size", c_int64),
        ("mask lse", CTensor),
        ("alibi_slopes sinks", c_void_p),
        ("q_scale k_scale v_scale weight_scale", c_float),
        ("cu_seqlens_q cu_seqlens_kv q_lens kv_lens block_table", c_void_p),
        ("block_table_stride page_size", c_int64),
        ("out_precision", c_int32),
    )


_ARRAYS = ("alibi_slopes", "sinks", "cu_seqlens_q", "cu_seqlens_kv", "kv_lens", "block_table")


class LibrarySubject(Subject):
    """A library claims the whole contract, and refuses case by case through `fmha_supports`."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise HarnessError(f"{path} does not exist; build it (the bundled one: `fmha-harness build`)")
        library = ctypes.CDLL(str(path))
        for name in ("fmha_supports", "fmha_forward"):
            if not hasattr(library, name):
                raise HarnessError(f'it does not export {name}; define it as fmha.h declares it (extern "C")')
            getattr(library, name).argtypes = [ctypes.POINTER(Params), ctypes.c_char_p, ctypes.c_size_t]
        self._library = library
        self._problem: Problem | None = None
        # First claim everything, so that there is a problem to ask about; then only what it answered to.
        self._declare(precisions=list(_PRECISIONS), layout=("bhsd", "thd", "paged"))
        devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
        usable = [(device, found) for device in devices if (found := self._precisions_on(device))]
        if not usable:
            reason = self._ask(self.problem(FmhaArgs(precision="fp16_fp32"))) or "no reason given"
            raise HarnessError(f"it takes no plain case on {' or '.join(devices)}: {reason}")
        device, precisions = usable[0]
        plain = self._plain(precisions[0], device)[0]
        packed = self._ask(self.problem(plain._replace(batch=2, kv_lens=(1, plain.seq_len)))) is None
        layouts = ("bhsd", "thd", "paged") if packed else ("bhsd", "paged")
        self._declare(precisions=precisions, layout=layouts, devices=[name for name, _ in usable])

    def _declare(self, **declared: Any) -> None:
        @kernel(**declared, differentiable=False, refuses=lambda case: self._ask(self.problem(case)))
        def forward(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            out: Tensor,
            scale: Any = None,
            softcap: Any = None,
            alibi_slopes: Any = None,
            causal: Any = None,
            window: Any = None,
            chunk_size: Any = None,
            mask: Any = None,
            sinks: Any = None,
            cu_seqlens_q: Any = None,
            cu_seqlens_kv: Any = None,
            block_table: Any = None,
            kv_lens: Any = None,
            return_lse: Any = None,
            q_scale: float = 1.0,
            k_scale: float = 1.0,
            v_scale: float = 1.0,
        ) -> Any:
            return self._forward(locals())

        Subject.__init__(self, forward)

    def _precisions_on(self, device: str) -> list[str]:
        return [precision for precision in _PRECISIONS if self._plain(precision, device)]

    def _plain(self, precision: str, device: str) -> list[FmhaArgs]:
        cases = [
            FmhaArgs(head_dim=d, precision=precision, causal=causal, force_cpu=device == "cpu")
            for causal in (False, True)
            for d in (64, 128, 32, 256, 80, 96, 16)
        ]
        return [case for case in cases if self._ask(self.problem(case), precision) is None]

    def _ask(self, problem: Problem, precision: str | None = None) -> str | None:
        """`fmha_supports` reads no memory, so any address will do."""
        params = _describe(problem, precision or problem.precision)
        for name in ("q", "k", "v", "out", "mask", "lse"):
            width = {"v": problem.dv, "out": problem.dv, "mask": params.s_kv, "lse": 1}.get(name, problem.d)
            heads, tokens = (problem.kv_heads, params.s_kv) if name in "kv" else (problem.heads, params.s_q)
            setattr(params, name, CTensor(_ANY_ADDRESS, heads * tokens * width, tokens * width, width))
        for name in _ARRAYS:
            setattr(params, name, _ANY_ADDRESS)
        params.block_table_stride = params.s_kv // problem.page_size + 1
        status, reason = self._invoke("fmha_supports", params)
        return reason if status else None

    def call(self, problem: Problem, qkv: Any, features: Any) -> Any:
        self._problem = problem
        return super().call(problem, qkv, features)

    def _forward(self, given: dict[str, Any]) -> Any:
        problem, q, out = self._problem, given["q"], given["out"]
        assert problem is not None
        params, q_layout = _describe(problem, problem.precision), problem.q_layout
        params.batch = len(given["cu_seqlens_q"]) - 1 if q_layout == "thd" else len(q)
        if problem.layout == "bhsd":  # a ragged batch comes a few sequences at a time
            params.s_q, params.s_kv = q.shape[2], given["k"].shape[2]
        kv_layout = "bshd" if problem.layout == "paged" else problem.layout
        for name, layout in (("q", q_layout), ("out", q_layout), ("k", kv_layout), ("v", kv_layout)):
            setattr(params, name, _tensor(given[name], layout))
        for name in _ARRAYS:
            if given[name] is not None:
                setattr(params, name, given[name].data_ptr())
        if given["mask"] is not None:
            params.mask = _tensor(given["mask"], "bhsd")
        if given["block_table"] is not None:
            params.block_table_stride = given["block_table"].stride(0)
        params.q_scale, params.k_scale, params.v_scale = (given[f"{name}_scale"] for name in "qkv")
        lse = None
        if given["return_lse"]:
            shape = q.shape[1::-1] if q_layout == "thd" else q.shape[:3]
            lse = Guarded("lse", shape, torch.float32, q.device, contiguous_strides(shape))
            params.lse = _tensor(lse.view[None] if q_layout == "thd" else lse.view, "bhsd")
        if q.is_cuda:
            params.stream = torch.cuda.current_stream().cuda_stream
        status, reason = self._invoke("fmha_forward", params)
        if status:
            raise {_UNSUPPORTED: NotImplementedError, _OUT_OF_MEMORY: MemoryError}.get(status, RuntimeError)(
                reason
            )
        if lse is None:
            return out
        sums = lse.view.clone()
        lse.check_surroundings()
        return out, sums

    def _invoke(self, name: str, params: Params) -> tuple[int, str]:
        reason = ctypes.create_string_buffer(512)
        status = getattr(self._library, name)(params, reason, len(reason))
        return status, reason.value.decode(errors="replace") or f"{name} returned {status}"


def _describe(problem: Problem, precision: str) -> Params:
    """Everything but the addresses and strides."""
    mask, case = masking(problem.case), problem.case
    left, right = mask.window or (None, None)
    paged = problem.layout == "paged"
    features = {
        FeatureBit.CAUSAL: mask.causal,
        FeatureBit.WINDOW_LEFT: left is not None,
        FeatureBit.WINDOW_RIGHT: right is not None,
        FeatureBit.CHUNKS: mask.chunk_size,
        FeatureBit.MASK: mask.pattern,
        FeatureBit.SOFTCAP: case.softcap,
        FeatureBit.ALIBI: "alibi_slopes" in needed_parameters(case),
        FeatureBit.SINKS: case.sinks,
        FeatureBit.LSE: case.save_softmax,
        FeatureBit.DECODE_SCALES | FeatureBit.OUT_PRECISION: is_quantized(case),
        FeatureBit.INT8_WEIGHTS: problem.arithmetic.normalised_scale,
        FeatureBit.PACKED_Q: problem.q_layout == "thd",
        FeatureBit.PACKED_KV: problem.layout == "thd",
        FeatureBit.KV_LENS | FeatureBit.PAGED_KV: paged,
    }
    return Params(
        version=_VERSION,
        memory=int(problem.device.type != "cpu"),
        precision=_PRECISIONS[precision],
        features=sum(bit for bit, wanted in features.items() if wanted),
        batch=case.batch,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        s_q=max(group.queries for group in problem.groups),
        s_kv=max(group.keys for group in problem.groups),
        d=problem.d,
        dv=problem.dv,
        scale=problem.scale,
        softcap=case.softcap or 0,
        window_left=left or 0,
        window_right=right or 0,
        chunk_size=mask.chunk_size or 0,
        q_scale=1,
        k_scale=1,
        v_scale=1,
        weight_scale=problem.arithmetic.normalised_scale or 0,
        out_precision=_PRECISIONS[problem.format.name],
        page_size=problem.page_size if paged else 0,
    )


def _tensor(tensor: Tensor, layout: str) -> CTensor:
    strides = dict(zip(layout.replace("t", "s"), tensor.stride(), strict=False))
    # torch gives an empty tensor no address, but a library may take NULL for a missing one.
    address = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.element_size()
    return CTensor(address, strides.get("b", 0), strides["h"], strides["s"])
