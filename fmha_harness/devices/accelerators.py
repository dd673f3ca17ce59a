"""Accelerators other than NVIDIA's GPUs, for rules and plans. None of these figures was measured by us."""

from fmha_harness.devices.device import GIB, Device

# Name, family, memory in GiB, preferred precision, precisions. Memory is what one kernel launch can use: a
# die's for an MI250X, a chip's for a TPU, a core's for Inferentia and Trainium.
# The rows start from the ai-hwaccel crate's, and follow the vendor where that differs: Trainium has 16 GiB a
# core and the first Inferentia 2; Intel's NPU has fp16; TPU v5 has int4; Gaudi, Trainium and Inferentia2 have
# fp8. Apple's and AMD's NPUs may well have 16-bit types that we could not confirm. Ascend lists only what its
# HiFloat8 quantizer is known to take.
_ROWS = (
    ("ROCm", "rocm", None, "fp16", "fp32 fp16 bf16 int8 int4"),
    ("MI250X", "rocm", 64, "fp16", "fp32 fp16 bf16 int8 int4"),
    ("MI300X", "rocm", 192, "fp16", "fp32 fp16 bf16 int8 int4 fp8"),
    ("MI355X", "rocm", 288, "fp16", "fp32 fp16 bf16 int8 int4 fp8 mxfp8 fp4"),
    ("TPU v4", "tpu", 32, "bf16", "fp32 bf16 int8"),
    ("TPU v5e", "tpu", 16, "bf16", "fp32 bf16 int8 int4"),
    ("TPU v5p", "tpu", 95, "bf16", "fp32 bf16 int8 int4"),
    ("Gaudi 2", "gaudi", 96, "bf16", "fp32 fp16 bf16 int8 fp8"),
    ("Gaudi 3", "gaudi", 128, "bf16", "fp32 fp16 bf16 int8 fp8"),
    ("Inferentia", "neuron", 2, "bf16", "fp16 bf16 int8"),
    ("Inferentia2", "neuron", 16, "bf16", "fp32 fp16 bf16 int8 fp8"),
    ("Trainium", "neuron", 16, "bf16", "fp32 fp16 bf16 int8 fp8"),
    ("Intel NPU", "npu", None, "int8", "fp16 int8 int4"),
    ("Apple NPU", "npu", None, "int8", "int8 int4"),
    ("AMD NPU", "npu", None, "int8", "int8 int4"),
    ("Qualcomm AI 100", "qaic", None, "int8", "fp16 int8 int4"),
    ("Ascend", "ascend", None, "bf16", "fp16 bf16 hif8"),
)
_SHARED_MEMORY = {"MI250X": 64 << 10, "MI300X": 64 << 10, "MI355X": 160 << 10}

ACCELERATORS = tuple(
    Device(
        name,
        memory=memory and memory * GIB,
        shared_memory=_SHARED_MEMORY.get(name),
        precisions=frozenset(types.split()),
        family=family,
        preferred=best,
    )
    for name, family, memory, best, types in _ROWS
)
