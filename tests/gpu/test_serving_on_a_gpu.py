"""CUDA graphs, and the oracle's features on CUDA tensors."""

from pathlib import Path

import pytest

DECODE = """
import torch
from fmha_harness import kernel

@kernel(replayable=True)
def attention(q, k, v, kv_lens, scale, plans={{}}):
    {}
    live = torch.arange(k.shape[2], device="cuda") < kv_lens[:, None, None, None]
    scores = (q.float() @ k.float().mT * scale).masked_fill(~live, -torch.inf)
    return (scores.softmax(-1) @ v.float().masked_fill(~live.mT, 0)).to(q.dtype)
"""
FLAGS = "-bf16 -b 3 -h 2 -s 300 -s-q 1 -x-kv-lens 300,17,90"


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("", "SUCCESS"),
        (
            "kv_lens = plans.setdefault(id(kv_lens), (kv_lens, kv_lens.clone()))[1]",
            "captured call is replayed",
        ),
        ("k, v = (t[:, :, : int(kv_lens.max())] for t in (k, v))", "while it was captured in a CUDA graph"),
    ],
    ids=["right", "stale_plan", "read_on_the_host"],
)
def test_a_replayable_kernel_is_captured_in_a_graph(project, step, words):
    project.write("mine.py", DECODE.format(step))
    result = project.cli("run", "mine.py:attention", *FLAGS.split())
    assert words in result.stdout + result.stderr
    assert result.returncode == (words != "SUCCESS")


@pytest.mark.parametrize("name", ["everything", "every_declaration", "mla"])
def test_the_features_hold_on_cuda(project, name):
    source = f"""
        import functools, sys, torch
        from dataclasses import replace
        sys.path.insert(0, {str(Path(__file__).parents[1] / "oracle")!r})
        import zoo_serving

        plain = zoo_serving.CORRECT[{name!r}](replayable=False)

        @functools.wraps(plain)
        def attention(*args, **kwargs):
            with torch.device("cuda"):
                return plain(*args, **kwargs)

        declared = plain.fmha_declaration
        attention.fmha_declaration = replace(declared, claims=replace(declared.claims, devices=("cuda",)))
    """
    project.write("mine.py", source)
    result = project.cli("check", "mine.py:attention", "--shard", "1/2")
    assert result.returncode == 0, result.stdout + result.stderr
