#pragma once

#include <cstdint>
#include <functional>

namespace fmha::cpu {

constexpr int kMaxThreads = 1024;

// FMHA_THREADS, or else the CPUs that this process may use; 0 if the variable is not a number in range.
int thread_limit();

// How many threads repay the cost of starting them, for a job of so many simple operations.
int threads_for(double operations);

// Calls body(task, thread) for every task below `tasks`, handing them out in order. Threads live only for the
// call, so that the library is safe to fork and to unload. The first exception of a body is thrown again.
void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t, int)>& body);

}  // namespace fmha::cpu
