"""Diagnosis, on a sample of the zoo and on faults that the zoo lacks. A benchmark takes the whole zoo."""

import pytest
import torch
from zoo_scoring import RIGHT_NAMES, failure, length, shrunk, subject_of, zoo, zoo_serving

from fmha_harness import FmhaArgs, kernel
from fmha_harness.diagnosis.diagnose import diagnose
from fmha_harness.oracle.subject import Subject
from fmha_harness.search.axes import heads, lengths


def case_of(queries, keys, **fields):
    return FmhaArgs(**{"precision": "bf16", "head_dim": 24, "num_head": 2} | lengths(queries, keys) | fields)


def mutant(change):
    """Plain attention, whose output `change` may spoil. It is also given the means to start afresh."""

    def right(q, k, v, scale, hidden=None):
        scores = q.double() @ k.double().mT * scale
        return (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1) @ v.double()

    @kernel(devices="cpu")
    def attention(q, k, v, scale):
        return change(right(q, k, v, scale), right, q, k, v, scale).to(q.dtype)

    return Subject(attention)


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("causal_top_left", case_of(1, 2, causal=True)),
        ("last_partial_tile_dropped", case_of(1, 65, causal=True)),
        ("window_too_wide", case_of(20, 20, window=(5, 0))),
        ("max_before_mask", case_of(9, 9, causal=True)),
        ("hidden_first_tile_is_nan", case_of(9, 80, window=(9, 0))),
        ("kv_heads_cycled", case_of(5, 5, **heads(4, 2))),
        ("group_is_a_shift", case_of(5, 5, **heads(6, 2))),
        ("default_scale", case_of(5, 5, scale_bmm1=1.0)),
        ("softcap_after_mask", case_of(9, 9, causal=True, softcap=1.0)),
        ("lse_in_base_2", case_of(5, 5, save_softmax=True)),
        ("no_max", case_of(9, 70, causal=True, scale_bmm1=0.3)),
        ("sum_not_rescaled", case_of(3, 70)),
        ("reads_past_v", case_of(3, 9)),
        ("assumes_pages_in_order", case_of(1, 40, layout="paged_kv", tokens_per_block=16)),
    ],
)
def test_a_known_mistake_is_named(fault, case):
    assert diagnose(subject_of(fault), case)["cause"] in RIGHT_NAMES[fault]


@pytest.mark.parametrize(
    ("fault", "fields", "cause"),
    [
        ("splits_are_averaged", {"vary": (("num_splits", "8"),)}, "splits_averaged"),
        ("one_length_for_all", {"batch": 2, "kv_lens": (9, 30), "cache_slack": 1}, "length_shared"),
        ("topk_padding_is_last_key", {"topk": 4}, "topk_padding_is_last_key"),
    ],
)
def test_a_mistake_of_a_serving_kernel_is_named(fault, fields, cause):
    assert diagnose(Subject(zoo_serving.FAULTS[fault]()), case_of(3, 30, **fields))["cause"] == cause


def test_a_mistake_on_one_path_is_named_with_the_way_off_it():
    def change(out, right, q, k, v, scale):
        return right(q, k[:, :, :-1], v[:, :, :-1], scale) if q.shape[2] == 1 else out

    found = diagnose(mutant(change), case_of(1, 20))
    assert found["cause"] == "last_key_dropped"
    assert "it passes with 18 more keys and more queries" in found["lines"][1]


def test_a_mistake_that_leaves_one_probe_unexplained_is_not_named():
    def change(out, right, q, k, v, scale):
        return right(q, k, v, 1.0) * (1 if q.is_contiguous() and k.is_contiguous() else 2)

    found = diagnose(mutant(change), case_of(9, 20, probe="noise"))
    assert (found["cause"], found["lines"][0].startswith("where: ")) == (None, True)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda out: out[:, 1, 3:].zero_(), "each wrong row is all zeros"),
        (lambda out: out[:, 1].mul_(1.5), "the right one times a factor (1.5)"),
        (lambda out: out[:, 1, 4].copy_(out[:, 0, 2]), "head 1, row 4 has that of sequence 0, head 0, row 2"),
    ],
)
def test_what_has_no_name_is_described(spoil, words):
    def change(out, *_):
        spoil(out)
        return out

    found = diagnose(mutant(change), case_of(9, 9, precision="fp32"))
    assert (found["cause"], words in found["lines"][1]) == (None, True)


@pytest.mark.parametrize(("most_queries", "cause"), [(1000, "last_query_tile_lost"), (9, None)])
def test_a_lost_tile_is_named_only_beside_a_tile_that_is_right(most_queries, cause):
    @kernel(devices="cpu", query_lens=range(most_queries))
    def attention(q, k, v, scale):
        out = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=scale)
        out[:, :, q.shape[2] // 64 * 64 :] = torch.nan
        return out.to(q.dtype)

    assert diagnose(Subject(attention), case_of(3, 30))["cause"] == cause


def test_an_inexact_exp_is_not_taken_for_a_rounded_scale():
    case = case_of(16, 64, head_dim=72, precision="bf16", save_softmax=True)
    assert diagnose(subject_of("log2e_to_three_digits"), case)["cause"] is None


def test_a_mask_that_no_formula_has_is_read_back():
    def change(out, right, q, k, v, scale):
        hidden = torch.zeros(q.shape[2], k.shape[2], dtype=torch.bool)
        hidden[64:65, 30:33] = True
        return right(q, k, v, scale, hidden)

    found = diagnose(mutant(change), case_of(70, 70))
    assert found["lines"][0].startswith("mask: row 64 misses keys 30 to 32 ")
    assert "".join(found["maps"][-1]["rows"]).count("3") == 3


def test_any_wrong_scale_is_measured():
    found = diagnose(mutant(lambda out, right, q, k, v, scale: right(q, k, v, 0.37)), case_of(9, 30))
    assert scale_in(found["lines"][0]) == pytest.approx(0.37, rel=0.01)


def scale_in(line):
    return float(line.removeprefix("cause: the scores are scaled by about ").partition(",")[0])


@pytest.mark.parametrize(
    ("fault", "case", "cause"),
    [
        ("fixed scale", case_of(2, 2, head_dim=8), "wrong_scale"),  # not "applied twice"
        (
            "whole tiles",
            case_of(2, 2, causal=True),
            "mask",
        ),  # not "the causal mask is not applied"
        ("doubled window", case_of(3, 3, window=(1, None)), "mask"),  # not "one key too wide"
    ],
)
def test_a_mistake_that_only_fits_a_small_case_is_not_named(fault, case, cause):
    @kernel(devices="cpu")
    def attention(q, k, v, causal=False, window=None):
        key, row = torch.arange(k.shape[2]), torch.arange(q.shape[2])[:, None]
        seen = key // 64 <= row // 64 if causal else key >= row - 2 * window[0] if window else None
        scale = 0.125 if fault == "fixed scale" else None
        out = torch.nn.functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), seen, scale=scale
        )
        return out.to(q.dtype)

    assert diagnose(Subject(attention), case)["cause"] == cause


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ((0, 2), "only in head 2 of 4"),
        ((..., slice(64, None), slice(None)), "only in the last, partial tile of 64 rows"),
        ((..., slice(96, None), slice(None)), "only in the last, partial tile of 16 or 32 rows"),
        ((..., -1, slice(None)), "only in the last row of a sequence"),
        ((..., slice(8, 16)), "only in channels 8 to 15 of 24"),
    ],
)
def test_errors_are_located(index, words):
    def change(out, *_):
        out[index] += 1
        return out

    found = diagnose(mutant(change), case_of(100, 9, num_head=4))
    assert (found["cause"], found["lines"][0].endswith(words)) == (None, True)


def test_one_wrong_row_is_no_pattern():
    def change(out, *_):
        out[0, 0, -1] += 1
        return out

    assert "only in" not in diagnose(mutant(change), case_of(9, 9))["lines"][0]


def test_a_kernel_that_does_nothing_has_no_fault_of_the_mask():
    @kernel(devices="cpu")
    def attention(q, k, v, causal=False):
        return torch.zeros_like(q)

    assert diagnose(Subject(attention), case_of(1, 1, causal=True))["cause"] == "all_zeros"


@pytest.mark.parametrize(
    "fields", [{"backward": True}, {"dropout_p": 0.5}, {"precision": "e4m3"}, lengths(9000, 9000)]
)
def test_nothing_is_said_of_a_case_that_is_not_modelled(fields):
    assert diagnose(subject_of("causal_sees_next_key"), case_of(9, 9, causal=True)._replace(**fields)) is None


def test_nothing_is_said_of_a_correct_kernel():
    assert diagnose(Subject(zoo.CORRECT["lazy"]()), case_of(9, 70, causal=True)) is None


@pytest.mark.parametrize(("fault", "least"), [("causal_top_left", 2), ("last_partial_tile_dropped", 65)])
def test_the_zoo_shrinks_to_its_least_failing_length(fault, least):
    subject, case = subject_of(fault), case_of(5, 203, causal=True, sinks=True)
    assert length(shrunk(subject, case, failure(subject, case)).case) == least
