#include "driver/report.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>

#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "kernel/formats.h"

namespace fmha::driver {
namespace {

using std::printf;

const char* type_name(int precision) {
  const char* const names[] = {"FP32", "FP16", "FP16", "BF16", "E4M3", "INT8"};
  return names[precision];
}

const char* layout_name(Layout layout) {
  const char* const names[] = {"packed_qkv", "contiguous_q_kv", "separate_q_k_v", "paged_kv"};
  return names[int(layout)];
}

const char* mask_name(const Problem& p) {
  const bool window = p.window.left || p.window.right;
  if (p.options.custom_mask) return "custom_mask";
  if (!p.causal) return window ? "bidirectional_sliding_window" : "padding";
  return window || p.chunk_size ? "sliding_or_chunked_causal" : "causal";
}

void print_banner(const Problem& p) {
  const Options& o = p.options;
  const char* flash = o.non_flash ? "false" : o.non_tiled ? "true" : "true_tiled";
  printf("v1=%d il=%d s_q=%d, s=%d b=%d h=%d/%d d=%d/%d dtype=%s, output_dtype=%s, flash_attn=%s, "
         "warp_spec=%s, mask=%s, alibi=%s, attn=%s, qkv_layout=%s, wm=4 wn=1\n",
         o.v1, o.interleaved, p.s_q, p.s_kv, p.b, p.h, p.kv_heads, p.d, p.dv, type_name(p.precision),
         type_name(p.out_precision), flash, o.non_flash || o.non_warp_specialized ? "false" : "true",
         mask_name(p), p.slopes.empty() ? "false" : "true",
         p.kv_heads == 1 ? "mqa" : p.kv_heads == p.h ? "mha" : "gqa", layout_name(p.layout));
}

void print_bad_element(const Problem& p, const BadElement& bad) {
  const int precision = bad.column < 0 ? FMHA_FP32 : p.out_precision, digits = 2 * element_size(precision);
  if (bad.column < 0) {
    printf("\tInvalid softmax statistic for ni=%" PRId64 " (on %" PRId64 "):\n", bad.row, p.query_rows());
  } else {
    printf("\tInvalid result for ni=%" PRId64 " (on %" PRId64 ") mi=%d (on %d) ii=%" PRId64 ":\n", bad.row,
           p.query_rows(), bad.column, p.dv, bad.row * p.dv + bad.column);
  }
  printf("\t    Found...: 0x%0*x (%10.6f)\n", digits, encode(precision, bad.found), bad.found);
  printf("\t    Expected: 0x%0*x (%10.6f)\n", digits, encode(precision, bad.expected), bad.expected);
  printf("\t    Error...: %10.6f\n", bad.error);
}

void print_findings(const Problem& p, const Findings& f) {
  const double count = double(std::max<int64_t>(f.measured, 1)), mean = f.sum / count;
  printf("Checking .....: O = V * S\n");
  for (const BadElement& bad : f.first_bad) print_bad_element(p, bad);
  printf("Epsilon.......: %.8f\n", p.epsilon);
  printf("Rows checked..: %" PRId64 " of %" PRId64 "\n", f.rows, p.query_rows());
  printf("Tested........: %" PRId64 "\n", f.tested);
  printf("Failed........: %" PRId64 "\n", f.failed);
  printf("Error.........: Min=%12.6f, Max=%12.6f, Avg=%10.6f, Std=%10.6f\n", f.measured ? f.least : 0, f.most,
         mean, std::sqrt(std::max(0.0, f.sum_of_squares / count - mean * mean)));
  printf("Epsilon.......: %.8f\n", p.epsilon);
  printf("Infs..........: %" PRId64 "\n", f.infs);
}

// Hidden scores count too, so a mask whose tiles are skipped shows as a higher rate.
double operations(const Problem& p) {
  double pairs = 0;
  for (int b = 0; b < p.b; ++b) pairs += double(p.q_lens[b]) * p.kv_lens[b];
  return 2 * pairs * p.h * (p.d + p.dv);
}

// Each tensor once.
double bytes_moved(const Problem& p) {
  double keys = 0;
  for (const int length : p.kv_lens) keys += length;
  return double(p.query_rows()) * (p.d * element_size(p.precision) + p.dv * element_size(p.out_precision)) +
         keys * p.kv_heads * (p.d + p.dv) * element_size(p.precision);
}

void print_times(const Problem& p, const Result& result) {
  // The reference stands in for NVIDIA's unfused kernels, with its time scaled up to all the rows.
  const double rows = result.findings ? double(result.findings->rows) : 0;
  const double unfused = rows > 0 ? result.check_seconds * double(p.query_rows()) / rows : 0;
  const double fused = std::max(result.kernel_seconds, 1e-9), ratio = unfused / fused;
  const double tflops = operations(p) / fused * 1e-12, gigabytes = bytes_moved(p) / fused * 1e-9;
  if (p.options.program == kFmhca && p.options.verbose) {
    printf("Fused time ...: %.6fms\nRatio ........: %.2fx\n", fused * 1e3, ratio);
  } else if (p.options.program == kFmhca) {
    printf("Elapsed ......: %.6f (%.2fx)\n", fused * 1e3 * p.options.runs, ratio);
  } else if (p.options.verbose) {
    printf("Non-fused time: %.6f ms\nFused time ...: %.6f us\n", unfused * 1e3, fused * 1e6);
    printf("Tensor core ..: %.4f Tflop/s\nBandwidth ....: %.2f GB/s\n", tflops, gigabytes);
  } else {
    printf("Elapsed ......: %.6f us (%.2fx), %.4f Tflop/s, %.2f GB/s\n", fused * 1e6, ratio, tflops,
           gigabytes);
  }
}

}  // namespace

void print_header(const Problem& p, const std::string& command, const std::optional<gpu::Info>& gpu) {
  if (p.options.verbose) {
    printf("Command.......: %s\n", command.c_str());
    if (gpu) {
      printf("Device........: %s\n", gpu->name.c_str());
    } else {
      printf("Device........: CPU (%s, %d threads)\n", cpu::instruction_set(), cpu::thread_limit());
    }
    printf("Arch.(sm).....: %d\n#.of.SMs......: %d\n", gpu ? gpu->sm : 0, gpu ? gpu->multiprocessors : 0);
    printf("Batch ........: %d\nHeads ........: %d\nDimension ....: %d\n", p.b, p.h, p.d);
    printf("Seq len Q ....: %d\nSeq len KV ...: %d\n", p.s_q, p.s_kv);
    printf("Warm-up runs .: %d\nRuns..........: %d\n", p.options.warm_up_runs, p.options.runs);
    printf("Scale bmm1 ...: %.6f\nScale softmax.: %.6f\nScale bmm2 ...: %.6f\n", p.scale,
           p.weight_scale.value_or(1), p.out_scale);
  }
  if (p.options.program == kFmha) print_banner(p);
  std::fflush(stdout);  // a kernel that crashes must not take these lines with it
}

void print_result(const Problem& p, const Result& result) {
  if (result.findings && p.options.verbose) print_findings(p, *result.findings);
  const char* verdict = !result.findings ? "33mDISABLED" : result.failed() ? "31mFAILED" : "32mSUCCESS";
  printf("Checks........: \033[0;%s\033[0m\n", verdict);
  if (p.options.program == kFmhca && result.failed()) {
    printf("v1=0 il=0 s_q=%d s_kv=%d b=%d h=%d d=%d dtype=%s\n", p.s_q, p.s_kv, p.b, p.h, p.d,
           type_name(p.precision));
  }
  print_times(p, result);
}

}  // namespace fmha::driver
