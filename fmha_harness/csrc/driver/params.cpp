#include "driver/params.h"

namespace fmha::driver {
namespace {

// A causal mask depends only on j - i, so with a row stride of -1 one line of bytes serves a whole sequence.
fmha_tensor causal_mask_as_data(const Problem& p, Arena& arena) {
  const int64_t line = int64_t(p.s_q) + p.s_kv;
  const Buffer buffer = arena.allocate(double(line * p.b));
  for (int b = 0; b < p.b; ++b) {
    for (int64_t n = 0; n < line; ++n) buffer.host[b * line + n] = n - p.s_q <= p.kv_lens[b] - p.q_lens[b];
  }
  return {buffer.kernel + p.s_q, line, 0, -1};
}

}  // namespace

fmha_params make_params(const Problem& p, const Tensors& t, Arena& arena, bool on_gpu) {
  const Options& o = p.options;
  fmha_params params{};
  params.version = FMHA_VERSION;
  params.memory = on_gpu ? FMHA_DEVICE : FMHA_HOST;
  params.precision = p.precision;
  params.batch = p.b;
  params.heads = p.h;
  params.kv_heads = p.kv_heads;
  params.s_q = p.s_q;
  params.s_kv = p.s_kv;
  params.d = p.d;
  params.dv = p.dv;
  params.q = t.q.for_kernel();
  params.k = t.k.for_kernel();
  params.v = t.v.for_kernel();
  params.out = t.out.for_kernel();
  params.scale = p.scale;

  const auto feature = [&](uint32_t bit, bool on) {
    if (on) params.features |= bit;
    return on;
  };
  feature(FMHA_CAUSAL, p.causal);
  if (feature(FMHA_WINDOW_LEFT, p.window.left.has_value())) params.window_left = *p.window.left;
  if (feature(FMHA_WINDOW_RIGHT, p.window.right.has_value())) params.window_right = *p.window.right;
  if (feature(FMHA_CHUNKS, p.chunk_size.has_value())) params.chunk_size = *p.chunk_size;
  if (feature(FMHA_MASK, o.custom_mask)) params.mask = causal_mask_as_data(p, arena);
  if (feature(FMHA_SOFTCAP, o.softcap > 0)) params.softcap = o.softcap;
  if (feature(FMHA_ALIBI, !p.slopes.empty())) params.alibi_slopes = arena.copy(p.slopes);
  if (feature(FMHA_SINKS, !p.sinks.empty())) params.sinks = arena.copy(p.sinks);
  if (feature(FMHA_LSE, o.save_softmax)) params.lse = t.lse.for_kernel();
  if (feature(FMHA_OUT_PRECISION, p.out_precision != p.precision)) params.out_precision = p.out_precision;
  if (feature(FMHA_INT8_WEIGHTS, p.weight_scale.has_value())) params.weight_scale = *p.weight_scale;

  // The entry point divides the rounded weights by their scale again; NVIDIA's int8 kernels don't.
  params.v_scale = p.out_scale * p.weight_scale.value_or(1);
  if (feature(FMHA_DECODE_SCALES, params.v_scale != 1)) params.q_scale = params.k_scale = 1;

  if (feature(FMHA_PACKED_Q, t.q.starts)) params.cu_seqlens_q = arena.copy(t.q_starts);
  if (feature(FMHA_PACKED_KV, t.k.starts)) params.cu_seqlens_kv = arena.copy(t.kv_starts);
  if (feature(FMHA_Q_LENS, !t.q.starts)) params.q_lens = arena.copy(p.q_lens);
  if (feature(FMHA_KV_LENS, !t.k.starts)) params.kv_lens = arena.copy(p.kv_lens);
  if (feature(FMHA_PAGED_KV, t.k.pages)) {
    params.block_table = arena.copy(t.pages.table);
    params.block_table_stride = t.pages.per_sequence;
    params.page_size = t.pages.size;
  }
  return params;
}

}  // namespace fmha::driver
