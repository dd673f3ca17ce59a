// Each lane runs alone until its next barrier or exchange, so a missing barrier has its worst effect, and all
// lanes of a warp must stop at the same line.
//
// Under ThreadSanitizer each fiber counts as a thread, and switching between them orders nothing: only the
// kernel's own barriers do. This file is then compiled without instrumentation, as it is the hardware.
//
// STANDIN_DROP_BARRIER=FILE:LINE ignores one barrier, to show that the tests would notice it missing.
#include "grid.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "sanitizers.h"

namespace fmha::gpu {
alignas(128) char shared_memory[standin::kSharedBytes];
}

namespace standin {
namespace {

constexpr size_t kStackBytes = 256 * 1024;

enum class Stop { kWarp, kBlock, kEnd };

struct Lane {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Fiber fiber;
  Stop stop;
  const char* file;
  int line;
  uint64_t steps;  // a hash of the whole-warp calls that it has made
  unsigned exchanges, barriers[2];
};

// Two of each, used in turn: a fast lane may be one meeting ahead of a slow one, but never two.
struct Meetings {
  float values[2][32];
  char order[2];
};

struct {
  std::mutex in_use;
  std::vector<std::unique_ptr<Lane>> lanes;
  Meetings of_warp[32], of_block;
  ucontext_t scheduler;
  Fiber scheduler_fiber;
  const std::function<void()>* kernel;
  unsigned thread, block, blocks;
  char started, ended;  // addresses that order each block after the one before
  const char* dropped;
} grid;

Lane& self() { return *grid.lanes[grid.thread]; }

void wait_at(Stop stop, const char* file, int line) {
  Lane& lane = self();
  lane.stop = stop;
  lane.file = file;
  lane.line = line;
  lane.fiber.leave_for(grid.scheduler_fiber);
  swapcontext(&lane.context, &grid.scheduler);
  lane.fiber.arrive_from(grid.scheduler_fiber);
}

void lane_main() {
  self().fiber.arrive_from(grid.scheduler_fiber);
  for (;;) {
    happens_after(&grid.started);
    (*grid.kernel)();
    happens_before(&grid.ended);
    wait_at(Stop::kEnd, "", 0);
  }
}

void resume(unsigned thread) {
  grid.thread = thread;
  Lane& lane = self();
  grid.scheduler_fiber.leave_for(lane.fiber);
  swapcontext(&grid.scheduler, &lane.context);
  grid.scheduler_fiber.arrive_from(lane.fiber);
}

bool together(const Lane& a, const Lane& b) {
  return a.stop == b.stop && a.file == b.file && a.line == b.line;
}

void run_warp(unsigned first) {
  const Lane& leader = *grid.lanes[first];
  do {
    for (unsigned thread = first; thread < first + 32; ++thread) {
      resume(thread);
      if (!together(self(), leader) || self().steps != leader.steps) fault("the lanes of a warp diverged");
    }
  } while (leader.stop == Stop::kWarp);
}

void run_block(unsigned threads, size_t shared_bytes) {
  std::memset(fmha::gpu::shared_memory, 0xff, shared_bytes);  // NaN in every float format
  happens_before(&grid.started);
  do {
    for (unsigned first = 0; first < threads; first += 32) {
      run_warp(first);
      if (!together(*grid.lanes[first], *grid.lanes[0])) fault("the warps of a block diverged");
    }
  } while (grid.lanes[0]->stop != Stop::kEnd);
  happens_after(&grid.ended);
}

void add_lane() {
  Lane& lane = *grid.lanes.emplace_back(new Lane());
  getcontext(&lane.context);
  lane.context.uc_stack = {lane.stack.get(), 0, kStackBytes};
  makecontext(&lane.context, lane_main, 0);
  lane.fiber = Fiber::on_stack(lane.stack.get(), kStackBytes);
}

bool is_dropped(const char* file, int line) {
  if (!grid.dropped) return false;
  return std::string(std::strrchr(file, '/') + 1) + ":" + std::to_string(line) == grid.dropped;
}

// Gives every lane the values of all 32.
const float* exchange(unsigned mask, float value, const char* file, int line) {
  if (mask != 0xffffffff) fault("the stand-in exchanges only within whole warps");
  float* values = grid.of_warp[grid.thread / 32].values[self().exchanges++ % 2];
  values[grid.thread % 32] = value;
  wait_at(Stop::kWarp, file, line);
  return values;
}

}  // namespace

Index thread_index() { return Index(grid.thread); }
Index block_index() { return Index(grid.block); }
Index grid_size() { return Index(grid.blocks); }

void barrier(Scope scope, const char* file, int line) {
  if (is_dropped(file, line)) return;
  Meetings& meetings = scope == Scope::kBlock ? grid.of_block : grid.of_warp[grid.thread / 32];
  char* order = &meetings.order[self().barriers[int(scope)]++ % 2];
  happens_before(order);
  wait_at(scope == Scope::kBlock ? Stop::kBlock : Stop::kWarp, file, line);
  happens_after(order);
}

float shuffle_xor(unsigned mask, float value, int flip, const char* file, int line) {
  const float* values = exchange(mask, value, file, line);
  return values[grid.thread % 32 ^ flip];
}

bool any(unsigned mask, bool predicate, const char* file, int line) {
  const float* values = exchange(mask, predicate, file, line);
  return std::count(values, values + 32, 1.0f) > 0;
}

int whole_warp_step(uintptr_t argument) {
  self().steps = self().steps * 0x100000001b3 + argument;
  return grid.thread % 32;
}

void fault(const char* what) {
  std::fprintf(stderr, "stand-in GPU: %s (block %u, thread %u)\n", what, grid.block, grid.thread);
  std::_Exit(70);
}

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel) {
  const std::lock_guard<std::mutex> lock(grid.in_use);
  grid.kernel = &kernel;
  grid.blocks = blocks;
  grid.dropped = std::getenv("STANDIN_DROP_BARRIER");
  grid.scheduler_fiber = Fiber::current();
  while (grid.lanes.size() < threads) add_lane();
  limit_access(fmha::gpu::shared_memory, shared_bytes, kSharedBytes);
  for (grid.block = 0; grid.block < blocks; ++grid.block) run_block(threads, shared_bytes);
}

}  // namespace standin
