#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

namespace fmha::cpu {

int thread_limit() {
  if (const char* text = std::getenv("FMHA_THREADS"); text && *text) {
    char* end;
    const long count = std::strtol(text, &end, 10);
    return *end || count < 1 || count > kMaxThreads ? 0 : int(count);
  }
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::clamp(int(std::thread::hardware_concurrency()), 1, kMaxThreads);
}

int threads_for(double operations) {
  constexpr double kOperationsPerThread = 4e6;  // about 100 us, a few times the price of a thread
  return int(std::max(1.0, std::min<double>(operations / kOperationsPerThread, thread_limit())));
}

void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t, int)>& body) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto work = [&](int thread) {
    try {
      for (int64_t task; !failed && (task = next++) < tasks;) body(task, thread);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  std::vector<std::thread> others;
  others.reserve(threads);
  try {
    for (int thread = 1; thread < threads && thread < tasks; ++thread) others.emplace_back(work, thread);
  } catch (const std::system_error&) {
    // At the system's limit on threads, those that did start do all the work.
  }
  work(0);
  for (std::thread& other : others) other.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fmha::cpu
