// Floats in the vector extension of GCC and Clang. The compiler turns it into AVX-512, AVX2, NEON
// or scalar code, so each kernel is written once.
#pragma once

#include <cstdint>
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace tidar {

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
#ifdef __AVX512F__
using Wide = float __attribute__((vector_size(64)));
#else
using Wide = Floats;
#endif
using Bits = uint32_t __attribute__((vector_size(sizeof(Wide))));
using Signed = int32_t __attribute__((vector_size(sizeof(Wide))));
template <typename Vector>
constexpr int kLanesOf = sizeof(Vector) / sizeof(float);

template <typename Vector = Floats>
inline Vector Load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
inline void Store(float* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <typename Vector>
inline Vector Max(Vector a, Vector b) {
  return a > b ? a : b;
}

using Half = uint16_t;  // the bits of a float16

// A vector of floats from an array of float32 or float16.
template <typename Vector>
inline Vector LoadFloats(const float* from) {
  return Load<Vector>(from);
}

template <typename Vector>
inline Vector LoadFloats(const Half* from) {
#ifdef __AVX512F__
  if constexpr (kLanesOf<Vector> == 16) return _mm512_cvtph_ps(Load<__m256i>(from));
#endif
  if constexpr (kLanesOf<Vector> == 8) {
#ifdef __F16C__
    return _mm256_cvtph_ps(Load<__m128i>(from));
#else
    using Halves = Half __attribute__((vector_size(16)));
    const Words bits = __builtin_convertvector(Load<Halves>(from), Words);
    const Words size = bits & 0x7fff;
    // By way of no subnormal float32, which XLA's threads flush to zero.
    const Floats subnormal = (Floats)(size | 126 << 23) - 0.5f;
    const Words widened = size < 0x400 ? (Words)subnormal : (size << 13) + (112 << 23);
    return (Floats)(widened | (bits & 0x8000) << 16);
#endif
  }
}

// Rounds to the nearest float16, ties to even. What is too large becomes the largest.
inline void StoreFloats(Half* to, Floats v) {
  const Floats size = (Floats)((Words)v & 0x7fffffff), largest = Floats{} + 65504.0f;
  const Floats kept = size < largest ? size : largest;
  const Words bits = (Words)kept;
  const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = (Words)(kept + 0.5f) & 0xffff;  // floats near 0.5 are 2^-24 apart
  const Words halves = (kept < 0x1p-14f ? subnormal : normal) | ((Words)v >> 16 & 0x8000);
  for (int k = 0; k < kLanes; ++k) to[k] = halves[k];
}
inline void StoreFloats(float* to, Floats v) { Store(to, v); }

// Eight lanes with the same sum.
inline Floats Folded(Floats v) { return v; }
#ifdef __AVX512F__
inline Floats Folded(Wide v) {
  return Floats{v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]} +
         Floats{v[8], v[9], v[10], v[11], v[12], v[13], v[14], v[15]};
}
#endif

#ifdef __clang__
#define TIDAR_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define TIDAR_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Words{__VA_ARGS__})
#endif

// Lane i of the result is the sum of the lanes of v[i].
inline Floats SumEach(const Floats (&v)[kLanes]) {
  auto pairs = [](Floats a, Floats b) {
    return TIDAR_SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
           TIDAR_SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  };
  Floats low = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
  Floats high = pairs(pairs(v[4], v[5]), pairs(v[6], v[7]));
  return TIDAR_SHUFFLE(low, high, 0, 1, 2, 3, 8, 9, 10, 11) +
         TIDAR_SHUFFLE(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
}

constexpr float kRound = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2)/2. It is 0 below -60, to keep denormals out of
// later sums.
inline Wide Exp(Wide x) {
  const Wide floored = Max(Wide{} - 60.0f, x);
  const Wide rounded = floored * 1.44269504f + kRound, n = rounded - kRound;
  const Wide r = floored - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts
  Wide series = Wide{} + 1.0f;
  for (int term = 7; term > 0; --term) series = series * (r * (1.0f / term)) + 1.0f;
  return x < -60.0f ? Wide{} : (Wide)((Bits)series + ((Bits)rounded << 23));
}

}  // namespace tidar
