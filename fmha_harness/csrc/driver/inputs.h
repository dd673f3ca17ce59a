// The logical Q, K and V. The kernel's buffers and the reference are both filled from here, so the reference
// never passes through a layout, and a fault in one can't hide in both.
#pragma once

#include "driver/problem.h"
#include "driver/random.h"

namespace fmha::driver {

class Input {
 public:
  Input(const Problem& problem, Stream stream);

  int size() const { return size_; }

  // Row t of head h of sequence b: in the problem's storage format, or as the numbers that those bits mean.
  void write_stored(int b, int h, int t, void* to) const;
  void write_exact(int b, int h, int t, double* to) const;

 private:
  template <class T> void draw(int b, int h, int t, const T* choices, T* to) const;

  uint64_t seed_;
  Stream stream_;
  int size_, element_size_;
  std::vector<char> stored_;  // the values that an element can take
  std::vector<double> exact_;
};

struct Inputs {
  explicit Inputs(const Problem& p) : q(p, kQueries), k(p, kKeys), v(p, kValues) {}

  Input q, k, v;
};

}  // namespace fmha::driver
