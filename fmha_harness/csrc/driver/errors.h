// The ways in which a run ends without a verdict. run.cpp gives each its exit status.
#pragma once

#include <stdexcept>

namespace fmha::driver {

// A command line that has no meaning, or is past a limit.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A meaningful case for which there is no kernel.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace fmha::driver
