"""Faults in current releases. Each has a script of the same name in reproducers/."""

from fmha_harness import XFail, rule, sequence_groups


@rule(kernels="*onnxruntime_attention.py:*")
def onnxruntime_reads_unused_slots(case, kernel):
    """Attention multiplies V beyond `nonpad_kv_seqlen` by a weight of 0, so NaN there spreads."""
    unused = case.cache_slack != 0 or len({group.keys for group in sequence_groups(case)}) > 1
    if unused and ("zeroed", "False") in (case.vary or ()) and kernel.version("onnxruntime") >= (1, 32):
        return XFail("NaN in unused slots of the cache spoils the output (seen in 1.32.0)", match="is nan")
    return None


@rule(kernels="*vllm_unified.py:*")
def vllm_shifts_alibi_against_sinks(case, kernel):
    """ALiBi counts from the first query, not from each. That cancels in a softmax, but not with a sink."""
    several = any(group.queries > 1 for group in sequence_groups(case))
    if case.alibi and case.sinks and several and kernel.version("vllm") >= (0, 35):
        return XFail("with ALiBi, a sink's weight depends on the row's place in its chunk (seen in 0.35.0)")
    return None
