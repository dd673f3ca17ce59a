// The mark of a function that the CPU and the CUDA kernel share, and what both lack without <algorithm>.
#pragma once

// Always inlined, because the CPU kernel is compiled once for each instruction set: of several out-of-line
// copies the linker would keep one, and might hand AVX-512 code to a CPU that has none.
#ifdef __CUDACC__
#define FMHA_INLINE __host__ __device__ __forceinline__
#else
#define FMHA_INLINE inline __attribute__((always_inline))
#endif

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "masks and checks rely on Inf and NaN: take -ffast-math or -Ofast out of CXXFLAGS"
#endif

namespace fmha {

template <class T> FMHA_INLINE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> FMHA_INLINE T greater(T a, T b) { return b > a ? b : a; }
template <class T> FMHA_INLINE T ceil_div(T a, T b) { return (a + b - 1) / b; }

template <class To, class From> FMHA_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace fmha
