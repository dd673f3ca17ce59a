// Chooses the rows that the reference computes.
#pragma once

#include "driver/problem.h"

namespace fmha::driver {

// Some rows of one head, in rising order.
struct RowGroup {
  int b, h;
  std::vector<int> rows;
};

// Every row of a small case. Of a big one, about one in 256: the ends, the edges of tiles, and random ones.
std::vector<RowGroup> sample_rows(const Problem& problem);

}  // namespace fmha::driver
