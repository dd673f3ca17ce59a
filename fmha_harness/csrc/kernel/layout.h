// Where a sequence's rows are, in each of the layouts of fmha.h.
#pragma once

#include "fmha.h"
#include "kernel/inline.h"

namespace fmha {

FMHA_INLINE bool has(const fmha_params& p, uint32_t features) { return (p.features & features) != 0; }

FMHA_INLINE int out_precision(const fmha_params& p) {
  return has(p, FMHA_OUT_PRECISION) ? p.out_precision : p.precision;
}

// One query head of one sequence.
struct Head {
  int64_t b, h, kv_h;
  int n_q, n_kv;
  int64_t first_q, first_kv;  // in a packed tensor, the token at which the sequence starts
};

FMHA_INLINE Head locate_head(const fmha_params& p, int64_t b, int64_t h) {
  Head head{b, h, h / (p.heads / p.kv_heads), int(p.s_q), int(p.s_kv), 0, 0};
  if (has(p, FMHA_PACKED_Q)) {
    head.first_q = p.cu_seqlens_q[b];
    head.n_q = p.cu_seqlens_q[b + 1] - p.cu_seqlens_q[b];
  }
  if (has(p, FMHA_PACKED_KV)) {
    head.first_kv = p.cu_seqlens_kv[b];
    head.n_kv = p.cu_seqlens_kv[b + 1] - p.cu_seqlens_kv[b];
  }
  if (has(p, FMHA_Q_LENS)) head.n_q = p.q_lens[b];
  if (has(p, FMHA_KV_LENS)) head.n_kv = p.kv_lens[b];
  return head;
}

// The offset in elements of row i of `t`, which is p.q, p.out or p.lse.
FMHA_INLINE int64_t query_offset(const fmha_params& p, const fmha_tensor& t, const Head& head, int i) {
  const int64_t start = has(p, FMHA_PACKED_Q) ? head.first_q * t.token_stride : head.b * t.batch_stride;
  return start + head.h * t.head_stride + i * t.token_stride;
}

// The offset in elements of row j of `t`, which is p.k or p.v.
FMHA_INLINE int64_t key_offset(const fmha_params& p, const fmha_tensor& t, const Head& head, int j) {
  int64_t start = has(p, FMHA_PACKED_KV) ? head.first_kv * t.token_stride : head.b * t.batch_stride;
  if (has(p, FMHA_PAGED_KV)) {
    start = p.block_table[head.b * p.block_table_stride + j / int(p.page_size)] * t.batch_stride;
    j %= int(p.page_size);
  }
  return start + head.kv_h * t.head_stride + j * t.token_stride;
}

FMHA_INLINE const uint8_t* mask_row(const fmha_params& p, const Head& head, int i) {
  const fmha_tensor& m = p.mask;
  return static_cast<const uint8_t*>(m.data) +
         (head.b * m.batch_stride + head.h * m.head_stride + i * m.token_stride);
}

}  // namespace fmha
