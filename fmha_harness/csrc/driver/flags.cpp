// The one table of flags, for both programs.
#include <algorithm>
#include <climits>

#include "driver/errors.h"
#include "driver/values.h"
#include "kernel/validate.h"

namespace fmha::driver {
namespace {

constexpr int kBoth = kFmha | kFmhca;
constexpr int kMaxCount = 1 << 20, kMaxTokens = 1 << 24, kMaxRange = 1 << 16;
constexpr float kMaxScale = 1e30f;

struct Flag {
  const char* name;
  int programs;
  bool takes_value;
  void (*apply)(Options& o, const std::string& text);
};

#define SWITCH(effect) false, []([[maybe_unused]] Options& o, const std::string&) { effect; }
#define VALUE(effect) true, []([[maybe_unused]] Options& o, const std::string& text) { effect; }
#define NO_EFFECT

const Flag kFlags[] = {
    {"-b", kBoth, VALUE(o.b = read_int(text, 1, kMaxCount))},
    {"-h", kBoth, VALUE(o.h = read_int(text, 1, kMaxCount))},
    {"-d", kBoth, VALUE(o.d = read_int(text, 1, kMaxHeadSize))},
    {"-dv", kFmha, VALUE(o.dv = read_int(text, 1, kMaxHeadSize))},
    {"-s", kFmha, VALUE(o.s = read_int(text, 0, kMaxTokens))},
    {"-s-kv", kFmhca, VALUE(o.s = read_int(text, 0, kMaxTokens))},
    {"-s-q", kBoth, VALUE(o.s_q = read_int(text, 0, kMaxTokens))},
    {"-min-s", kBoth, VALUE(o.min_s = read_int(text, 0, INT_MAX))},
    {"-fix-s", kFmha, SWITCH(o.fix_s = true)},
    {"-num-grouped-heads", kFmha, VALUE(o.grouped_heads = read_int(text, 1, kMaxCount))},

    {"-fp16", kBoth, SWITCH(o.precision = FMHA_FP16)},
    {"-fp16-fp32", kFmha, SWITCH(o.precision = FMHA_FP16_FP32)},
    {"-bf16", kFmha, SWITCH(o.precision = FMHA_BF16)},
    {"-int8", kBoth, SWITCH(o.precision = FMHA_INT8)},
    {"-e4m3", kBoth, SWITCH(o.precision = FMHA_E4M3)},
    {"-e4m3-fp16", kFmha, SWITCH(o.precision = FMHA_E4M3)},
    {"-e4m3-fp32", kFmha, SWITCH(o.precision = FMHA_E4M3)},
    {"-fp16-output", kFmha, SWITCH(o.out_precision = FMHA_FP16)},
    {"-bf16-output", kFmha, SWITCH(o.out_precision = FMHA_BF16)},

    {"-causal-mask", kFmha, SWITCH(o.causal = true)},
    {"-sliding-or-chunked-causal-mask", kFmha, SWITCH(o.causal = true)},
    {"-bidirectional-sliding-window-mask", kFmha, SWITCH(o.bidirectional = true)},
    {"-custom-mask", kFmha, SWITCH(o.custom_mask = true)},
    {"-sliding-window-size", kFmha, VALUE(o.window_size = read_int(text, 1, INT_MAX))},
    {"-chunked-attention-size", kFmha, VALUE(o.causal_chunk_size = read_int(text, 1, INT_MAX))},

    {"-multi-query-attention", kFmha, SWITCH(o.kv_heads = 1)},
    {"-mqa", kFmha, SWITCH(o.kv_heads = 1)},
    {"-grouped-query-attention", kFmha, VALUE(o.kv_heads = read_int(text, 1, kMaxCount))},
    {"-gqa", kFmha, VALUE(o.kv_heads = read_int(text, 1, kMaxCount))},

    {"-contiguous-q-kv", kFmha, SWITCH(o.layout = Layout::kContiguousQKv)},
    {"-separate-q-k-v", kFmha, SWITCH(o.layout = Layout::kSeparate)},
    {"-paged-kv", kFmha, SWITCH(o.layout = Layout::kPagedKv)},
    {"-tokens-per-block", kFmha, VALUE(o.page_size = read_int(text, 1, kMaxTokens))},
    {"-pad-s", kFmha, SWITCH(o.padded = true)},
    {"-il", kBoth, SWITCH(o.interleaved = true)},
    {"-v1", kFmha, SWITCH(o.v1 = true)},

    {"-alibi", kFmha, SWITCH(o.causal_alibi = true)},
    {"-softcapping-scale-bmm1", kFmha, VALUE(o.softcap = read_float(text, 0, kMaxScale))},
    {"-use-attention-sinks", kFmha, SWITCH(o.sinks = true)},
    {"-save-softmax", kFmha, SWITCH(o.save_softmax = true)},
    {"-scale-bmm1", kBoth, VALUE(o.scale_bmm1 = read_float(text, -kMaxScale, kMaxScale))},
    {"-scale-softmax", kBoth, VALUE(o.scale_softmax = read_float(text, 1 / kMaxScale, kMaxScale))},
    {"-scale-bmm2", kBoth, VALUE(o.scale_bmm2 = read_float(text, -kMaxScale, kMaxScale))},
    {"-scale-max", kBoth, SWITCH(NO_EFFECT)},

    {"-use-tma", kBoth, SWITCH(NO_EFFECT)},
    {"-force-non-flash-attention", kFmha, SWITCH(o.non_flash = true)},
    {"-force-non-warp-specialization", kFmha, SWITCH(o.non_warp_specialized = true)},
    {"-force-non-granular-tiling", kFmha, SWITCH(o.non_tiled = true)},
    {"-force-non-tiled", kFmha, SWITCH(o.non_tiled = true)},
    {"-force-unroll", kFmha, SWITCH(NO_EFFECT)},
    {"-ignore-b1opt", kBoth, SWITCH(NO_EFFECT)},
    {"-force-flash-attention", kFmha, SWITCH(o.deprecated_flash = true)},

    {"-sage-block-q", kFmha, VALUE(o.sage_q = read_int(text, 0, INT_MAX))},
    {"-sage-block-k", kFmha, VALUE(o.sage_k = read_int(text, 0, INT_MAX))},
    {"-sage-block-v", kFmha, VALUE(o.sage_v = read_int(text, 0, INT_MAX))},
    {"-skip-softmax-threshold-scale-factor", kFmha,
     VALUE(o.skip_softmax_threshold = read_float(text, 0, kMaxScale))},
    {"-skip-softmax-stat", kFmha, SWITCH(o.skip_softmax_stat = true)},

    {"-1s", kBoth, SWITCH(o.q.ones = o.k.ones = o.v.ones = true)},
    {"-1s-q", kBoth, SWITCH(o.q.ones = true)},
    {"-1s-k", kBoth, SWITCH(o.k.ones = true)},
    {"-1s-v", kBoth, SWITCH(o.v.ones = true)},
    {"-1s-mask", kFmhca, SWITCH(NO_EFFECT)},
    {"-range-q", kBoth, VALUE(o.q.range = read_int(text, 1, kMaxRange))},
    {"-range-k", kBoth, VALUE(o.k.range = read_int(text, 1, kMaxRange))},
    {"-range-v", kBoth, VALUE(o.v.range = read_int(text, 1, kMaxRange))},
    {"-scale-q", kBoth, VALUE(o.q.scale = read_float(text, -kMaxScale, kMaxScale))},
    {"-scale-k", kBoth, VALUE(o.k.scale = read_float(text, -kMaxScale, kMaxScale))},
    {"-scale-v", kBoth, VALUE(o.v.scale = read_float(text, -kMaxScale, kMaxScale))},
    {"-dropout", kBoth, VALUE(read_float(text, 0, 1))},

    {"-runs", kBoth, VALUE(o.runs = read_int(text, 1, kMaxCount))},
    {"-warm-up-runs", kBoth, VALUE(o.warm_up_runs = read_int(text, 0, kMaxCount))},
    {"-epsilon", kBoth, VALUE(o.epsilon = read_float(text, 0, kMaxScale))},
    {"-skip-checks", kBoth, SWITCH(o.skip_checks = true)},
    {"-v", kBoth, VALUE(o.verbose = read_int(text, 0, INT_MAX))},

    {"-x-fp32", kFmha, SWITCH(o.precision = FMHA_FP32)},
    {"-x-s-q", kFmha, VALUE(o.exact_s_q = read_int(text, 0, kMaxTokens))},
    {"-x-q-lens", kFmha, VALUE(o.q_lens = read_list(text, 0, kMaxTokens))},
    {"-x-kv-lens", kFmha, VALUE(o.kv_lens = read_list(text, 0, kMaxTokens))},
    {"-x-window", kFmha, VALUE(o.window = read_window(text))},
    {"-x-chunk-size", kFmha, VALUE(o.chunk_size = read_int(text, 1, INT_MAX))},
    {"-x-alibi", kFmha, SWITCH(o.alibi = true)},
    {"-x-mask", kFmha, VALUE(o.named_mask = text)},
    {"-x-probe", kFmha, VALUE(o.probe = text)},
    {"-x-seed", kBoth, VALUE(o.seed = read_seed(text))},
    {"-x-cpu", kBoth, SWITCH(o.force_cpu = true)},
};

Options defaults(Program program) {
  Options o;
  o.program = program;
  if (program == kFmhca) {
    o.s_q = o.min_s = 4096;
    o.s = 77;
    o.layout = Layout::kContiguousQKv;
  }
  return o;
}

}  // namespace

Options parse_flags(Program program, const std::vector<std::string>& arguments) {
  Options options = defaults(program);
  for (size_t n = 0; n < arguments.size(); ++n) {
    const std::string& name = arguments[n];
    const Flag* flag = std::find_if(std::begin(kFlags), std::end(kFlags),
                                    [&](const Flag& f) { return (f.programs & program) && name == f.name; });
    if (flag == std::end(kFlags)) throw UsageError("Unrecognized option: " + name);
    if (flag->takes_value && ++n == arguments.size()) throw UsageError(name + " needs a value");
    try {
      flag->apply(options, arguments[n]);
    } catch (const UsageError& wanted) {
      throw UsageError(name + " is '" + arguments[n] + "', but should be " + wanted.what());
    }
  }
  return options;
}

std::vector<std::pair<std::string, bool>> list_flags(Program program) {
  std::vector<std::pair<std::string, bool>> flags;
  for (const Flag& flag : kFlags) {
    if (flag.programs & program) flags.emplace_back(flag.name, flag.takes_value);
  }
  return flags;
}

}  // namespace fmha::driver
