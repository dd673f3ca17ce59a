#pragma once

#include "driver/options.h"

namespace fmha::driver {

// The whole of a program: returns its exit status, or aborts on a case that has no kernel.
int run(Program program, int argc, char** argv);

}  // namespace fmha::driver
