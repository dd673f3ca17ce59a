#include "driver/values.h"

#include <cctype>
#include <charconv>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "driver/errors.h"

namespace fmha::driver {
namespace {

template <class T> T read_integer(const std::string& text, T low, T high) {
  T value{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  if (error != std::errc() || end != last || value < low || value > high) {
    throw UsageError("a whole number from " + std::to_string(low) + " to " + std::to_string(high));
  }
  return value;
}

std::vector<std::string> split_at_commas(const std::string& text) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == ',') {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

}  // namespace

int read_int(const std::string& text, int low, int high) { return read_integer(text, low, high); }

uint64_t read_seed(const std::string& text) { return read_integer<uint64_t>(text, 0, UINT64_MAX); }

float read_float(const std::string& text, float low, float high) {
  char* end;
  const float value = std::strtof(text.c_str(), &end);
  const bool whole = !text.empty() && !std::isspace(uint8_t(text[0])) && end == text.c_str() + text.size();
  if (!whole || !(value >= low && value <= high)) {
    char wanted[64];
    std::snprintf(wanted, sizeof wanted, "a number from %g to %g", low, high);
    throw UsageError(wanted);
  }
  return value;
}

std::vector<int> read_list(const std::string& text, int low, int high) {
  std::vector<int> values;
  try {
    for (const std::string& part : split_at_commas(text)) values.push_back(read_int(part, low, high));
  } catch (const UsageError& wanted) {
    throw UsageError(std::string("a list with commas, each item ") + wanted.what());
  }
  return values;
}

Window read_window(const std::string& text) {
  const UsageError wanted("LEFT,RIGHT, each a whole number from 0 to 2147483647 or none");
  const auto side = [&](const std::string& part) -> std::optional<int> {
    try {
      return part == "none" ? std::nullopt : std::optional(read_int(part, 0, INT_MAX));
    } catch (const UsageError&) {
      throw wanted;
    }
  };
  const std::vector<std::string> parts = split_at_commas(text);
  if (parts.size() != 2) throw wanted;
  return {side(parts[0]), side(parts[1])};
}

}  // namespace fmha::driver
