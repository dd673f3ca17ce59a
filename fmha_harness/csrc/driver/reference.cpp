#include "driver/reference.h"

#include <algorithm>
#include <cmath>

namespace fmha::driver {
namespace {

// The relative error of a weight computed in fp32: 64 roundings, for an exponent of up to about 30 in size
// (rounded twice), the exponential itself, and the sum that normalises it.
constexpr double kWeightError = 0x1p-18;

bool is_visible(const Problem& p, int64_t at, int64_t j) {
  if ((p.causal || p.options.custom_mask) && j > at) return false;
  if (p.window.left && j < at - *p.window.left) return false;
  if (p.window.right && j > at + *p.window.right) return false;
  return !p.chunk_size || (at >= 0 && j / *p.chunk_size == at / *p.chunk_size);
}

// These two go four elements at a time, which is what lets a compiler use vectors at -O2.
double dot(const double* a, const double* b, int size) {
  double sums[4] = {};
  int c = 0;
  for (; c + 4 <= size; c += 4) {
    for (int n = 0; n < 4; ++n) sums[n] += a[c + n] * b[c + n];
  }
  for (; c < size; ++c) sums[0] += a[c] * b[c];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

void add_scaled(double* __restrict to, double factor, const double* __restrict from, int size) {
  int c = 0;
  for (; c + 4 <= size; c += 4) {
    for (int n = 0; n < 4; ++n) to[c + n] += factor * from[c + n];
  }
  for (; c < size; ++c) to[c] += factor * from[c];
}

// [row][key], with -inf for a hidden key.
std::vector<std::vector<double>> scores_of(const Problem& p, const Inputs& inputs, const RowGroup& group) {
  const int count = int(group.rows.size()), n_kv = p.kv_lens[group.b];
  std::vector<double> q(size_t(count) * p.d), k(p.d);
  for (int r = 0; r < count; ++r) inputs.q.write_exact(group.b, group.h, group.rows[r], &q[r * p.d]);
  std::vector<std::vector<double>> scores(count, std::vector<double>(n_kv, -INFINITY));
  for (int j = 0; j < n_kv; ++j) {
    inputs.k.write_exact(group.b, group.h / (p.h / p.kv_heads), j, k.data());
    for (int r = 0; r < count; ++r) {
      const int at = group.rows[r] + n_kv - p.q_lens[group.b];
      if (!is_visible(p, at, j)) continue;
      double score = p.scale * dot(&q[r * p.d], k.data(), p.d);
      if (const double cap = p.options.softcap; cap > 0) score = cap * std::tanh(score / cap);
      if (!p.slopes.empty()) score -= double(p.slopes[group.h]) * std::abs(at - j);
      scores[r][j] = score;
    }
  }
  return scores;
}

// In place. Returns the log of the denominator.
double softmax(std::vector<double>& row, double sink) {
  double peak = sink;
  for (const double score : row) peak = std::max(peak, score);
  if (peak == -INFINITY) {
    std::fill(row.begin(), row.end(), 0.0);
    return -INFINITY;
  }
  double sum = std::exp(sink - peak);
  for (double& x : row) sum += x = std::exp(x - peak);
  for (double& x : row) x /= sum;
  return peak + std::log(sum);
}

double to_int8(double weight) { return std::min(127.0, std::nearbyint(weight)); }

}  // namespace

std::vector<ReferenceRow> reference(const Problem& p, const Inputs& inputs, const RowGroup& group) {
  const bool eight_bit = p.precision == FMHA_INT8 || p.precision == FMHA_E4M3;
  std::vector<std::vector<double>> weights = scores_of(p, inputs, group);
  std::vector<ReferenceRow> rows;
  for (std::vector<double>& row : weights) {
    const double lse = softmax(row, p.sinks.empty() ? -INFINITY : p.sinks[group.h]);
    rows.push_back({std::vector<double>(p.dv), std::vector<double>(p.dv), lse});
  }

  std::vector<double> v(p.dv), v_size(p.dv);
  for (int j = 0; j < p.kv_lens[group.b]; ++j) {
    inputs.v.write_exact(group.b, group.h / (p.h / p.kv_heads), j, v.data());
    if (eight_bit) std::transform(v.begin(), v.end(), v_size.begin(), [](double x) { return std::abs(x); });
    for (size_t r = 0; r < rows.size(); ++r) {
      double weight = weights[r][j], doubt = weight * kWeightError;
      if (weight == 0) continue;
      if (p.weight_scale) {
        const double scaled = weight * *p.weight_scale;
        weight = to_int8(scaled);
        doubt = to_int8(scaled * (1 + kWeightError)) - to_int8(scaled * (1 - kWeightError));
      }
      add_scaled(rows[r].out.data(), weight * p.out_scale, v.data(), p.dv);
      if (!eight_bit || doubt == 0) continue;
      add_scaled(rows[r].slack.data(), doubt * std::abs(p.out_scale), v_size.data(), p.dv);
    }
  }
  // Sums of int8 products are exact, but scaling one rounds three times, unless by a power of two.
  if (int exponent; p.weight_scale && std::abs(std::frexp(p.out_scale, &exponent)) != 0.5f) {
    for (ReferenceRow& row : rows) {
      for (int c = 0; c < p.dv; ++c) row.slack[c] += (std::abs(row.out[c]) + row.slack[c]) * 0x1p-22;
    }
  }
  return rows;
}

}  // namespace fmha::driver
