"""Which steps of attention may run in 16 bits at each level, after Paddle's AMP lists. No torch here.

The lists decide the type of a step's inputs. A matmul's accumulator is declared apart from them.
"""

LEVELS = ("OD", "O1", "O2")
STEPS = ("qk_matmul", "exp", "softmax", "sums", "pv_matmul", "fused")

_ALLOWED = {"fp16": {"qk_matmul", "pv_matmul", "fused"}, "bf16": {"qk_matmul", "pv_matmul"}}
_DENIED = {"OD": set(), "O1": {"exp", "softmax", "sums"}, "O2": set()}


def in_16_bits(step: str, level: str, half: str) -> bool:
    """A step on neither list is fp32 at OD, and follows its 16-bit inputs at O1 and O2."""
    return step in _ALLOWED[half] or (level != "OD" and step not in _DENIED[level])
