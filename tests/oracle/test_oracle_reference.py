"""The float64 reference, against closed forms and against ONNX's own cases for its Attention operator."""

import math
import warnings

import numpy as np
import pytest
import torch
from onnx import helper

from fmha_harness import FmhaArgs
from fmha_harness.contract.claims import Claims
from fmha_harness.oracle import reference
from fmha_harness.oracle.expected import expect
from fmha_harness.oracle.inputs import Batch
from fmha_harness.oracle.problem import resolve_case


def attend(q, k, v, mask=None, slopes=None, sinks=None, **fields):
    (batch, heads, queries, d), (_, kv_heads, keys, dv) = q.shape, v.shape
    shape = {"num_kv_heads": kv_heads, "head_dim_v": dv, "seq_len_q": queries}
    case = FmhaArgs(keys, keys, d, batch, heads, "fp32", **shape, **fields)
    drawn = {"mask": mask, "alibi_slopes": slopes, "sinks": sinks}
    case = case._replace(alibi_non_causal=slopes is not None, sinks=sinks is not None)
    case = case._replace(mask_pattern=None if mask is None else "random")
    problem = resolve_case(case, Claims(layouts=("bhsd",)), torch.device("cpu"))
    arguments = {**problem.arguments, **{name: value for name, value in drawn.items() if value is not None}}
    batch = Batch(q=q, k=k, v=v, fed=(q, k, v), arguments=arguments)
    expected = expect(problem, batch, torch.arange(queries), ())
    return expected.out, expected.lse[..., 0]


def flat(queries, keys, **more):
    """With Q = 0 and V the identity, a row of the output is that row's weights."""
    out, lse = attend(
        torch.zeros(1, 1, queries, 1), torch.ones(1, 1, keys, 1), torch.eye(keys)[None, None], **more
    )
    return out[0, 0], lse[0, 0]


@pytest.mark.parametrize(
    ("fields", "picture"),
    [
        ({}, "### ###"),
        ({"causal": True}, "###. ####"),
        ({"causal": True}, ".. .. #. ##"),
        ({"window": (1, None)}, ".#### ..### ...##"),
        ({"window": (0, 1)}, "##.. .##. ..## ...#"),
        ({"sliding_window_size": 2}, "#... ##.. .##. ..##"),
        ({"sliding_window_size": 3}, "### ### ###"),
        ({"sliding_window_size": 3, "bidirectional": True}, "##.. ###. .### ..##"),
        ({"chunked_attention_size": 2}, "##... ..#.. ..##. ....#"),
        ({"chunk_size": 2}, "... ##. ##. ..#"),
    ],
)
def test_equal_scores_spell_the_mask(fields, picture):
    visible = torch.tensor([[mark == "#" for mark in row] for row in picture.split()], dtype=torch.float64)
    weights, lse = flat(*visible.shape, **fields)
    torch.testing.assert_close(weights, visible / visible.sum(1, keepdim=True).clamp(min=1))
    torch.testing.assert_close(lse, visible.sum(1).log())


def test_alibi_gives_a_geometric_series_and_a_sink_takes_its_share():
    weights, lse = flat(1, 3, slopes=torch.tensor([math.log(2)]), sinks=torch.tensor([math.log(0.25)]))
    assert weights[0].tolist() == pytest.approx([1 / 8, 1 / 4, 1 / 2])
    assert float(lse) == pytest.approx(math.log(2))


def test_two_keys_give_a_sigmoid_with_the_softcap_between_scale_and_alibi():
    q, k, v = torch.tensor([[[[3.0]]]]), torch.tensor([[[[2.0], [0.0]]]]), torch.tensor([[[[1.0], [0.0]]]])
    out, _ = attend(q, k, v, scale_bmm1=0.5, softcap=2, slopes=torch.tensor([0.25]))
    assert float(out) == pytest.approx(1 / (1 + math.exp(0.25 - 2 * math.tanh(1.5))), rel=1e-12)


def test_query_heads_are_grouped_and_blocks_change_nothing(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 6, 9, 4, generator=generator), torch.randn(2, 2, 600, 4, generator=generator)
    v = torch.arange(2.0).view(1, 2, 1, 1).expand(2, 2, 600, 3)
    assert attend(q, k, v)[0][1, :, 0, 0].tolist() == pytest.approx([0, 0, 0, 1, 1, 1])
    more = {"slopes": torch.arange(6) / 600, "sinks": torch.arange(6.0), "causal": True}
    more["mask"] = torch.rand(2, 6, 9, 600, generator=generator) < 0.5
    whole = attend(q, k, k, **more)
    monkeypatch.setitem(reference._BLOCK_ELEMENTS, "cpu", 4000)
    torch.testing.assert_close(attend(q, k, k, **more), whole)


def translate(node, arrays):
    """An ONNX case in our terms, or None if it adds a finite bias to the scores, which the contract lacks."""
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    given = iter(arrays)
    tensors = [torch.from_numpy(next(given).astype(np.float64)) if name else None for name in node.input]
    q, k, v, bias, past_k, past_v, lengths = tensors + [None] * (7 - len(tensors))
    if q.dim() == 3:
        counts = (options["q_num_heads"], options["kv_num_heads"], options["kv_num_heads"])
        q, k, v = (t.unflatten(2, (n, -1)).transpose(1, 2) for t, n in zip((q, k, v), counts, strict=True))
    past = 0 if past_k is None else past_k.shape[2]
    if past:
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    mask = torch.ones(batch, heads, queries, keys, dtype=torch.bool)
    if bias is not None:
        boolean = arrays[3].dtype == bool
        if not boolean and ((bias != 0) & (bias != -math.inf)).any():
            return None
        mask &= torch.nn.functional.pad(bias > 0 if boolean else bias == 0, (0, keys - bias.shape[-1]))
    sides = (options.get(f"{side}_window_size", -1) for side in ("left", "right"))
    fields = {
        "causal": bool(options.get("is_causal")),
        "window": tuple(None if size < 0 else size for size in sides),
        "scale_bmm1": options.get("scale"),
        "softcap": options.get("softcap"),
    }
    # We align the last query with the last key. Padding Q, or cutting K, moves that to where ONNX has it.
    calls = []
    for b in range(batch):
        used = keys if lengths is None else int(lengths[b])
        extra = used - past - queries if lengths is None else 0
        padding = (0, 0, 0, max(extra, 0)), (0, 0, 0, max(-extra, 0))
        pad = torch.nn.functional.pad
        own = [pad(q[b : b + 1], padding[0]), *(pad(t[b : b + 1, :, :used], padding[1]) for t in (k, v))]
        calls.append((*own, pad(mask[b : b + 1, :, :, :used], (0, padding[1][3], 0, padding[0][3]))))
    return calls, fields, queries


def test_onnx_attention_cases():
    # Importing the operator's module makes its cases. Collecting by name would make every operator's.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case import node
        from onnx.backend.test.case.node import attention  # noqa: F401

    compared = 0
    for case in node._NodeTestCases:
        [(arrays, (wanted, *_))], nodes = case.data_sets, case.model.graph.node
        if [each.op_type for each in nodes] != ["Attention"] or not (ours := translate(nodes[0], arrays)):
            continue
        calls, fields, queries = ours
        out = torch.cat([attend(*call, **fields)[0][:, :, :queries] for call in calls])
        out = out.transpose(1, 2).flatten(2) if wanted.ndim == 3 else out
        tolerance = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}[wanted.dtype.name]
        np.testing.assert_allclose(out, wanted.astype(np.float64), tolerance, 1e-6, err_msg=case.name)
        compared += 1
    print(f"{compared} of ONNX's cases compared")
    assert compared >= 45
