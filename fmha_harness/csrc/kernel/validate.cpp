#include "kernel/validate.h"

#include <cmath>

#include "kernel/layout.h"

namespace fmha {
namespace {

constexpr uint32_t kKnownFeatures = FMHA_INT8_WEIGHTS * 2 - 1;

bool is_precision(int precision) { return precision >= FMHA_FP32 && precision <= FMHA_INT8; }
bool is_positive(float x) { return std::isfinite(x) && x > 0; }

}  // namespace

Status validate(const fmha_params* params) {
  if (!params) return {FMHA_INVALID, "params is NULL"};
  const fmha_params& p = *params;
  if (p.version != FMHA_VERSION) return {FMHA_UNSUPPORTED, "only version 1 of fmha_params is known"};

  // An empty tensor may have no storage.
  const bool rows = p.batch > 0 && p.s_q > 0, keys = rows && p.s_kv > 0;
  const auto lacks = [&](uint32_t feature, const void* data) { return rows && has(p, feature) && !data; };
  const struct {
    bool broken;
    int code;
    const char* reason;
  } rules[] = {
      {(p.features & ~kKnownFeatures) != 0, FMHA_UNSUPPORTED, "features has an unknown bit"},
      {p.memory != FMHA_HOST && p.memory != FMHA_DEVICE, FMHA_INVALID, "memory is neither host nor device"},
      {!is_precision(p.precision) || !is_precision(out_precision(p)), FMHA_UNSUPPORTED, "unknown precision"},
      {p.batch < 0 || p.s_q < 0 || p.s_kv < 0, FMHA_INVALID, "batch, s_q and s_kv must not be negative"},
      {p.heads < 1 || p.d < 1 || p.dv < 1, FMHA_INVALID, "heads, d and dv must be positive"},
      {p.kv_heads < 1 || p.heads % p.kv_heads != 0, FMHA_INVALID, "kv_heads must divide heads"},
      {p.s_q > kMaxLength || p.s_kv > kMaxLength, FMHA_UNSUPPORTED, "a sequence is longer than 2^29"},
      {p.d > kMaxHeadSize || p.dv > kMaxHeadSize, FMHA_UNSUPPORTED, "d or dv is above 4096"},
      {double(p.batch) * double(p.heads) * (double(p.s_q) + 1) > 0x1p60, FMHA_UNSUPPORTED,
       "there are more than 2^60 query rows"},
      {!std::isfinite(p.scale), FMHA_INVALID, "scale must be finite"},
      {has(p, FMHA_SOFTCAP) && !is_positive(p.softcap), FMHA_INVALID, "softcap must be positive"},
      {has(p, FMHA_CHUNKS) && p.chunk_size < 1, FMHA_INVALID, "chunk_size must be positive"},
      {has(p, FMHA_INT8_WEIGHTS) && !is_positive(p.weight_scale), FMHA_INVALID,
       "weight_scale must be positive"},
      {has(p, FMHA_PAGED_KV) && has(p, FMHA_PACKED_KV), FMHA_INVALID, "K and V can't be paged and packed"},
      {has(p, FMHA_PAGED_KV) && (p.page_size < 1 || p.page_size > kMaxLength), FMHA_INVALID,
       "page_size must be from 1 to 2^29"},
      {rows && (!p.q.data || !p.out.data), FMHA_INVALID, "q or out is NULL"},
      {keys && (!p.k.data || !p.v.data), FMHA_INVALID, "k or v is NULL"},
      {keys && lacks(FMHA_MASK, p.mask.data), FMHA_INVALID, "mask is NULL"},
      {keys && lacks(FMHA_PAGED_KV, p.block_table), FMHA_INVALID, "block_table is NULL"},
      {lacks(FMHA_LSE, p.lse.data), FMHA_INVALID, "lse is NULL"},
      {lacks(FMHA_ALIBI, p.alibi_slopes), FMHA_INVALID, "alibi_slopes is NULL"},
      {lacks(FMHA_SINKS, p.sinks), FMHA_INVALID, "sinks is NULL"},
      {lacks(FMHA_PACKED_Q, p.cu_seqlens_q), FMHA_INVALID, "cu_seqlens_q is NULL"},
      {lacks(FMHA_PACKED_KV, p.cu_seqlens_kv), FMHA_INVALID, "cu_seqlens_kv is NULL"},
      {lacks(FMHA_Q_LENS, p.q_lens), FMHA_INVALID, "q_lens is NULL"},
      {lacks(FMHA_KV_LENS, p.kv_lens), FMHA_INVALID, "kv_lens is NULL"},
  };
  for (const auto& rule : rules) {
    if (rule.broken) return {rule.code, rule.reason};
  }
  return {};
}

Status validate_lengths(const fmha_params& p) {
  for (int64_t b = 0; b < p.batch; ++b) {
    const Head head = locate_head(p, b, 0);
    if (head.n_q < 0 || head.n_q > p.s_q || head.n_kv < 0 || head.n_kv > p.s_kv) {
      return {FMHA_INVALID, "sequence " + std::to_string(b) + " has " + std::to_string(head.n_q) +
                                " queries and " + std::to_string(head.n_kv) +
                                " keys, but they should be from 0 to s_q and s_kv"};
    }
  }
  return {};
}

}  // namespace fmha
