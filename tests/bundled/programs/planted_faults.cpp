// Linked with --wrap=fmha_forward: the real kernel with the one fault that PLANTED_FAULT names.
#include <cstdlib>
#include <string>
#include <vector>

#include "kernel/formats.h"
#include "kernel/layout.h"

extern "C" decltype(fmha_forward) __real_fmha_forward, __wrap_fmha_forward;

int __wrap_fmha_forward(const fmha_params* params, char* reason, size_t reason_size) {
  const std::string fault = std::getenv("PLANTED_FAULT");
  fmha_params p = *params;
  std::vector<int32_t> identity;
  if (fault == "nothing_written") return FMHA_OK;
  if (fault == "scale") p.scale *= 1.1f;
  if (fault == "window_too_wide") ++p.window_left;
  if (fault == "last_head_lost") p.heads = --p.kv_heads;
  if (fault == "first_kv_head_for_all") p.k.head_stride = 0;
  if (fault.rfind("ignores_", 0) == 0) p.features &= ~uint32_t(std::stoi(fault.substr(8)));
  if (fault == "pages_in_order") {
    for (int n = 0; n < p.batch * p.block_table_stride; ++n) identity.push_back(n);
    p.block_table = identity.data();
  }
  const int status = __real_fmha_forward(&p, reason, reason_size);

  // A row that is neither an end nor the edge of a tile, and the very last one.
  const fmha::Head head = fmha::locate_head(p, p.batch - 1, p.heads - 1);
  const int precision = fmha::out_precision(p), inner = head.n_q / 2 + 5, last = head.n_q - 1;
  const auto change = [&](int i, float by) {
    const int64_t at = fmha::query_offset(p, p.out, head, i);
    fmha::store_element(precision, p.out.data, at, fmha::load_element(precision, p.out.data, at) + by);
  };
  if (fault == "one_inf") change(inner, INFINITY);
  if (fault == "one_nan") change(inner, NAN);
  if (fault == "last_row_off_by_one") change(last, 1);
  const auto clear = [&](const fmha::Head& of, int i) {
    const int64_t at = fmha::query_offset(p, p.out, of, i);
    for (int c = 0; c < p.dv; ++c) fmha::store_element(precision, p.out.data, at + c, 0);
  };
  if (fault == "last_row_zero") clear(head, last);
  if (fault == "inner_row_zero") clear(head, inner);
  for (int n = 0; fault == "zeros_above_8192_keys" && n < p.batch * p.heads; ++n) {
    const fmha::Head each = fmha::locate_head(p, n / p.heads, n % p.heads);
    for (int i = 0; i < each.n_q; ++i) {
      const bool causal = p.features & FMHA_CAUSAL;
      if ((causal ? i + 1 + each.n_kv - each.n_q : each.n_kv) > 8192) clear(each, i);
    }
  }
  if (fault == "statistic")
    static_cast<float*>(p.lse.data)[fmha::query_offset(p, p.lse, head, last)] += 1e-3f;
  return status;
}
