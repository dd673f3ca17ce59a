// Tells AddressSanitizer or ThreadSanitizer about fibers and barriers. Without either, this does nothing.
#pragma once

#include <stddef.h>

#ifdef STANDIN_ADDRESS
#include <sanitizer/asan_interface.h>
#endif
#ifdef STANDIN_THREAD
#include <sanitizer/tsan_interface.h>
#endif

namespace standin {

struct Fiber {
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void* state = nullptr;

#if defined(STANDIN_THREAD)
  static Fiber current() { return {nullptr, 0, __tsan_get_current_fiber()}; }
  static Fiber on_stack(const void* stack, size_t bytes) { return {stack, bytes, __tsan_create_fiber(0)}; }
  void leave_for(Fiber& next) { __tsan_switch_to_fiber(next.state, __tsan_switch_to_fiber_no_sync); }
  void arrive_from(Fiber&) {}
#else
  static Fiber current() { return {}; }
  static Fiber on_stack(const void* stack, size_t bytes) { return {stack, bytes}; }
#if defined(STANDIN_ADDRESS)
  void leave_for(Fiber& next) { __sanitizer_start_switch_fiber(&state, next.stack, next.stack_bytes); }
  void arrive_from(Fiber& last) { __sanitizer_finish_switch_fiber(state, &last.stack, &last.stack_bytes); }
#else
  void leave_for(Fiber&) {}
  void arrive_from(Fiber&) {}
#endif
#endif
};

#ifdef STANDIN_THREAD
inline void happens_before(void* address) { __tsan_release(address); }
inline void happens_after(void* address) { __tsan_acquire(address); }
#else
inline void happens_before(void*) {}
inline void happens_after(void*) {}
#endif

#ifdef STANDIN_ADDRESS
inline void limit_access(char* buffer, size_t allowed, size_t size) {
  __asan_unpoison_memory_region(buffer, allowed);
  __asan_poison_memory_region(buffer + allowed, size - allowed);
}
#else
inline void limit_access(char*, size_t, size_t) {}
#endif

}  // namespace standin
