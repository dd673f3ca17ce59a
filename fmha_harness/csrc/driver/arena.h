// The buffers of a run. Each lives on the host, and has a twin on the GPU when the kernel runs there.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "cuda/gpu.h"

namespace fmha::driver {

struct Buffer {
  char* host;
  char* kernel;  // the address to give to the kernel
  size_t bytes;
};

class Arena {
 public:
  explicit Arena(bool on_gpu) : on_gpu_(on_gpu) {}

  // Full of 0xff, which is NaN in every float format. The size is a double so that no product can wrap.
  // Throws std::bad_alloc.
  Buffer allocate(double bytes);

  template <class T> const T* copy(const std::vector<T>& values) {
    const Buffer buffer = allocate(double(values.size() * sizeof(T)));
    if (!values.empty()) std::memcpy(buffer.host, values.data(), buffer.bytes);
    return reinterpret_cast<const T*>(buffer.kernel);
  }

  void upload_all() const;
  void download(const Buffer& buffer) const;

 private:
  bool on_gpu_;
  double total_ = 0;
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> owned_;
};

// Throws std::bad_alloc for more than the machine has. Linux would grant it, and kill the process later.
void require_memory(double bytes);

}  // namespace fmha::driver
