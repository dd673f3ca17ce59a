#include "driver/problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "driver/errors.h"
#include "driver/random.h"

namespace fmha::driver {
namespace {

struct Refusal {
  bool applies;
  const char* reason;
};

template <class Error> void refuse(std::initializer_list<Refusal> refusals) {
  for (const Refusal& refusal : refusals) {
    if (refusal.applies) throw Error(refusal.reason);
  }
}

void refuse_nonsense(const Options& o, int b) {
  const int chunk = o.causal_chunk_size.value_or(0);
  refuse<UsageError>({
      {o.h % o.kv_heads.value_or(1) != 0, "the number of KV heads must divide -h"},
      {o.program == kFmha && o.s_q.value_or(0) > o.s, "-s-q must not be above -s; -x-s-q may be"},
      {(chunk & (chunk - 1)) != 0, "-chunked-attention-size must be a power of two; -x-chunk-size need not"},
      {chunk && o.window_size, "-chunked-attention-size and -sliding-window-size exclude each other"},
      {chunk && o.chunk_size, "-chunked-attention-size and -x-chunk-size exclude each other"},
      {o.q_lens && o.q_lens->size() != size_t(b), "-x-q-lens must give one length for each of -b sequences"},
      {o.kv_lens && o.kv_lens->size() != size_t(b),
       "-x-kv-lens must give one length for each of -b sequences"},
  });
}

void refuse_missing_features(const Options& o) {
  refuse<Unsupported>({
      {o.layout == Layout::kPackedQkv && o.s_q.value_or(o.s) != o.s && !o.q_lens,
       "-s-q needs -contiguous-q-kv, -separate-q-k-v or -paged-kv"},
      {o.sage_q || o.sage_k || o.sage_v, "this kernel has no SageAttention"},
      {o.skip_softmax_threshold > 0 || o.skip_softmax_stat, "this kernel has no skip-softmax"},
      {o.grouped_heads != 1, "this kernel has no -num-grouped-heads"},
      {o.program == kFmhca && o.interleaved, "cross attention has no interleaved layout"},
      {o.named_mask || o.probe, "-x-mask and -x-probe need the oracle: use fmha-harness run bin/libfmha.so"},
  });
}

// The first sequence is a full one, so that a case always exercises the length that it names.
std::vector<int> draw_lengths(const Options& o, int b, int longest) {
  const int shortest = std::min(o.min_s.value_or(longest), longest);
  std::vector<int> lengths(b, o.fix_s ? shortest : longest);
  Random random{o.seed, kLengths};
  for (int n = 1; n < b && !o.fix_s; ++n) lengths[n] = shortest + int(random.below(longest - shortest + 1));
  return lengths;
}

void set_lengths(const Options& o, Problem& p) {
  const auto longest = [](const std::vector<int>& lengths) {
    return *std::max_element(lengths.begin(), lengths.end());
  };
  if (o.program == kFmhca) {
    p.q_lens = draw_lengths(o, p.b, *o.s_q);
    p.kv_lens.assign(p.b, o.s);
  } else {
    p.kv_lens = o.kv_lens ? *o.kv_lens : draw_lengths(o, p.b, o.s);
    p.q_lens = p.kv_lens;
    for (int& n : p.q_lens) n = o.exact_s_q.value_or(std::min(n, o.s_q.value_or(n)));
    if (o.q_lens) p.q_lens = *o.q_lens;
  }
  p.s_kv = std::max(o.s, longest(p.kv_lens));
  p.s_q = o.q_lens || o.exact_s_q ? longest(p.q_lens) : o.s_q.value_or(p.s_kv);
  refuse<UsageError>({{int64_t(p.b) * std::max(p.s_q, p.s_kv) > INT32_MAX,
                       "-b times the longest sequence must be below 2^31"}});
}

void narrow(std::optional<int>& side, std::optional<int> limit) {
  if (limit) side = std::min(*limit, side.value_or(*limit));
}

void set_mask(const Options& o, Problem& p) {
  p.causal = o.causal || o.causal_alibi || o.causal_chunk_size;
  p.chunk_size = o.chunk_size ? o.chunk_size : o.causal_chunk_size;
  p.window = o.window.value_or(Window{});
  if (!o.window_size || *o.window_size >= p.s_kv) return;
  if (o.bidirectional) {
    narrow(p.window.left, *o.window_size / 2);
    narrow(p.window.right, *o.window_size / 2);
  } else {
    p.causal = true;
    narrow(p.window.left, *o.window_size - 1);
  }
}

std::vector<float> alibi_slopes(int heads) {
  int n = 1;
  while (2 * n <= heads) n *= 2;
  std::vector<float> slopes(heads);
  for (int i = 0; i < heads; ++i) {
    slopes[i] = float(std::exp2(i < n ? -8.0 * (i + 1) / n : -4.0 * (2 * (i - n) + 1) / n));
  }
  return slopes;
}

// Near log(s), so that a sink weighs about as much as the keys and the check would notice it missing.
std::vector<float> draw_sinks(const Problem& p) {
  std::vector<float> sinks(p.h);
  Random random{p.options.seed, kSinks};
  for (float& sink : sinks) sink = std::log(float(p.s_kv + 1)) + float(random.below(257) - 128) / 64;
  return sinks;
}

float default_epsilon(const Options& o) {
  if (o.program == kFmhca && o.precision != FMHA_FP16) return 0;
  // With fp32 inputs, a 16-bit output is the coarsest step.
  switch (o.precision == FMHA_FP32 ? o.out_precision.value_or(FMHA_FP32) : o.precision) {
    // The check's measure is at its strictest where |a| + |b| is epsilon: there it allows epsilon squared.
    // This makes that 4e-6, which is 32 roundings of fp32 at the largest default |V|, 2.
    case FMHA_FP32: return 0.002f;
    case FMHA_BF16: return 0.025f;
    case FMHA_E4M3: return 0.15f;
    case FMHA_INT8: return 0;
    default: return 0.015f;
  }
}

}  // namespace

int64_t Problem::query_rows() const { return std::accumulate(q_lens.begin(), q_lens.end(), int64_t(0)) * h; }

Problem make_problem(const Options& o) {
  Problem p{};
  p.options = o;
  p.b = o.b.value_or(o.kv_lens ? int(o.kv_lens->size()) : o.q_lens ? int(o.q_lens->size()) : 128);
  refuse_nonsense(o, p.b);
  refuse_missing_features(o);

  p.h = o.h;
  p.kv_heads = o.kv_heads.value_or(o.h);
  p.d = o.d;
  p.dv = o.dv.value_or(o.d);
  set_lengths(o, p);
  // One tensor can't hold Q beside K and V when their lengths differ.
  const bool own_query_lengths = o.q_lens || o.exact_s_q || p.s_q != p.s_kv;
  p.layout = o.layout == Layout::kPackedQkv && own_query_lengths ? Layout::kContiguousQKv : o.layout;

  p.precision = o.precision;
  p.out_precision = o.out_precision.value_or(o.precision);
  p.scale = o.scale_bmm1.value_or(1 / std::sqrt(float(o.d)));
  p.out_scale = o.precision == FMHA_INT8 || o.precision == FMHA_E4M3 ? o.scale_bmm2 : 1;
  if (o.precision == FMHA_INT8) p.weight_scale = o.scale_softmax.value_or(float(std::max(512, p.s_kv)));
  p.epsilon = o.epsilon.value_or(default_epsilon(o));

  set_mask(o, p);
  if (o.alibi || o.causal_alibi) p.slopes = alibi_slopes(p.h);
  if (o.sinks) p.sinks = draw_sinks(p);
  return p;
}

}  // namespace fmha::driver
