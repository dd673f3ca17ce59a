"""A whole dialect. Save it as dialects/acme.py, and `fmha-harness check ./acme_attn` uses it.

A dialect may also define:

refuses(case)  A reason to skip the case, or None.
decisive(case) If the program's check would pass zeros on the case's data: a case with better data, which must
               pass too, or a reason why a pass is `unverified`. Otherwise None, which is the default.
KEYWORDS       Lines with these words reach `read` even from the middle of a flood of output.
DEVICE         A name for the device in reports, if it is not an NVIDIA GPU or the CPU.

`fmha_harness.dialects` also gives `masking(case)`, a case's causal flag, window and chunk size however they
were spelt, and `sequence_groups(case)`, its actual lengths. A file in dialects/ that starts with an
underscore, or never names the harness's package, is not run. An error in a dialect stops the run.
"""

from fmha_harness.dialects import Outcome, Reading

# Globs for the executable's file name. Your dialects are tried before the harness's.
PROGRAMS = ["acme_attn*"]
PRECISIONS = ["fp16", "bf16"]
# What `flags` spells beyond the precision, batch, heads, length and head size. A case that sets any other
# field is skipped. `min_seq_len` counts only where it shortens a sequence, and `layout` only where it is
# paged. `epsilon` and the flags that choose among NVIDIA's kernels never count.
FIELDS = ["causal"]


def flags(case):
    """The case's `extra_flags` are appended for you."""
    shape = f"{case.batch}x{case.num_head}x{case.seq_len}x{case.head_dim}"
    return [f"--type={case.precision}", f"--shape={shape}", *["--causal"] * case.causal]


def read(completed):
    """From `returncode`, `stdout` and `stderr`. A Reading may have `metrics=` too."""
    if "FAIL" in completed.stdout:
        return Reading(Outcome.MISMATCH, "it printed FAIL")
    if "PASS" in completed.stdout:
        return Reading(Outcome.PASSED)
    return Reading(Outcome.CRASH if completed.returncode else Outcome.NO_VERDICT, "it printed no verdict")
