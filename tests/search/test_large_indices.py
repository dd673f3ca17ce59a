"""Smoke reaches past 16 and 32 bits within the machine's memory, and says what it had to leave out."""

import pytest

KERNELS = """
    import time
    import torch
    from fmha_harness import kernel

    def only_large(case):
        is_large = case.probe in ("far", "farther") or case.batch > 500 or case.num_head > 200
        is_small = case.seq_len < 200 and case.batch < 6 and case.num_head < 6
        return None if is_large or is_small else "too plain"

    SMALL = dict(precisions="bf16", head_dims=[16], query_lens=[1], refuses=only_large)
    small = kernel(**SMALL)

    def attend(q, k, v):
        k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        return ((q.float() @ k.mT / 4).softmax(-1) @ v).to(q.dtype)

    @small
    def batch_on_the_second_axis(q, k, v):
        if len(q) > 65535:
            raise RuntimeError("invalid configuration argument")
        return attend(q, k, v)

    @small
    def unsigned_offsets(q, k, v):
        return attend(q, k, v if (len(v) - 1) * v.stride(0) < 2**32 else v.roll(1, 0))

    @small
    def slow_on_large_batches(q, k, v):
        time.sleep(len(q) * q.shape[1] * 3e-4 * (len(q) > 500 or q.shape[1] > 200))
        return attend(q, k, v)

    @kernel(**SMALL, page_sizes=[16], layout="paged", batches=[1, 5], heads=[1])
    def copies_the_pool(q, k, v, block_table, kv_lens):
        k, v = k.float(), v.float()
        def one(row, pages, keys):
            kv = (x[pages].flatten(0, 1)[None, :keys].transpose(1, 2) for x in (k, v))
            return attend(row[None].transpose(1, 2), *kv).transpose(1, 2)
        return torch.cat([*map(one, q, block_table, kv_lens)])
    """


def check(project, name, *options):
    project.write("mine.py", KERNELS)
    run = project.cli("check", f"mine.py:{name}", *options)
    return run.returncode, " ".join((run.stdout + run.stderr).split())


@pytest.mark.slow
def test_a_grid_past_its_limit_is_found(project):
    code, text = check(project, "batch_on_the_second_axis", "-x", "--no-shrink")
    assert code == 1, text
    assert "-b 65552" in text


@pytest.mark.slow
def test_a_finding_names_the_offset(project):
    code, text = check(project, "unsigned_offsets")
    assert code == 1, text
    assert "1. wrong: wrong output with offsets past 2^32 elements" in text


@pytest.mark.slow
def test_a_grid_that_would_take_long_is_left_out_and_named(project):
    code, text = check(project, "slow_on_large_batches")
    assert code == 0, text
    assert "grids past 65,535, as it would take about" in text


@pytest.mark.slow
def test_a_kernel_that_copies_its_pool_is_stopped_and_passes(project):
    code, text = check(project, "copies_the_pool")
    assert code == 0, text
    assert "offsets past 2^31, offsets past 2^32, as it copies its whole input" in text
