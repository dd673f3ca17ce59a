// Random numbers that depend only on their key, so that any thread can draw any part of the data.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace fmha::driver {

enum Stream : uint64_t { kQueries, kKeys, kValues, kLengths, kSinks, kPages, kSamples };

// SplitMix64.
class Random {
 public:
  explicit Random(std::initializer_list<uint64_t> key) {
    for (const uint64_t part : key) state_ = next() ^ part;
    state_ = next();
  }

  uint64_t next() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  int64_t below(int64_t limit) { return int64_t(next() % uint64_t(limit)); }

 private:
  uint64_t state_ = 0;
};

}  // namespace fmha::driver
