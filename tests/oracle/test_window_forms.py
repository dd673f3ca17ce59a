"""flash-attn's `window_size` and Hugging Face's `sliding_window` are passed, each in its own form."""

import math

import pytest
import torch
from in_process import caught, failures, tier_of

from fmha_harness import FmhaArgs, HarnessError, assert_attention, kernel
from fmha_harness.oracle.subject import Subject


def banded(q, k, v, left, right):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).double() for t in (k, v))
    ahead = torch.arange(k.shape[2]) - torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    scores = (q.double() @ k.mT * q.shape[-1] ** -0.5).masked_fill(
        (ahead < -left) | (ahead > right), -math.inf
    )
    return (scores.softmax(-1).nan_to_num() @ v).to(q.dtype)


def kernels(slip):
    def flash(q, k, v, causal=False, window_size=(-1, -1)):
        left, right = (math.inf if side == -1 else side for side in window_size)
        return banded(q, k, v, left + slip, 0 if causal else right)

    def flash_4(q, k, v, window_size=(None, None)):
        left, right = (math.inf if side is None else side for side in window_size)
        return banded(q, k, v, left + slip, right)

    def hugging_face(q, k, v, is_causal=False, sliding_window=None):
        assert is_causal or sliding_window is None
        return banded(q, k, v, (sliding_window or math.inf) - 1 + slip, 0 if is_causal else math.inf)

    def implies_causal(q, k, v, sliding_window=-1):
        sides = (sliding_window - 1 + slip, 0) if sliding_window > 0 else (math.inf, math.inf)
        return banded(q, k, v, *sides)

    return flash, flash_4, hugging_face, implies_causal


@pytest.mark.parametrize("which", range(4))
def test_the_right_reading_passes_and_one_key_more_fails(which):
    right, wrong = kernels(0)[which], kernels(1)[which]
    small = [case for case in tier_of(right) if case.seq_len * case.batch * case.num_head < 2000]
    cases = [*[case for case in small if case.window][:12], *[case for case in small if not case.window][:3]]
    assert list(failures(right, cases)) == []
    assert next(caught(wrong, cases, hint=False))[0].window


def test_a_name_with_another_meaning_is_left_alone():
    case = FmhaArgs(window=(3, 0))
    assert "no parameter named window" in Subject(lambda q, k, v, window_size=7: q).refusal(case)
    unclaimed = kernel(unclaims="sliding_window")(lambda q, k, v, sliding_window=None: q)
    assert "no parameter named window" in Subject(unclaimed).refusal(case)
    assert "ends at a row's own key" in Subject(kernels(0)[2]).refusal(FmhaArgs(window=(3, 2)))


def test_assert_attention_takes_both():
    q, k, v = torch.randn(3, 1, 2, 20, 16, generator=torch.Generator().manual_seed(0)).half()
    out = banded(q, k, v, 3, 0)
    assert assert_attention(out, q, k, v, sliding_window=4) < 1
    assert assert_attention(out, q, k, v, causal=True, window_size=(3, -1)) < 1
    with pytest.raises(AssertionError, match="one key too narrow"):
        assert_attention(out, q, k, v, sliding_window=5)
    with pytest.raises(HarnessError, match="without a causal mask"):
        assert_attention(out, q, k, v, causal=False, sliding_window=4)
