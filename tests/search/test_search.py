"""The search through `check`, on small kernels that take few sizes, so that their cases are cheap."""

import time

import pytest

from fmha_harness import FmhaArgs, check_kernel

KERNELS = """
    import torch
    from fmha_harness import kernel

    def attend(q, k, v, scale):
        k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        return ((q.float() @ k.mT * scale).softmax(-1) @ v).to(q.dtype)

    def short_decode(case):
        takes = case.seq_len_q == 1 and 0 < case.seq_len < 700 and not case.kv_lens
        return None if takes else "short decode only"

    @kernel(precisions="bf16", head_dims=[16], heads=[2], batches=[1, 2], refuses=short_decode)
    def split(q, k, v, scale, temperature=None):
        if k.shape[2] > 333:
            k, v = k.flip(2), v.flip(2)
        return attend(q, k, v, scale)

    def any_shape(q, k, v, scale):
        return attend(q, k, v, scale)
    """


@pytest.mark.slow
def test_it_finds_a_threshold_goes_on_for_a_time_and_says_what_it_left(project):
    project.write("mine.py", KERNELS)
    started = time.monotonic()
    run = project.cli("check", "mine.py:split", "-v", "--time=15", "--report=report.jsonl")
    assert run.returncode == 0, run.stdout + run.stderr
    assert time.monotonic() - started > 15
    assert "it changes at keys 333|334" in run.stdout
    gaps = run.stdout.partition("Not tested:")[2].splitlines()
    assert any("temperature: left at its default" in line for line in gaps)
    assert any("chunked prefill" in line and line.endswith("short decode only") for line in gaps)
    ids = [case["id"] for case in project.cases()]
    assert len(ids) == len(set(ids))


def test_a_model_fixes_the_heads_in_every_regime(project):
    project.write("mine.py", KERNELS)
    config = '{"model_type": "qwen3", "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 24}'
    model = project.write("config.json", config)
    report = project.path / "report.jsonl"
    check_kernel(f"{project.path}/mine.py:any_shape", model=str(model), tp=2, dry_run=True, report=report)
    commands = [case["argv"] for case in project.cases()]
    cases = [FmhaArgs.from_flags(argv[argv.index("run") + 2 :]) for argv in commands]
    assert {(case.num_head, case.num_kv_heads, case.head_dim) for case in cases} == {(6, 2, 24)}
    assert any(case.seq_len_q == 1 and case.seq_len >= 2048 for case in cases)
    assert any(case.seq_len_q is None and case.seq_len >= 128 for case in cases)
