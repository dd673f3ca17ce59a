#include "driver/run.h"

#include <sys/resource.h>

#include <chrono>
#include <cstdio>

#ifdef __linux__
#include <sys/prctl.h>
#endif

#include "cpu/cpu.h"
#include "driver/errors.h"
#include "driver/params.h"
#include "driver/report.h"

namespace fmha::driver {
namespace {

void call(decltype(fmha_forward) entry, const fmha_params& params) {
  char reason[512] = "";
  switch (entry(&params, reason, sizeof reason)) {
    case FMHA_OK: return;
    case FMHA_UNSUPPORTED: throw Unsupported(reason);
    case FMHA_INVALID: throw UsageError(reason);
    case FMHA_OUT_OF_MEMORY: throw std::bad_alloc();
    default: throw std::runtime_error(reason);
  }
}

double time_on_host(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Result execute(const Problem& problem, bool on_gpu) {
  const Options& o = problem.options;
  Arena arena(on_gpu);
  const Tensors tensors(problem, arena);
  const fmha_params params = make_params(problem, tensors, arena, on_gpu);
  call(fmha_supports, params);
  const Inputs inputs(problem);
  tensors.fill(problem, inputs);
  arena.upload_all();

  const auto launch = [&](int runs) {
    for (int n = 0; n < runs; ++n) call(fmha_forward, params);
  };
  Result result;
  launch(o.warm_up_runs);
  result.kernel_seconds = (on_gpu ? gpu::time : time_on_host)([&] { launch(o.runs); }) / o.runs;
  if (o.skip_checks) return result;
  arena.download(tensors.out.buffer);
  arena.download(tensors.lse.buffer);
  result.check_seconds = time_on_host([&] { result.findings = check(problem, inputs, tensors); });
  return result;
}

int print_help(Program program, const char* name) {
  std::printf("usage: %s [FLAG...]\nRuns one attention case and checks it. -h is heads.\n\n", name);
  for (const auto& [flag, takes_value] : list_flags(program)) {
    std::printf("  %s%s\n", flag.c_str(), takes_value ? " VALUE" : "");
  }
  return 0;
}

int run_or_throw(Program program, int argc, char** argv) {
  if (argc == 2 && std::string(argv[1]) == "--help") return print_help(program, argv[0]);
  std::string command;
  for (int n = 0; n < argc; ++n) command += (n ? " " : "") + std::string(argv[n]);
  const Problem problem = make_problem(parse_flags(program, {argv + (argc > 0), argv + argc}));
  if (problem.options.deprecated_flash) {
    std::fputs("Warning: -force-flash-attention is deprecated.\n", stderr);
  }
  if (const Status status = cpu::supports(); !status.ok()) throw UsageError(status.reason);

  const std::optional<gpu::Info> gpu = problem.options.force_cpu ? std::nullopt : gpu::find();
  print_header(problem, command, gpu);
  const Result result = execute(problem, gpu.has_value());
  print_result(problem, result);
  return result.failed();
}

// NVIDIA's binary fails an assertion here. The signal is its interface; a core file would be only litter.
[[noreturn]] void abort_without_core() {
  const rlimit none{0, 0};
  setrlimit(RLIMIT_CORE, &none);
#ifdef __linux__
  prctl(PR_SET_DUMPABLE, 0);  // a core that is piped to a handler ignores the limit
#endif
  std::abort();
}

}  // namespace

int run(Program program, int argc, char** argv) {
  try {
    return run_or_throw(program, argc, argv);
  } catch (const UsageError& error) {
    std::fprintf(stderr, "%s. Aborting!\n", error.what());
    return 255;
  } catch (const Unsupported& error) {
    std::fprintf(stderr, "Unsupported config: %s.\n", error.what());
    abort_without_core();
  } catch (const std::bad_alloc&) {
    std::fputs("Error: out of memory. Try a smaller -b, -h or -s.\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  return 1;
}

}  // namespace fmha::driver
