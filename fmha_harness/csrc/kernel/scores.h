// What a score is and which keys a row sees: the one definition behind the CPU and the CUDA kernel.
#pragma once

#include <math.h>

#include "kernel/layout.h"

namespace fmha {

constexpr float kLog2e = 1.44269504088896341f;

// Keys begin to end - 1. Every mask but the explicit one leaves a row such a range, and neither of its ends
// moves back from one row to the next: the ranges of a block's first and last row bound those of the rest.
struct KeyRange {
  int begin, end;
};

FMHA_INLINE int position(const Head& head, int i) { return i + (head.n_kv - head.n_q); }

FMHA_INLINE KeyRange visible_keys(const fmha_params& p, const Head& head, int i) {
  constexpr int64_t kOpen = int64_t(1) << 32;  // as wide as any window, and safe to add
  const int64_t at = position(head, i);
  int64_t begin = 0, end = head.n_kv;
  if (has(p, FMHA_CAUSAL)) end = lesser(end, at + 1);
  if (has(p, FMHA_WINDOW_LEFT)) begin = greater(begin, at - greater(lesser(p.window_left, kOpen), -kOpen));
  if (has(p, FMHA_WINDOW_RIGHT)) end = lesser(end, at + greater(lesser(p.window_right, kOpen), -kOpen) + 1);
  if (has(p, FMHA_CHUNKS)) {
    if (at < 0) return {0, 0};  // its chunk has a negative number, and no key's has
    const int64_t first = at - at % p.chunk_size;
    begin = greater(begin, first);
    end = lesser(end, first + p.chunk_size);
  }
  return {int(lesser<int64_t>(begin, head.n_kv)), int(greater<int64_t>(end, 0))};
}

// Turns a dot product into a logit, where score = logit * unit and unit > 0. In plain attention the logit
// is the dot product itself, so that the row's maximum is subtracted before the scale can round anything.
struct ScoreRule {
  bool plain, capped, sloped;
  float gain, unit;
  float softcap, slope;
};

FMHA_INLINE ScoreRule score_rule(const fmha_params& p, const Head& head) {
  double scale = p.scale;
  if (has(p, FMHA_DECODE_SCALES)) scale *= double(p.q_scale) * p.k_scale;
  ScoreRule rule{false, has(p, FMHA_SOFTCAP), has(p, FMHA_ALIBI), float(scale), 1.0f, p.softcap, 0.0f};
  if (rule.capped) rule.gain = float(scale / p.softcap);
  if (rule.sloped) rule.slope = p.alibi_slopes[head.h];
  rule.plain = !rule.capped && !rule.sloped && rule.gain > 1e-30f;
  if (rule.plain) rule.unit = rule.gain;
  return rule;
}

// ALiBi's distances are taken from here. A query that stands before the first key is further from every key
// by the same amount, which would only cost the logits their precision; total_of_row puts it back.
FMHA_INLINE int alibi_origin(int at) { return greater(at, 0); }

// T is float or a vector of floats; `distance` is |alibi_origin(p) - j|.
template <class T, class Tanh> FMHA_INLINE T logit(const ScoreRule& rule, T dot, T distance, Tanh tanh_of) {
  if (rule.plain) return dot;
  T x = dot * rule.gain;
  if (rule.capped) x = tanh_of(x) * rule.softcap;
  return rule.sloped ? x - distance * rule.slope : x;
}

// Ends a row whose greatest logit is `peak` and whose weights, relative to that one, add up to `sum`.
struct RowTotal {
  double normaliser;  // what turns those weights into probabilities
  float lse;
};

FMHA_INLINE RowTotal total_of_row(const fmha_params& p, const Head& head, const ScoreRule& rule, int i,
                                  float peak, float sum) {
  const double sink = has(p, FMHA_SINKS) ? p.sinks[head.h] : -INFINITY;
  if (sum == 0) return {0, float(sink)};
  if (!has(p, FMHA_SINKS | FMHA_LSE)) return {1.0 / sum, 0};
  const double top = double(peak) * rule.unit + double(rule.slope) * lesser(position(head, i), 0);
  const double base = greater(top, sink);
  const double shrink = exp(top - base), denominator = sum * shrink + exp(sink - base);
  return {shrink / denominator, float(base + log(denominator))};
}

FMHA_INLINE double value_scale(const fmha_params& p) { return has(p, FMHA_DECODE_SCALES) ? p.v_scale : 1; }

}  // namespace fmha
