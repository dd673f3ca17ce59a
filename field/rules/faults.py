"""Faults in current releases. Each has a script of the same name in reproducers/, or a command in the
manual."""

from fmha_harness import XFail, rule, sequence_groups


def _is_tiled(case, group):
    """ggml's path for prompts, as built for SSE, whose vectors hold 4 floats."""
    is_bf16 = case.precision == "bf16" and ("widened", "True") not in (case.vary or ())
    return group.queries >= 64 and (case.head_dim_v or case.head_dim) % 4 == 0 and not is_bf16


@rule(kernels="*ggml_flash.py:*")
def ggml_sums_v_in_16_bits(case):
    """Outside its tiled path it adds each key's V to an fp16 sum, even under GGML_PREC_F32."""
    is_fp16 = case.precision == "fp16_fp32" and ("widened", "True") not in (case.vary or ())
    if is_fp16 and not all(_is_tiled(case, group) for group in sequence_groups(case)):
        return XFail("with an fp16 cache, the output is summed in fp16 (seen in b9222)", strict=False)
    return None


@rule(kernels="*ggml_flash.py:*")
def ggml_softcap_revives_padding(case):
    """The tiled path pads its last tile with -inf before the softcap. Only a mask hides that again."""
    padded = any(_is_tiled(case, group) and group.keys % 64 for group in sequence_groups(case))
    if case.softcap and padded and not (case.causal or case.mask_pattern or case.bias):
        return XFail("with a softcap and no mask, a last tile's padding counts (seen in b9222)", strict=False)
    return None


@rule(kernels="*sglang_decode.py:*")
def sglang_multiplies_in_16_bits(case):
    """Without grouped heads, each product of q.k is rounded to the input type before it is widened."""
    if case.precision in ("fp16_fp32", "bf16") and case.num_kv_heads in (None, case.num_head):
        return XFail("in 16 bits, a product of q.k is rounded, or overflows (seen in 1.0.1)", strict=False)
    return None


@rule(kernels="*sglang_extend.py:*")
def sglang_leaves_sinks_out_of_the_maximum(case):
    """exp(sink - the greatest score) overflows. The output is then 0, as it should be, but the LSE is inf."""
    if case.sinks and case.save_softmax:
        reason = "the LSE is inf where a sink is 89 above every score (seen in 1.0.1)"
        return XFail(reason, match="LSE at .* is inf", strict=False)
    return None


@rule(kernels="*vllm_unified.py:*")
def vllm_shifts_alibi_against_sinks(case, kernel):
    """ALiBi counts from the first query, not from each. That cancels in a softmax, but not with a sink."""
    several = any(group.queries > 1 for group in sequence_groups(case))
    if (case.alibi or case.alibi_non_causal) and case.sinks and several and kernel.version("vllm") >= (0, 35):
        reason = "with ALiBi, a sink's weight depends on the row's place in its chunk (seen in 0.35.0)"
        return XFail(reason, strict=False)  # with few queries and gentle slopes, it is within bf16's rounding
    return None


@rule(kernels="*vllm_unified.py:*")
def vllm_reads_past_the_block_table(case):
    """The unified kernel looks up the pages of a whole tile of keys with no mask. A tile has 16 or 32."""
    if (case.tokens_per_block or 16) % 32:
        reason = "a tile that ends after the last page reads past the block table (seen in 0.35.0)"
        return XFail(
            reason, outcome="sanitizer", match="reads past the end of `block_tables_ptr`", strict=False
        )
    return None


@rule(kernels="*vllm_unified.py:*")
def vllm_tiles_overlap(case):
    """Where a group of heads does not divide 16 rows, a tile's last rows are also the next tile's first.

    For a split in which such a row sees no key, one program leaves the sum at 1 and the other brings it to 0.
    """
    if 16 % (case.num_head // (case.num_kv_heads or case.num_head)) and ("segments", "4") in (
        case.vary or ()
    ):
        reason = "two programs write different sums for one empty split (seen in 0.35.0)"
        return XFail(reason, outcome="sanitizer", match="a race.*`segm_expsum_ptr`", strict=False)
    return None


@rule(kernels="*fla_parallel.py:*")
def fla_outgrows_hoppers_shared_memory(case, hardware):
    """With rows of 512 bytes, a tile of 128 queries and three stages of 64 keys and values take 256 KiB."""
    widest = 64 if case.precision == "fp32" else 128
    if max(case.head_dim, case.head_dim_v or 0) > widest and hardware.compute_cap == 90:
        reason = "with large heads, its tiles outgrow an H100's shared memory (seen in 0.6.2)"
        return XFail(reason, outcome="error", match="out of resource: shared memory", strict=False)
    return None


@rule(kernels="*pallas_paged.py:*")
def pallas_combines_splits_in_16_bits(case):
    """Each split's sum over V is stored in the input type before it is divided, and so is the divisor."""
    if case.precision in ("fp16_fp32", "bf16"):
        return XFail("in 16 bits, a split's sum is rounded, or overflows (seen in 0.10.2)", strict=False)
    return None
