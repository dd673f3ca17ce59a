"""What a launch is expected to need. These figures order and admit launches; they never skip one."""

from fmha_harness.cases.args import Case
from fmha_harness.cases.geometry import flops, query_length
from fmha_harness.devices.device import Device

_CONTEXT_BYTES = 512 << 20
_TENSOR_COPIES = 4
"""The kernel's, the reference's, and their transposes or guard bands."""
_SCORE_COPIES = 3
"""A reference that is not fused keeps the scores, the weights and a scratch buffer."""
_START_FLOPS_GPU = 10**10
_START_FLOPS_CPU = 10**7


def memory_needed(case: Case, *, holds_scores: bool = True) -> int:
    """Bytes of GPU memory, counting every element at four bytes."""
    case = case.as_fmha()
    queries, keys = query_length(case), case.seq_len
    tensors = case.num_head * (queries + keys) * (case.head_dim + (case.head_dim_v or case.head_dim))
    scores = queries * keys * (_SCORE_COPIES * case.num_head + 1) if holds_scores else 0  # and one mask
    return _CONTEXT_BYTES + 4 * case.batch * (_TENSOR_COPIES * tensors + scores)


def cost(case: Case, device: Device) -> int:
    """The case's work in FLOP, plus what could be done in the time that a launch takes to start."""
    return flops(case) + (_START_FLOPS_GPU if device.is_gpu else _START_FLOPS_CPU)
