"""A function's wrapper must pass the oracle, and must fail when the function is at fault."""

import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
sys.path.insert(0, str(Path(__file__).parent))

import foreign_kernels as foreign  # noqa: E402

from fmha_harness import FmhaArgs  # noqa: E402
from fmha_harness.calling import KernelRaised  # noqa: E402
from fmha_harness.conventions.bench import Bench  # noqa: E402
from fmha_harness.conventions.source import wrapper  # noqa: E402
from fmha_harness.conventions.study import notes, study  # noqa: E402
from fmha_harness.oracle.examine import examine  # noqa: E402
from fmha_harness.oracle.subject import Subject  # noqa: E402


def adapted(function):
    draft = study(function, Bench(function), "cpu")
    source, scope = wrapper(draft, notes(draft), "pass"), {"theirs": function}
    exec(source, scope)
    return Subject(scope["attention"]), source


def case(queries=96, keys=96, **more):
    fields = {"batch": 2, "num_head": 2, "head_dim": 32, "precision": "fp16_fp32", "probe": "noise"}
    return FmhaArgs(
        seq_len=keys, min_seq_len=keys, seq_len_q=queries, **fields | {"layout": "separate_q_k_v"} | more
    )


def passes(subject, case):
    assert subject.refusal(case) is None
    try:
        return examine(subject, subject.problem(case)).fault is None
    except KernelRaised:
        return False


GROUPED = {"num_head": 4, "num_kv_heads": 2}
RAGGED = {"q_lens": (5, 40), "kv_lens": (130, 23)}
QUICK = {
    "flash": case(130, 70, causal=True, window=(9, 4), softcap=5.0, save_softmax=True, **GROUPED),
    "csr_prefill": case(40, 130, causal=True, window=(9, 0), save_softmax=True, **RAGGED, **GROUPED),
    "tutorial": case(160, 160, causal=True, scale_bmm1=0.3),
    "eager": case(33, 70, mask_pattern="empty_rows", **GROUPED),
}
OTHERS = {
    "varlen": case(40, 130, causal=True, save_softmax=True, **RAGGED),
    "kvcache": case(5, 130, causal=True, kv_lens=(130, 23)),
    "paged_decode": case(1, 130, kv_lens=(130, 23), **GROUPED),
    "megatron": case(33, 70, mask_pattern="random"),
    "flat_top_left": case(90, 70, causal=True),
    "mistral": case(33, 70, causal=True, window=(9, 0), sinks=True),
    "into_a_buffer": case(33, 70, causal=True, window=(9, 0), scale_bmm1=0.3, save_softmax=True),
    "qkv_packed": case(70, 70, causal=True),
    "Unscaled": case(33, 70, scale_bmm1=0.3),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_the_wrapper_passes_and_hides_no_fault(name, monkeypatch):
    function, hard = getattr(foreign, name), (QUICK | OTHERS)[name]
    subject, source = adapted(function() if isinstance(function, type) else function)
    assert "WRONG" not in source
    assert passes(subject, hard)
    monkeypatch.setattr(foreign, "attend", foreign.spoilt(foreign.attend))
    assert not passes(subject, hard)


def test_a_builtin_without_a_signature_and_with_a_top_left_mask():
    subject, source = adapted(torch.nn.functional.scaled_dot_product_attention)
    assert "top left" in source
    no_keys = case(5, 0, head_dim=64, probe=None)  # some releases give NaN there, if Q is large
    assert subject.refusal(no_keys) or passes(subject, no_keys)
    assert passes(subject, case(33, 70, causal=True, **GROUPED))
    assert passes(subject, case(70, 33, causal=True, mask_pattern="random", head_dim_v=16))


def wrong_at_some_sizes(q, k, v):
    if q.shape[-1] == 40:
        raise IndexError("a stumble, and no refusal")
    whole = k.shape[2] // 32 * 32 or None
    return foreign.attend(q, k[:, :, :whole], v[:, :, :whole])[0]


def mask_too_wide(a, b, c, causal=False):
    return foreign.attend(a, b, c, visible=foreign.band(a.shape[2], b.shape[2], -1, 1 if causal else -1))[0]


def several_wrong_paths(q, k, v, sm_scale=None, causal=False, mask=None, window_size=(-1, -1)):
    left, right = window_size
    visible = foreign.band(q.shape[2], k.shape[2], left + (left > 0), 0 if causal else right)
    return foreign.attend(q, k, v, None, visible if mask is None else mask)[0]


@pytest.mark.parametrize(
    ("function", "failing"),
    [
        (wrong_at_some_sizes, [case(70, 70), case(64, 64, head_dim=40)]),
        (mask_too_wide, [case(causal=True)]),
        (
            several_wrong_paths,
            [case(scale_bmm1=0.3), case(window=(9, 4)), case(causal=True, mask_pattern="random")],
        ),
    ],
)
def test_a_fault_never_becomes_a_convention_or_a_limit(function, failing):
    subject, source = adapted(function)
    assert "WRONG" in source
    assert passes(subject, case(64, 64))
    assert not any(passes(subject, one) for one in failing)


def test_rounded_scores_get_an_allowance_for_review():
    def narrow(q, k, v, scale):
        assert q.dtype == torch.bfloat16
        assert q.shape[1] == k.shape[1]
        scores = (q.float() @ k.float().mT * scale).to(q.dtype)
        return (scores.float().softmax(-1) @ v.float()).to(q.dtype)

    subject, source = adapted(narrow)
    assert subject.claims.allows == ("narrow_scores",)
    assert "REVIEW: It is within the bound only if" in source
