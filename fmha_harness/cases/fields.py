"""The one table of fields and flags. Checking, rendering, parsing, ids and the docs come from it.

None means "leave the flag out". Flags are rendered in this order, which puts `-use-tma` before the
`-force-*` flags, as NVIDIA's binary needs. New fields go at the end, since cases can be positional.
"""

from typing import Annotated, NamedTuple

from fmha_harness.attention.spelling import (
    Choice,
    Integer,
    KvHeads,
    Lengths,
    Name,
    PassThrough,
    Real,
    Switch,
    Window,
)

PRECISION = Choice(
    fp16="-fp16",
    fp16_fp32="-fp16-fp32",
    bf16="-bf16",
    int8="-int8",
    e4m3="-e4m3",
    e4m3_fp16="-e4m3-fp16",
    e4m3_fp32="-e4m3-fp32",
    fp32="-x-fp32",
    e5m2="-x-e5m2",
    hif8="-x-hif8",
)
KV_PRECISION = Choice("kv_", e4m3="-x-kv-e4m3", int8="-x-kv-int8", int4="-x-kv-int4")
LAYOUT = Choice(
    packed_qkv="", contiguous_q_kv="-contiguous-q-kv", separate_q_k_v="-separate-q-k-v", paged_kv="-paged-kv"
)

_MinSeqLen = Annotated[int, Integer("-min-s", "min", least=0)]
_HeadDim = Annotated[int, Integer("-d", "d")]
_Batch = Annotated[int, Integer("-b", "b")]
_NumHead = Annotated[int, Integer("-h", "h")]
_Interleaved = Annotated[bool, Switch("-il", "il")]
_Tma = Annotated[bool, Switch("-use-tma", "tma")]
_ScaleBmm1 = Annotated[float | None, Real("-scale-bmm1", "scale")]
_ScaleSoftmax = Annotated[float | None, Real("-scale-softmax", "scale_softmax")]
_ScaleBmm2 = Annotated[float | None, Real("-scale-bmm2", "scale_out")]
_Runs = Annotated[int | None, Integer("-runs", "runs")]
_WarmUpRuns = Annotated[int | None, Integer("-warm-up-runs", "warm", least=0)]
_Epsilon = Annotated[float | None, Real("-epsilon", "eps", least=0)]
_SkipChecks = Annotated[bool, Switch("-skip-checks", "unchecked")]
_Seed = Annotated[int | None, Integer("-x-seed", "seed", least=0)]
_ForceCpu = Annotated[bool, Switch("-x-cpu", "cpu")]
_ExtraFlags = Annotated[tuple[str, ...], PassThrough()]


class FmhaFields(NamedTuple):
    seq_len: Annotated[int, Integer("-s", "s", least=0)] = 256
    min_seq_len: _MinSeqLen = 1
    head_dim: _HeadDim = 64
    batch: _Batch = 1
    num_head: _NumHead = 1
    precision: Annotated[str, PRECISION] = "fp16"
    use_interleaved: _Interleaved = False
    use_tma: _Tma = False
    force_non_warp_specialization: Annotated[
        bool, Switch("-force-non-warp-specialization", "ws", token_means=False)
    ] = True
    force_non_flash_attention: Annotated[bool, Switch("-force-non-flash-attention", "nonflash")] = False
    # Masks
    causal: Annotated[bool, Switch("-causal-mask", "causal")] = False
    sliding_or_chunked_causal: Annotated[bool, Switch("-sliding-or-chunked-causal-mask", "local")] = False
    bidirectional: Annotated[bool, Switch("-bidirectional-sliding-window-mask", "bidir")] = False
    custom_mask: Annotated[bool, Switch("-custom-mask", "custom")] = False
    sliding_window_size: Annotated[int | None, Integer("-sliding-window-size", "w")] = None
    chunked_attention_size: Annotated[int | None, Integer("-chunked-attention-size", "chunk")] = None
    # Heads and lengths
    num_kv_heads: Annotated[int | None, KvHeads("-grouped-query-attention -gqa", "kv")] = None
    num_grouped_heads: Annotated[int | None, Integer("-num-grouped-heads", "grouped")] = None
    head_dim_v: Annotated[int | None, Integer("-dv", "dv")] = None
    seq_len_q: Annotated[int | None, Integer("-s-q -x-s-q", "sq", least=0)] = None
    fix_s: Annotated[bool, Switch("-fix-s", "fixed")] = False
    # Layout
    layout: Annotated[str, LAYOUT] = "packed_qkv"
    tokens_per_block: Annotated[int | None, Integer("-tokens-per-block", "page")] = None
    pad_s: Annotated[bool, Switch("-pad-s", "pad")] = False
    output_precision: Annotated[str | None, Choice("out_", fp16="-fp16-output", bf16="-bf16-output")] = None
    # Scores
    alibi: Annotated[bool, Switch("-alibi", "alibi")] = False
    softcap: Annotated[float | None, Real("-softcapping-scale-bmm1", "softcap", least=0)] = None
    sinks: Annotated[bool, Switch("-use-attention-sinks", "sinks")] = False
    save_softmax: Annotated[bool, Switch("-save-softmax", "stats")] = False
    scale_bmm1: _ScaleBmm1 = None
    scale_softmax: _ScaleSoftmax = None
    scale_bmm2: _ScaleBmm2 = None
    scale_max: Annotated[bool, Switch("-scale-max", "scale_max")] = False
    # The choice among NVIDIA's kernels
    v1: Annotated[bool, Switch("-v1", "v1")] = False
    force_non_granular_tiling: Annotated[
        bool, Switch("-force-non-granular-tiling -force-non-tiled", "nontiled")
    ] = False
    force_unroll: Annotated[bool, Switch("-force-unroll", "unroll")] = False
    ignore_b1opt: Annotated[bool, Switch("-ignore-b1opt", "no_b1opt")] = False
    force_flash_attention: Annotated[bool, Switch("-force-flash-attention", "flash")] = False
    # Approximate attention
    sage_block_q: Annotated[int | None, Integer("-sage-block-q", "sage_q", least=0)] = None
    sage_block_k: Annotated[int | None, Integer("-sage-block-k", "sage_k", least=0)] = None
    sage_block_v: Annotated[int | None, Integer("-sage-block-v", "sage_v", least=0)] = None
    skip_softmax_threshold: Annotated[
        float | None, Real("-skip-softmax-threshold-scale-factor", "skip_softmax", least=0)
    ] = None
    skip_softmax_stat: Annotated[bool, Switch("-skip-softmax-stat", "skip_softmax_stat")] = False
    # Data
    ones: Annotated[bool, Switch("-1s", "ones")] = False
    ones_q: Annotated[bool, Switch("-1s-q", "ones_q")] = False
    ones_k: Annotated[bool, Switch("-1s-k", "ones_k")] = False
    ones_v: Annotated[bool, Switch("-1s-v", "ones_v")] = False
    range_q: Annotated[int | None, Integer("-range-q", "range_q")] = None
    range_k: Annotated[int | None, Integer("-range-k", "range_k")] = None
    range_v: Annotated[int | None, Integer("-range-v", "range_v")] = None
    scale_q: Annotated[float | None, Real("-scale-q", "scale_q")] = None
    scale_k: Annotated[float | None, Real("-scale-k", "scale_k")] = None
    scale_v: Annotated[float | None, Real("-scale-v", "scale_v")] = None
    dropout: Annotated[float | None, Real("-dropout", "dropout", least=0)] = None
    # The run
    runs: _Runs = None
    warm_up_runs: _WarmUpRuns = None
    epsilon: _Epsilon = None
    skip_checks: _SkipChecks = False
    # Ours: what the kernel contract has and NVIDIA's flags can't spell
    q_lens: Annotated[tuple[int, ...] | None, Lengths("-x-q-lens", "qlens")] = None
    kv_lens: Annotated[tuple[int, ...] | None, Lengths("-x-kv-lens", "kvlens")] = None
    window: Annotated[tuple[int | None, int | None] | None, Window("-x-window", "window")] = None
    chunk_size: Annotated[int | None, Integer("-x-chunk-size", "xchunk")] = None
    alibi_non_causal: Annotated[bool, Switch("-x-alibi", "xalibi")] = False
    mask_pattern: Annotated[str | None, Name("-x-mask", "mask_")] = None
    seed: _Seed = None
    probe: Annotated[str | None, Name("-x-probe", "probe_")] = None
    force_cpu: _ForceCpu = False
    torch_device: Annotated[str | None, Name("-x-device", "on_")] = None
    recipe: Annotated[str | None, Name("-x-recipe", "recipe_")] = None
    quantizer: Annotated[str | None, Name("-x-quantizer", "quant_")] = None
    kv_precision: Annotated[str | None, KV_PRECISION] = None
    backward: Annotated[bool, Switch("-x-backward", "backward")] = False
    dropout_p: Annotated[float | None, Real("-x-dropout", "drop", least=0)] = None
    extra_flags: _ExtraFlags = ()


class FmhcaFields(NamedTuple):
    seq_len_q: Annotated[int, Integer("-s-q", "sq")] = 256
    seq_len_kv: Annotated[int, Integer("-s-kv", "skv")] = 256
    min_seq_len: _MinSeqLen = 1
    head_dim: _HeadDim = 64
    batch: _Batch = 1
    num_head: _NumHead = 1
    precision: Annotated[str, PRECISION] = "fp16"
    use_interleaved: _Interleaved = False
    use_tma: _Tma = False
    scale_bmm1: _ScaleBmm1 = None
    scale_softmax: _ScaleSoftmax = None
    scale_bmm2: _ScaleBmm2 = None
    runs: _Runs = None
    warm_up_runs: _WarmUpRuns = None
    epsilon: _Epsilon = None
    skip_checks: _SkipChecks = False
    seed: _Seed = None
    force_cpu: _ForceCpu = False
    extra_flags: _ExtraFlags = ()
