"""AMD composable_kernel's `tile_example_fmha_fwd`, from example/ck_tile/01_fmha."""

import re

from fmha_harness import FmhaArgs
from fmha_harness.dialects import Completed, Outcome, Reading, masking, sequence_groups

PROGRAMS = ["tile_example_fmha_fwd"]
DEVICE = "AMD GPU"
PRECISIONS = {"fp16": "fp16", "fp16_fp32": "fp16", "bf16": "bf16", "fp32": "fp32"}
FIELDS = [
    *("min_seq_len", "fix_s", "seq_len_q", "q_lens", "kv_lens", "num_kv_heads", "head_dim_v"),
    *("causal", "sliding_or_chunked_causal", "bidirectional", "sliding_window_size", "window"),
    *("scale_bmm1", "softcap", "alibi", "alibi_non_causal", "dropout_p", "save_softmax"),
    *("layout", "tokens_per_block", "seed", "runs", "warm_up_runs"),
]
KEYWORDS = ["valid:", "not supported yet", "no such arg", "ignoring the", "out of memory"]

_PAGE = 128
# Its exit code can't tell a missing kernel from a wrong result, and it passes without an option that
# its build lacks.
_REFUSED = re.compile(r"not supported yet|no such arg:.*|Unsupported precision.*|.*ignoring the '\w+' option")
_TIMES = re.compile(r"([\d.]+) ms, ([\d.]+) TFlops, ([\d.]+) GB/s")


def refuses(case: FmhaArgs) -> str | None:
    limits = (
        (max(case.head_dim, case.head_dim_v or 0) > 256, "its kernels stop at d = 256"),
        (case.scale_bmm1 == 0, "it takes a scale of 0 to mean the default"),
        (case.softcap and (case.alibi or case.alibi_non_causal), "it builds no softcap beside a bias"),
        ((case.tokens_per_block or 0) % _PAGE, f"its pages are multiples of {_PAGE} tokens"),
        (any(0 in group for group in sequence_groups(case)), "some of its versions take no empty sequence"),
    )
    return next((reason for exceeded, reason in limits if exceeded), None)


def flags(case: FmhaArgs) -> list[str]:
    """An option that is off is left out, since older builds lack some."""
    groups, mask = sequence_groups(case), masking(case)
    left, right = (-1 if side is None else side for side in mask.window or (None, None))
    values = {
        "prec": PRECISIONS[case.precision],
        "mode": int(len(groups) > 1),
        "b": case.batch,
        "h": case.num_head,
        "h_k": case.num_kv_heads,
        "s": ",".join(str(group.queries) for group in groups),
        "s_k": ",".join(str(group.keys) for group in groups),
        "d": case.head_dim,
        "d_v": case.head_dim_v,
        # `b` aligns the mask at the bottom right, as we do.
        "mask": f"b:{left},{0 if mask.causal else right}" if mask.window else "b" if mask.causal else None,
        "scale_s": case.scale_bmm1,
        "logits_soft_cap": case.softcap or None,
        "bias": "a" if case.alibi or case.alibi_non_causal else None,
        "p_drop": case.dropout_p or None,
        "lse": 1 if case.save_softmax else None,
        "page_block_size": (case.tokens_per_block or _PAGE) if case.layout == "paged_kv" else None,
        "seed": case.seed or None,  # its 0 asks for other inputs on every run
        "warmup": case.warm_up_runs or 0,
        "repeat": case.runs or 1,
        "v": 1,
    }
    return [f"-{name}={value}" for name, value in values.items() if value is not None]


def decisive(case: FmhaArgs) -> FmhaArgs:
    """Its default V is uniform on [0, 1], so no row averages to within its tolerance of zero. Others may."""
    others = tuple(flag for flag in case.extra_flags if not flag.startswith("-init="))
    return case._replace(extra_flags=others)


def read(completed: Completed) -> Reading:
    if refused := _REFUSED.search(f"{completed.stdout}\n{completed.stderr}"):
        return Reading(Outcome.UNSUPPORTED, refused[0])
    code, complaint = completed.returncode, completed.stderr.strip().partition("\n")[0][:300]
    verdicts = set(re.findall(r"\bvalid:([yn])\b", completed.stdout))
    if "n" in verdicts:
        return Reading(Outcome.MISMATCH, complaint or "the kernel's output failed its check")
    if verdicts:
        metrics = {}
        if times := _TIMES.search(completed.stdout):
            metrics = {
                "time_us": 1000 * float(times[1]),
                "tflops": float(times[2]),
                "gb_per_s": float(times[3]),
            }
        return Reading(Outcome.PASSED, metrics=metrics)
    if code == 0:
        return Reading(Outcome.NO_VERDICT, "exit code 0 without `valid:y` or `valid:n`")
    if "out of memory" in completed.stderr or "bad_alloc" in completed.stderr:
        return Reading(Outcome.OOM, complaint)
    return Reading(Outcome.UNSUPPORTED if code == 255 else Outcome.CRASH, complaint or f"exit code {code}")
