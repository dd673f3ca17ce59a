// Runs a grid of CUDA threads as fibers of one host thread.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <functional>

namespace standin {

constexpr size_t kSharedBytes = 48 * 1024;

struct Index {
  explicit Index(unsigned value = 0) : x(value) {}
  unsigned x;
};

enum class Scope { kWarp, kBlock };

Index thread_index();
Index block_index();
Index grid_size();

// The only call that orders memory between threads.
void barrier(Scope scope, const char* file, int line);

float shuffle_xor(unsigned mask, float value, int flip, const char* file, int line);
bool any(unsigned mask, bool predicate, const char* file, int line);

// Notes a call that all lanes must make together, with the same `argument`. Returns the lane.
int whole_warp_step(uintptr_t argument);

[[noreturn]] void fault(const char* what);

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel);

}  // namespace standin
