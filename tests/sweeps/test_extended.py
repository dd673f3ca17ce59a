"""The coverage of NVIDIA's newer suite. Select with `-m extended`."""

from functools import partial
from itertools import product

from fmha_harness import Sweep, grid, stock
from rules import architecture_rule, checker_rule, native_kernels, newer_features_rule, sliding_window_rule

BASE = {"seq_len": 1024, "min_seq_len": 128, "batch": 8, "num_head": 16}
HEAD_DIMS = [32, 40, 64, 72, 80, 96, 104, 128, 160, 192, 256]
PRECISIONS = ["fp16", "fp16_fp32", "bf16", "e4m3"]
FEATURES = [
    {},
    {"layout": "paged_kv", "seq_len_q": [None, 128, 63]},
    {"layout": "contiguous_q_kv"},
    {"softcap": 30, "head_dim": 128},
    {"sinks": True},
]
MASKS = [
    {},
    {"causal": True},
    {"causal": True, "num_kv_heads": 2},
    {"custom_mask": True},
    {"alibi": True},
    {"causal": True, "num_kv_heads": 1, "sliding_window_size": 54},
]


def tolerance(case):
    return case._replace(epsilon=stock.tolerance(case))


def flash():
    for feature, mask in product(FEATURES, MASKS):
        if not (mask.get("alibi") and (feature.get("softcap") or feature.get("sinks"))):
            yield from grid(**BASE | {"head_dim": HEAD_DIMS, "precision": PRECISIONS} | feature | mask)


def chunks():
    return grid(
        seq_len=8192,
        min_seq_len=4096,
        head_dim=128,
        batch=4,
        num_head=5,
        precision=["fp16", "bf16"],
        layout=["packed_qkv", "paged_kv"],
        chunked_attention_size=[128, 256, 512, 1024],
    )


def mla():
    shared = BASE | {"precision": ["bf16", "e4m3"]}
    context = grid(**shared, head_dim=192, head_dim_v=128, layout="separate_q_k_v", causal=True)
    generation = grid(
        **shared, head_dim=576, head_dim_v=512, layout="paged_kv", seq_len_q=[1, 4], num_kv_heads=1
    )
    return context + generation


def saved_statistics():
    shared = BASE | {"causal": [False, True], "save_softmax": True}
    plain = grid(**shared, precision=["fp16", "bf16"], head_dim=[64, 128], layout="contiguous_q_kv")
    return plain + grid(**shared, precision="bf16", head_dim=192, head_dim_v=128, layout="separate_q_k_v")


def sage():
    blocks = {"sage_block_q": 64, "sage_block_k": 32, "sage_block_v": 32}
    return grid(**BASE, **blocks, head_dim=[80, 128], precision=["bf16", "fp16"])


sweep = partial(
    Sweep,
    variants=[[tolerance]],
    rules=[newer_features_rule, sliding_window_rule, native_kernels, checker_rule, architecture_rule],
    marks="extended",
    on_request=True,
)

test_flash = sweep(flash)
test_chunks = sweep(chunks)
test_mla = sweep(mla)
test_saved_statistics = sweep(saved_statistics)
test_sage = sweep(sage, variants=[[]])
