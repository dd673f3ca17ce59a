// Dense fp32 attention on the CPU, with an optional causal mask, behind the C entry point.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

#include "fmha.h"

static float* row(const fmha_tensor& t, int64_t b, int64_t h, int64_t i) {
  return static_cast<float*>(t.data) + b * t.batch_stride + h * t.head_stride + i * t.token_stride;
}

// Your kernel goes here. This one does a single query, against the first `keys` keys.
static void attend(const fmha_params& p, int64_t b, int64_t h, int64_t i, int64_t keys) {
  const int64_t kv_h = h / (p.heads / p.kv_heads);
  std::vector<double> weights(keys), out(p.dv);
  double peak = -INFINITY, sum = 0;
  for (int64_t j = 0; j < keys; ++j) {
    for (int64_t c = 0; c < p.d; ++c) weights[j] += double(row(p.q, b, h, i)[c]) * row(p.k, b, kv_h, j)[c];
    peak = std::max(peak, weights[j] *= p.scale);
  }
  for (double& weight : weights) sum += weight = std::exp(weight - peak);
  for (int64_t j = 0; j < keys; ++j)
    for (int64_t c = 0; c < p.dv; ++c) out[c] += weights[j] / sum * row(p.v, b, kv_h, j)[c];
  std::copy(out.begin(), out.end(), row(p.out, b, h, i));
}

int fmha_supports(const fmha_params* p, char* reason, size_t size) {
  const char* lack = p->version != FMHA_VERSION   ? "another version of fmha.h"
                     : p->memory != FMHA_HOST     ? "only host memory"
                     : p->precision != FMHA_FP32  ? "only fp32"
                     : p->features & ~FMHA_CAUSAL ? "only dense batches, with no feature but a causal mask"
                                                  : nullptr;
  if (lack) std::snprintf(reason, size, "%s", lack);
  return lack ? FMHA_UNSUPPORTED : FMHA_OK;
}

int fmha_forward(const fmha_params* p, char* reason, size_t size) {
  if (const int status = fmha_supports(p, reason, size)) return status;
  for (int64_t b = 0; b < p->batch; ++b)
    for (int64_t h = 0; h < p->heads; ++h)
      for (int64_t i = 0; i < p->s_q; ++i) {
        const int64_t position = i + p->s_kv - p->s_q;
        attend(*p, b, h, i, p->features & FMHA_CAUSAL ? std::max<int64_t>(position + 1, 0) : p->s_kv);
      }
  return FMHA_OK;
}
