// Readers for the values of flags. Each takes the whole text or throws a UsageError that says what it wants.
#pragma once

#include "driver/options.h"

namespace fmha::driver {

int read_int(const std::string& text, int low, int high);
uint64_t read_seed(const std::string& text);
float read_float(const std::string& text, float low, float high);
std::vector<int> read_list(const std::string& text, int low, int high);
Window read_window(const std::string& text);

}  // namespace fmha::driver
