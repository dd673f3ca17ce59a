"""Each allowance excuses its own arithmetic, a hint names it, and none excuses a fault."""

import pytest
import torch
import zoo
import zoo_allowed
from in_process import caught, failures, tier_of

from fmha_harness import FmhaArgs, kernel
from fmha_harness.attention.allowances import ALLOWANCES

PLAIN = FmhaArgs(70, 70, 40, 2, 2, "fp16_fp32", seq_len_q=17, save_softmax=True)
SHOWS = {
    "narrow_partials": PLAIN._replace(seq_len=1100, min_seq_len=1100, probe="opposed"),
    "approximate_tanh": PLAIN._replace(softcap=30),
    "tf32": PLAIN._replace(precision="fp32"),
    "split_scale": PLAIN,
    "narrow_scores": PLAIN,
    "empty_rows": PLAIN._replace(seq_len_q=80, causal=True),
}


@pytest.mark.parametrize("name", SHOWS)
@pytest.mark.slow
def test_the_hint_gives_the_line_that_makes_it_pass(name):
    [(_, answer)] = failures(zoo_allowed.technique(name), [SHOWS[name]])
    line = 'empty_rows="undefined"' if name == "empty_rows" else f'allows=("{name}",)'
    assert answer.reading.hint.endswith(f"declare @kernel({line})")
    assert not list(failures(zoo_allowed.technique(name, **eval(f"dict({line})")), [SHOWS[name]]))


@pytest.mark.parametrize("precision", ["fp16_fp32", "bf16"])
@pytest.mark.parametrize("queries", [range(1, 2), range(2, 4096)], ids=["decode", "prefill"])
@pytest.mark.slow
def test_smoke_tells_rounded_partials_from_exact_ones_on_any_seed(precision, queries):
    declared = {"precisions": precision, "query_lens": queries}
    rounds = zoo_allowed.technique("narrow_partials", **declared)
    cases = [
        case._replace(seed=seed) for case in tier_of(rounds) if case.probe == "opposed" for seed in range(5)
    ]
    assert cases
    assert [case for case, _ in caught(rounds, cases, hint=False)] == cases
    assert not list(failures(zoo_allowed.technique("exact", **declared), cases))
    assert not list(failures(kernel(allows="narrow_partials")(rounds), cases))


@pytest.mark.parametrize(
    "name", ["no_max", "max_starts_at_minus_50000", "mask_adds_minus_10000", "truncates_output"]
)
def test_a_fault_gets_no_hint_and_fails_under_every_allowance(name):
    case = PLAIN._replace(precision="bf16", causal=True, head_dim=64, num_head=4)
    [(_, answer)] = failures(zoo.FAULTS[name](), [case])
    assert answer.reading.hint is None
    assert list(caught(kernel(allows=ALLOWANCES)(zoo.FAULTS[name]()), [case]))


def test_a_wrong_layout_is_named():
    def attention(q, k, v):
        q, k, v = (t.transpose(1, 2).double() for t in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).half()

    for queries in (17, 70):  # it raises, and it answers
        [(_, answer)] = failures(attention, [PLAIN._replace(save_softmax=False, seq_len_q=queries)])
        assert answer.reading.hint.endswith('declare @kernel(layout="bshd")')
