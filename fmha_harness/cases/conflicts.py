"""Combinations of fields that have no meaning. What one kernel can't do is a rule, not a conflict."""

from fmha_harness.attention.precision.recipes import QUANTIZERS, find_recipe
from fmha_harness.cases.fields import FmhaFields
from fmha_harness.errors import CaseError, suggest

_EXCLUSIVE = (
    ("causal", "sliding_or_chunked_causal", "bidirectional", "custom_mask"),
    ("sliding_window_size", "window", "chunked_attention_size", "chunk_size"),
    ("bidirectional", "chunked_attention_size"),
    ("alibi", "alibi_non_causal"),
    ("custom_mask", "mask_pattern"),
    ("force_cpu", "torch_device"),
    ("recipe", "kv_precision"),
)
_EXCLUSIVE_INDICES = [[FmhaFields._fields.index(name) for name in group] for group in _EXCLUSIVE]


def refuse_conflicts(case: FmhaFields) -> None:
    for group in _EXCLUSIVE_INDICES:
        chosen = [index for index in group if case[index]]
        if len(chosen) > 1:
            first, second = (f"{case._fields[index]}={case[index]!r}" for index in chosen[:2])
            raise CaseError(f"{first} and {second} exclude each other; keep one")
    if case.num_kv_heads is not None and case.num_head % case.num_kv_heads:
        raise CaseError(f"num_kv_heads={case.num_kv_heads} must divide num_head={case.num_head}")
    if (case.dropout_p or 0) >= 1:
        raise CaseError(f"dropout_p={case.dropout_p} must be below 1")
    if case.recipe is not None:
        find_recipe(case.recipe)
    if case.quantizer is not None and case.quantizer not in QUANTIZERS:
        raise CaseError(f"quantizer={case.quantizer!r} is not known; {suggest(case.quantizer, QUANTIZERS)}")
    chunk = case.chunked_attention_size
    if chunk is not None and chunk & (chunk - 1):
        raise CaseError(f"chunked_attention_size={chunk} must be a power of two; chunk_size takes any size")
    if case.q_lens is not None:
        _refuse_lengths(case, "q_lens", "seq_len" if case.seq_len_q is None else "seq_len_q")
    if case.kv_lens is not None:
        _refuse_lengths(case, "kv_lens", "seq_len")


def _refuse_lengths(case: FmhaFields, name: str, limit_name: str) -> None:
    lengths, limit = getattr(case, name), getattr(case, limit_name)
    if len(lengths) != case.batch:
        raise CaseError(f"{name} holds {len(lengths)} lengths, but must hold batch={case.batch}")
    if max(lengths) > limit:
        raise CaseError(f"{name} holds {max(lengths)}, which is above {limit_name}={limit}")
