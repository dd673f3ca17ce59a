// Rows of a tensor to floats and back.
#pragma once

#include "cpu/simd.h"
#include "kernel/formats.h"

namespace fmha::cpu {
namespace {

FMHA_INLINE Floats widen_bf16(HalfBits bits) { return Floats(__builtin_convertvector(bits, Bits) << 16); }

FMHA_INLINE HalfBits narrow_bf16(Floats x) {
  const Bits rounded = (Bits(x) + 0x7fffu + (Bits(x) >> 16 & 1u)) >> 16;
  return __builtin_convertvector(x != x ? Bits{} + 0x7fc0u : rounded, HalfBits);
}

#if defined(__AVX512F__) && FMHA_LANES == 16
FMHA_INLINE Floats widen_fp16(HalfBits bits) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits)); }
FMHA_INLINE HalfBits narrow_fp16(Floats x) { return HalfBits(_mm512_maskz_cvtps_ph(0xffff, x, 0)); }
#elif defined(__F16C__) && FMHA_LANES == 8
FMHA_INLINE Floats widen_fp16(HalfBits bits) { return _mm256_cvtph_ps(__m128i(bits)); }
FMHA_INLINE HalfBits narrow_fp16(Floats x) { return HalfBits(_mm256_cvtps_ph(x, 0)); }
#else
FMHA_INLINE Floats widen_fp16(HalfBits half_bits) {
  const Bits bits = __builtin_convertvector(half_bits, Bits), rest = bits & 0x7fffu;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(rest), Floats) * 0x1p-24f);
  const Bits normal = (rest << 13) + (112u << 23), special = normal + (112u << 23);
  const Bits size = Ints(rest) < 0x400 ? subnormal : Ints(rest) < 0x7c00 ? normal : special;
  return Floats(size | (bits ^ rest) << 16);
}

FMHA_INLINE HalfBits narrow_fp16(Floats x) {
  HalfBits bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = encode_fp16(x[lane]);
  return bits;
}
#endif

// A shift makes it an fp16 that is 256 times too small, subnormals included.
FMHA_INLINE Floats widen_e4m3(ByteBits byte_bits) {
  const HalfBits bits = __builtin_convertvector(byte_bits, HalfBits), rest = bits & 0x7f;
  return widen_fp16((rest == 0x7f ? rest << 8 : rest << 7) | (bits ^ rest) << 8) * 256;
}

// Through 16 bits, because GCC widens lane by lane when asked for a bigger step.
FMHA_INLINE Floats widen_int8(ByteBits bits) {
  const Bits wide = __builtin_convertvector(__builtin_convertvector(bits, HalfBits), Bits);
  return __builtin_convertvector(Ints(wide << 24) >> 24, Floats);
}

template <class Stored, class Widen>
FMHA_INLINE void decode_vectors(const char* from, int vectors, float* to, Widen widen) {
  for (int n = 0; n < vectors; ++n) {
    reinterpret_cast<Floats*>(to)[n] = widen(load_unaligned<Stored>(from + n * sizeof(Stored)));
  }
}

// `to` is aligned for vectors. Nothing past the row's last element is read.
FMHA_INLINE void decode_row(int precision, const void* data, int64_t offset, int size, float* to) {
  const char* from = static_cast<const char*>(data) + offset * element_size(precision);
  const int n = size / kLanes;
  switch (precision) {
    case FMHA_FP32: decode_vectors<Floats>(from, n, to, [](Floats x) { return x; }); break;
    case FMHA_BF16: decode_vectors<HalfBits>(from, n, to, [](HalfBits x) { return widen_bf16(x); }); break;
    case FMHA_E4M3: decode_vectors<ByteBits>(from, n, to, [](ByteBits x) { return widen_e4m3(x); }); break;
    case FMHA_INT8: decode_vectors<ByteBits>(from, n, to, [](ByteBits x) { return widen_int8(x); }); break;
    default: decode_vectors<HalfBits>(from, n, to, [](HalfBits x) { return widen_fp16(x); });
  }
  for (int c = n * kLanes; c < size; ++c) to[c] = load_element(precision, from, c);
}

FMHA_INLINE void encode_row(int precision, const float* from, int size, void* data, int64_t offset) {
  int c = 0;
  if (element_size(precision) == 2) {
    for (; c + kLanes <= size; c += kLanes) {
      const Floats x = *reinterpret_cast<const Floats*>(from + c);
      const HalfBits bits = precision == FMHA_BF16 ? narrow_bf16(x) : narrow_fp16(x);
      __builtin_memcpy(static_cast<uint16_t*>(data) + offset + c, &bits, sizeof bits);
    }
  }
  for (; c < size; ++c) store_element(precision, data, offset + c, from[c]);
}

}  // namespace
}  // namespace fmha::cpu
