"""`finite_padding`: a kernel may multiply a cache's unused slots by 0, and may give them no other weight."""

import math

import pytest
import torch
from in_process import failures

from fmha_harness import FmhaArgs, kernel

RAGGED = {"batch": 3, "num_head": 4, "num_kv_heads": 2, "head_dim": 16, "probe": "noise"}
RAGGED |= {"seq_len": 75, "seq_len_q": 2, "kv_lens": (5, 75, 30)}
FORMATS = [
    *({"precision": precision} for precision in ("fp16_fp32", "bf16", "fp32", "e4m3", "e5m2", "int8")),
    *({"precision": "fp16_fp32", "kv_precision": cache} for cache in ("e4m3", "int8", "int4")),
]


def decoded(tensor, scale):
    if tensor.dtype == torch.uint8:
        signed = tensor.view(torch.int8)
        tensor = torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)
    return tensor.float() * scale


def whole_tiles(paged, *, extra_keys=0, leak=0.0, scores_in=torch.float32, **declared):
    """It adds its mask to the scores of all of the cache, and multiplies all of V by the weights."""

    def padded(q, k, v, kv_lens, k_new=None, v_new=None, q_scale=1.0, k_scale=1.0, v_scale=1.0):
        table = torch.arange(len(k))[:, None]
        return pages(q, k, v, table, kv_lens, k_new, v_new, q_scale, k_scale, v_scale)

    def pages(q, k, v, block_table, kv_lens, k_new=None, v_new=None, q_scale=1.0, k_scale=1.0, v_scale=1.0):
        table, size = block_table.long(), k.shape[1]
        if k_new is not None:
            at = kv_lens[:, None].long() + torch.arange(q.shape[1])
            place = table.gather(1, at // size), at % size
            k[place], v[place], kv_lens = k_new, v_new, kv_lens + q.shape[1]
        if paged:
            table = torch.nn.functional.pad(table, (0, 1))  # as a load past the table that defaults to page 0
        keys, values = (
            decoded(cache[table].flatten(1, 2), scale).repeat_interleave(q.shape[2] // k.shape[2], 2)
            for cache, scale in ((k, k_scale), (v, v_scale))
        )
        scores = torch.einsum("bqhd,bkhd->bhqk", decoded(q, q_scale), keys) * q.shape[3] ** -0.5
        used = (torch.arange(keys.shape[1]) < kv_lens[:, None] + extra_keys)[:, None, None]
        weights = (scores.to(scores_in).float() + torch.where(used, 0, -math.inf)).softmax(-1)
        out = torch.einsum("bhqk,bkhd->bqhd", weights + leak * ~used, values)
        return out.to(q.dtype if q.element_size() > 1 else torch.bfloat16)

    usual = {"precisions": [each["precision"] for each in FORMATS], "kv_precisions": ("e4m3", "int8", "int4")}
    usual |= {"layout": "paged" if paged else "bshd", "devices": "cpu", "finite_padding": True}
    return kernel(**usual | declared)(pages if paged else padded)


def failed(function, *settings):
    cases = [FmhaArgs(**RAGGED | {"precision": "bf16"} | setting) for setting in settings]
    return [(case.id, answer.stdout, answer.stderr) for case, answer in failures(function, cases, hint=False)]


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("format", FORMATS, ids=lambda format: "-".join(format.values()))
def test_unused_slots_may_have_no_weight_but_zero(paged, format):
    assert failed(whole_tiles(paged), format) == []
    [(_, said, _)] = failed(whole_tiles(paged, extra_keys=1), format)
    assert "FAILED" in said


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize(("precision", "leak"), [("fp16_fp32", 1e-7), ("bf16", 1e-12), ("fp32", 1e-15)])
def test_a_tiny_weight_fails(paged, precision, leak):
    [(_, said, _)] = failed(whole_tiles(paged, leak=leak), {"precision": precision})
    assert "FAILED" in said


@pytest.mark.parametrize(
    ("paged", "declared"), [(False, {}), (True, {}), (True, {"cache": "hnd", "fused_cache": 1})]
)
def test_slots_stay_finite_under_every_probe_with_append_and_replay(paged, declared):
    function = whole_tiles(paged, replayable=True, **declared)
    assert failed(function, {"probe": None}, {"probe": None, "append": True, "precision": "fp16_fp32"}) == []


def test_the_first_page_is_finite_where_the_pages_are_far():
    assert failed(whole_tiles(True), {"probe": "far"}) == []


def test_keys_leave_16_bit_scores_finite():
    narrow = {"scores_in": torch.float16, "allows": "narrow_scores"}
    case = {"probe": None, "precision": "fp16_fp32"}
    assert failed(whole_tiles(False, **narrow), case) == []
    assert failed(whole_tiles(False, extra_keys=1, **narrow), case)


def test_check_needs_the_declaration(project):
    project.write(
        "tiles.py",
        """
        import torch
        from fmha_harness import kernel

        def undeclared(q, k, v, kv_lens):
            k, v = (t.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
            unused = (torch.arange(k.shape[2]) >= kv_lens[:, None])[:, None, None]
            scores = (q.float() @ k.mT * q.shape[3] ** -0.5).masked_fill(unused, -torch.inf)
            return (scores.softmax(-1) @ v).to(q.dtype)

        declared = kernel(finite_padding=True)(lambda q, k, v, kv_lens: undeclared(q, k, v, kv_lens))
        """,
    )
    flags = ("-b", "2", "-s", "40", "-d", "16", "-bf16", "-x-cache-slack", "5")
    assert project.cli("run", "tiles.py:declared", *flags).returncode == 0
    result = project.cli("run", "tiles.py:undeclared", *flags)
    assert (result.returncode, "is nan" in result.stdout + result.stderr) == (1, True)
