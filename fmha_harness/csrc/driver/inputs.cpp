#include "driver/inputs.h"

#include "kernel/formats.h"

namespace fmha::driver {

Input::Input(const Problem& p, Stream stream)
    : seed_(p.options.seed),
      stream_(stream),
      size_(stream == kValues ? p.dv : p.d),
      element_size_(element_size(p.precision)) {
  const DataOptions& data = stream == kQueries ? p.options.q : stream == kKeys ? p.options.k : p.options.v;
  const float scale = data.scale.value_or(stream == kValues && element_size_ == 2 ? 0.125f : 1);
  stored_.resize(size_t(data.range) * element_size_);
  for (int n = 0; n < data.range; ++n) {
    store_element(p.precision, stored_.data(), n, data.ones ? 1 : float(n - data.range / 2) * scale);
    exact_.push_back(load_element(p.precision, stored_.data(), n));
  }
}

template <class T> void Input::draw(int b, int h, int t, const T* choices, T* to) const {
  Random random{seed_, stream_, uint64_t(b) << 32 | uint64_t(h), uint64_t(t)};
  const uint64_t range = exact_.size();
  const int size = size_;
  const auto choose = [&](uint64_t bits) { return choices[(bits & 0xffff) * range >> 16]; };
  int c = 0;
  for (; c + 4 <= size; c += 4) {
    const uint64_t bits = random.next();
    to[c] = choose(bits);
    to[c + 1] = choose(bits >> 16);
    to[c + 2] = choose(bits >> 32);
    to[c + 3] = choose(bits >> 48);
  }
  for (; c < size; ++c) to[c] = choose(random.next());
}

void Input::write_stored(int b, int h, int t, void* to) const {
  const void* choices = stored_.data();
  switch (element_size_) {
    case 1: return draw(b, h, t, static_cast<const uint8_t*>(choices), static_cast<uint8_t*>(to));
    case 2: return draw(b, h, t, static_cast<const uint16_t*>(choices), static_cast<uint16_t*>(to));
    default: return draw(b, h, t, static_cast<const float*>(choices), static_cast<float*>(to));
  }
}

void Input::write_exact(int b, int h, int t, double* to) const { draw(b, h, t, exact_.data(), to); }

}  // namespace fmha::driver
