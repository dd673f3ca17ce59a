// Plain attention in float64: all the scores, then softmax, then the weighted sum. It shares no mask, score
// or layout code with the kernels.
#pragma once

#include "driver/inputs.h"
#include "driver/sample.h"

namespace fmha::driver {

struct ReferenceRow {
  std::vector<double> out;  // not yet rounded to the output's format
  // For 8-bit inputs: how far fp32 arithmetic may move each element before that rounding. Without it, an
  // epsilon of 0 would fail a correct kernel whenever a weight or an output lies on a tie.
  std::vector<double> slack;
  double lse;
};

std::vector<ReferenceRow> reference(const Problem& problem, const Inputs& inputs, const RowGroup& group);

}  // namespace fmha::driver
