"""The last line of `check`, and its list of what was not tested."""

import json

import pytest

pytestmark = pytest.mark.slow

SMALL = 'head_dims=[16], heads=[1, 2], batches=[1, 2], precisions="bf16"'
SOURCE = """
import torch
from fmha_harness import kernel

def right(q, k, v, scale, causal=False, softcap=None):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for t in (k, v))
    scores = q.float() @ k.mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(k.shape[2] - q.shape[2] + 1)
    return (scores.softmax(-1).nan_to_num() @ v).to(q.dtype)
"""


def check(project, source, *options):
    project.write("mine.py", SOURCE + source)
    run = project.cli("check", "mine.py:attention", "-v", "--no-shrink", *options)
    return run.returncode, run.stdout.splitlines()[-1], run.stdout


def test_the_verdict_names_what_a_green_run_does_not_cover(project):
    project.write(
        "rules/capped.py",
        """
        from fmha_harness import XFail, rule

        @rule(kernels="*")
        def capped(case):
            return XFail("it ignores the cap", strict=False) if case.softcap else None

        @rule(kernels="*")
        def low_cap(case):
            return case._replace(softcap=1.0, probe=None) if case.softcap else None
        """,
    )
    source = f"""
@kernel({SMALL}, query_lens=range(2, 40), key_lens=range(8, 200))
def attention(q, k, v, scale, softcap=None, temperature=1.0):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
    return out * (not softcap)
"""
    code, line, text = check(project, source)
    assert (code, line.partition(":")[0]) == (0, "OK"), text
    for words in ("never given a value: temperature", "only xfailed: softcap", "torch's own attention"):
        assert words in line
    assert "scales of 0 or less: left to --tier full" in text
    assert "races, stray reads" in text
    assert "rows compared: 100.0%" in text


def test_pairs_that_the_contract_skips_are_listed(project):
    source = "def attention(q, k, v, dropout_p=0.0, topk_indices=None): ..."
    _, _, text = check(project, source, "--dry-run")
    assert "top-k with dropout: the oracle can't read a dropout mask under top-k" in text


def test_a_right_kernel_with_16_bit_sums_is_verified_on_every_path(project):
    source = f"""
@kernel({SMALL}, accumulator="bf16", query_lens=1)
def attention(q, k, v, scale, softcap=None):
    if k.shape[2] > 8192:
        return right(q, k, v, scale, softcap=softcap)
    return right(q, k, v, scale, False, softcap)
"""
    code, line, text = check(project, source)
    assert (code, line.partition(":")[0]) == (0, "OK"), text


def test_a_path_or_regime_with_only_unverified_cases_is_not_green(project):
    project.write(
        "rules/capped.py",
        """
        from fmha_harness import rule

        @rule(kernels="*")
        def capped(case):
            return case._replace(softcap=1.0, probe="noise") if case.seq_len >= 2048 else None
        """,
    )
    source = f"""
@kernel({SMALL}, accumulator="bf16", level="O2", query_lens=1, key_lens=[range(200), 16384])
def attention(q, k, v, scale, softcap=None):
    return q * 0 if k.shape[2] >= 2048 else right(q, k, v, scale, softcap=softcap)
"""
    code, line, text = check(project, source)
    assert (code, line.partition(":")[0]) == (1, "UNVERIFIED"), text
    assert "the regime long decode; the dispatch path of bf16-" in line


def test_a_kind_of_layer_without_a_case_is_not_green(project):
    config = {"model_type": "mistral", "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config["sliding_window"] = 64
    project.write(
        "config.json", json.dumps(config | {"layer_types": ["sliding_attention", "full_attention"]})
    )
    source = "@kernel(query_lens=range(1, 9))\ndef attention(q, k, v, scale): return right(q, k, v, scale)"
    code, line, text = check(project, source, "--model=config.json")
    assert (code, line.partition(":")[0]) == (1, "UNVERIFIED"), text
    assert line.count("the model's layers") == 1
    assert "window=(63, 0)" in line
    project.write("config.json", json.dumps(config | {"sliding_window": None}))
    code, line, text = check(project, source, "--model=config.json")
    assert (code, "only the model's decode is verified" in line) == (0, True), text
