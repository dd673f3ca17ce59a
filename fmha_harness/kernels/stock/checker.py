"""The limits of the check in NVIDIA's binary. Outside them it aborts, or fails a kernel that is right."""

from typing import Any

from fmha_harness.cases.args import FmhaArgs

LENGTHS = (32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)
"""The only values of -s for which its reference has a softmax."""


def objection(case: FmhaArgs) -> str | None:
    """Why the checker's answer to this case would say nothing of the kernel."""
    if case.skip_checks:
        return None
    if case.seq_len not in LENGTHS:
        return f"NVIDIA's checker has no softmax for s = {case.seq_len}"
    if min(case.min_seq_len, case.seq_len) < (case.seq_len_q or 0):
        return "NVIDIA's checker misaligns its reference when a sequence is shorter than -s-q"
    return None


def ignored_flags(case: FmhaArgs) -> dict[str, str]:
    """The fields that are set but change nothing in the binary, each with its flag."""
    candidates = (
        ("dropout", case.dropout is not None, "-dropout"),
        ("scale_bmm1", case.scale_bmm1 == 0, "-scale-bmm1 0"),
        ("force_flash_attention", case.force_flash_attention, "-force-flash-attention"),
        ("sliding_window_size", (case.sliding_window_size or -1) >= case.seq_len, "a window of s or more"),
        (
            "tokens_per_block",
            case.tokens_per_block and case.layout != "paged_kv",
            "a page size without pages",
        ),
    )
    return {field: flag for field, is_ignored, flag in candidates if is_ignored}


def answerable(case: FmhaArgs) -> FmhaArgs | None:
    """The nearest case that the checker answers, with no ignored flag. None if there is none.

    Sequences of one length keep it, through -min-s and -fix-s. Ragged ones may grow to the next s.
    """
    changes: dict[str, Any] = {field: case.table.defaults[field] for field in ignored_flags(case)}
    if objection(case):
        padded = next((length for length in LENGTHS if length >= case.seq_len), None)
        if padded is None or (case.seq_len_q or 0) > case.seq_len:
            return None
        shortest = min(max(case.min_seq_len, case.seq_len_q or 1), case.seq_len)
        exact = case.fix_s or shortest == case.seq_len < padded
        changes |= {"seq_len": padded, "min_seq_len": shortest, "fix_s": exact}
    return case._replace(**changes) if changes else case
