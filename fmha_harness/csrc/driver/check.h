// Compares the kernel's outputs with the reference.
#pragma once

#include <cmath>

#include "driver/tensors.h"

namespace fmha::driver {

struct BadElement {
  int64_t row;  // counted through sequences, then tokens, then heads
  int column;   // -1 for a row's saved statistic
  float found, expected;
  double error;
};

struct Findings {
  int64_t rows = 0, tested = 0, failed = 0, infs = 0;
  int64_t measured = 0;  // the errors that are numbers, which these four describe
  double least = INFINITY, most = 0, sum = 0, sum_of_squares = 0;
  std::vector<BadElement> first_bad;  // up to eight
};

// Sampled rows are compared with the reference, and so are rows of zeros. Every other row must be finite.
Findings check(const Problem& problem, const Inputs& inputs, const Tensors& tensors);

}  // namespace fmha::driver
