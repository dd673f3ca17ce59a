#include "driver/arena.h"

#include <unistd.h>

#include <algorithm>
#include <new>

namespace fmha::driver {

void require_memory(double bytes) {
  if (bytes > double(sysconf(_SC_PHYS_PAGES)) * double(sysconf(_SC_PAGESIZE))) throw std::bad_alloc();
}

Buffer Arena::allocate(double bytes) {
  require_memory(total_ += bytes);
  const size_t size = std::max<size_t>(size_t(bytes), 1);
  void* host = owned_.emplace_back(std::malloc(size), std::free).get();
  if (!host) throw std::bad_alloc();
  void* kernel = on_gpu_ ? owned_.emplace_back(gpu::allocate(size), gpu::release).get() : host;
  std::memset(host, 0xff, size);
  return buffers_.emplace_back(Buffer{static_cast<char*>(host), static_cast<char*>(kernel), size_t(bytes)});
}

void Arena::upload_all() const {
  if (!on_gpu_) return;
  for (const Buffer& buffer : buffers_) gpu::upload(buffer.kernel, buffer.host, buffer.bytes);
}

void Arena::download(const Buffer& buffer) const {
  if (on_gpu_ && buffer.bytes) gpu::download(buffer.host, buffer.kernel, buffer.bytes);
}

}  // namespace fmha::driver
