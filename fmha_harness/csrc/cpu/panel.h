// The online softmax of one panel of queries, a tile of keys at a time.
#pragma once

#include "cpu/product.h"
#include "kernel/formats.h"
#include "kernel/scores.h"

namespace fmha::cpu {
namespace {

struct Panel {
  int first, rows;
  Line *q, *out;                        // [d] and [dv]
  KeyRange any, all;                    // the keys that some row sees, and that every row sees
  Ints begin[kVectors], end[kVectors];  // each row's own
  Line peak, sum;                       // the greatest logit so far, and the weights' sum relative to it
  Line shrink;                          // what the last tile's new peak did to all that came before
  Line normaliser;                      // for FMHA_INT8_WEIGHTS, from the first pass
};

// Decoded keys or values, of which a panel uses `count` from key number `first` on.
struct Tile {
  const float* rows;
  int64_t stride;
  int first, count;
};

FMHA_INLINE void start_panel(const fmha_params& p, const Head& head, Panel& panel) {
  const KeyRange top = visible_keys(p, head, panel.first);
  const KeyRange bottom = visible_keys(p, head, panel.first + panel.rows - 1);
  panel.any = {top.begin, bottom.end};
  panel.all = {bottom.begin, top.end};
  for (int row = 0; row < kPanelRows; ++row) {
    const KeyRange keys = row < panel.rows ? visible_keys(p, head, panel.first + row) : bottom;
    panel.begin[row / kLanes][row % kLanes] = keys.begin;
    panel.end[row / kLanes][row % kLanes] = keys.end;
  }
  for (int v = 0; v < kVectors; ++v) {
    panel.peak[v] = splat(-INFINITY);
    panel.sum[v] = Floats{};
    for (int c = 0; c < p.dv; ++c) panel.out[c][v] = Floats{};
  }
}

void apply_rule(const ScoreRule rule, const Head& head, const Panel& panel, const Tile& keys, Line* scores) {
  Ints origin[kVectors] = {};
  for (int row = 0; row < kPanelRows; ++row) {
    origin[row / kLanes][row % kLanes] = alibi_origin(position(head, panel.first + row)) - keys.first;
  }
  for (int j = 0; j < keys.count; ++j) {
    FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Floats distance = magnitude(__builtin_convertvector(origin[v] - j, Floats));
      scores[j][v] = logit(rule, scores[j][v], distance, [](Floats x) { return tanh_of(x); });
    }
  }
}

// Hidden scores are replaced, not added to, so that no value there can matter.
void hide_keys(const fmha_params& p, const Head& head, const Panel& panel, const Tile& keys, Line* scores) {
  const auto hide_outside_ranges = [&](int from, int to) {
    for (int j = greater(from, keys.first); j < lesser(to, keys.first + keys.count); ++j) {
      Line& line = scores[j - keys.first];
      FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) {
        line[v] = ((j >= panel.begin[v]) & (j < panel.end[v])) ? line[v] : splat(-INFINITY);
      }
    }
  };
  hide_outside_ranges(0, panel.all.begin);
  hide_outside_ranges(panel.all.end, head.n_kv);
  if (!has(p, FMHA_MASK)) return;
  for (int row = 0; row < panel.rows; ++row) {
    const uint8_t* visible = mask_row(p, head, panel.first + row) + keys.first;
    if (!__builtin_memchr(visible, 0, size_t(keys.count))) continue;
    for (int j = 0; j < keys.count; ++j) {
      if (!visible[j]) scores[j].of_row(row) = -INFINITY;
    }
  }
}

__attribute__((noinline)) void compute_logits(const fmha_params& p, const Head& head, const ScoreRule& rule,
                                              const Panel& panel, const Tile& keys, Line* scores) {
  product(keys.rows, keys.stride, 1, panel.q, keys.count, int(p.d),
          [&](int j, int v, Floats dot) { scores[j][v] = dot; });
  if (!rule.plain) apply_rule(rule, head, panel, keys, scores);
  hide_keys(p, head, panel, keys, scores);
}

// A row that has seen no key yet has a peak of -inf, and -inf minus that would be NaN.
FMHA_INLINE Floats finite_base(Floats peak) { return peak == -INFINITY ? Floats{} : peak; }

// Turns logits into weights relative to the new peak.
__attribute__((noinline)) void update_softmax(const ScoreRule& rule, Panel& panel, int count, Line* scores) {
  const float to_log2 = rule.unit * kLog2e;
  Line peak = panel.peak, base, sum;
  for (int j = 0; j < count; ++j) {
    FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) peak[v] = maximum(peak[v], scores[j][v]);
  }
  FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) {
    base[v] = finite_base(peak[v]);
    sum[v] = Floats{};
  }
  for (int j = 0; j < count; ++j) {
    FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) {
      scores[j][v] = exp2_of((scores[j][v] - base[v]) * to_log2);
      sum[v] += scores[j][v];
    }
  }
  FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) {
    panel.shrink[v] = exp2_of((panel.peak[v] - base[v]) * to_log2);
    panel.sum[v] = panel.sum[v] * panel.shrink[v] + sum[v];
    panel.peak[v] = peak[v];
  }
}

// The second pass of FMHA_INT8_WEIGHTS: the rows' totals are known, so logits become final weights.
void quantise_weights(const ScoreRule& rule, Panel& panel, int count, Line* scores) {
  for (int v = 0; v < kVectors; ++v) {
    const Floats base = finite_base(panel.peak[v]);
    for (int j = 0; j < count; ++j) {
      const Floats weight = exp2_of((scores[j][v] - base) * (rule.unit * kLog2e)) * panel.normaliser[v];
      scores[j][v] = round_to_integer(weight > 127 ? splat(127) : weight);
    }
    panel.shrink[v] = splat(1);
  }
}

__attribute__((noinline)) void add_values(const fmha_params& p, Panel& panel, const Tile& values,
                                          const Line* weights) {
  Line* const out = panel.out;
  product(values.rows, 1, values.stride, weights, int(p.dv), values.count,
          [&](int c, int v, Floats sum) { out[c][v] = out[c][v] * panel.shrink[v] + sum; });
  if (p.precision != FMHA_FP16) return;
  for (int c = 0, dv = int(p.dv); c < dv; ++c) {
    FMHA_UNROLLED for (int v = 0; v < kVectors; ++v) {
      out[c][v] = Floats(round_to_fp16_significand(Bits(out[c][v])));
    }
  }
}

}  // namespace
}  // namespace fmha::cpu
