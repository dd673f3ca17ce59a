"""ONNX Runtime's `Attention` of opset 24, over a padded cache."""

from _masks import merged
from _onnx import DECLARED, NOT_EMPTY, run

from fmha_harness import kernel


@kernel(
    precisions=("fp32", "fp16_fp32"),
    refuses=lambda case: None if case.scale_bmm1 is None or case.scale_bmm1 > 0 else "its scale is positive",
    allows="narrow_scores",  # in fp16 it keeps the scores in 16 bits
    finite_padding=True,  # it multiplies the slots beyond a length by 0
    **NOT_EMPTY,
    **DECLARED,
)
def attention(q, k, v, scale, kv_lens, causal=False, softcap=None, mask=None, bias=None):
    inputs = {0: q, 1: k, 2: v, 3: merged(q.shape[2], k.shape[2], False, mask, bias), 6: kv_lens.long()}
    return run("Attention", inputs, scale=float(scale), is_causal=int(causal), softcap=float(softcap or 0))
