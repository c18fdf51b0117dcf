// Floats in the vector extension of GCC and Clang. The compiler turns it into AVX-512, AVX2, NEON
// or scalar code, so each kernel is written once.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace tidar {

constexpr int kLanes = 8;
// F32x8 and U32x8 always have eight lanes. The Vec types are as wide as the processor allows.
using F32x8 = float __attribute__((vector_size(32)));
using U32x8 = uint32_t __attribute__((vector_size(32)));
#ifdef __AVX512F__
using VecF32 = float __attribute__((vector_size(64)));
#else
using VecF32 = F32x8;
#endif
using VecU32 = uint32_t __attribute__((vector_size(sizeof(VecF32))));
using VecI32 = int32_t __attribute__((vector_size(sizeof(VecF32))));
template <typename Vector>
constexpr int kLanesOf = sizeof(Vector) / sizeof(float);

template <typename Vector = F32x8>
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

// a * b + c. On x86 a compiler may fuse these in one loop and not in another, so it gets no choice.
template <typename Vector>
inline Vector MultiplyAdd(Vector a, Vector b, Vector c) {
#ifdef __AVX512F__
  if constexpr (kLanesOf<Vector> == 16) return _mm512_fmadd_ps(a, b, c);
#endif
#ifdef __AVX2__
  if constexpr (kLanesOf<Vector> == 8) return _mm256_fmadd_ps(a, b, c);
#endif
  return a * b + c;
}

// A byte in each lane.
inline VecU32 LoadBytes(const void* from) {
#if defined(__AVX512F__)
  return (VecU32)_mm512_cvtepu8_epi32(Load<__m128i>(from));
#elif defined(__AVX2__)
  return (VecU32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(Load<int64_t>(from)));
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(Load<Bytes>(from), VecU32);
#endif
}

using Half = uint16_t;  // the bits of a float16

// A vector of floats from an array of float32, float16 or int8.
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
    const U32x8 bits = __builtin_convertvector(Load<Halves>(from), U32x8);
    const U32x8 size = bits & 0x7fff;
    // Avoids float32 subnormals, which XLA's threads flush to zero.
    const F32x8 subnormal = (F32x8)(size | 126 << 23) - 0.5f;
    const U32x8 widened = size < 0x400 ? (U32x8)subnormal : (size << 13) + (112 << 23);
    return (F32x8)(widened | (bits & 0x8000) << 16);
#endif
  }
}

template <typename Vector>
inline Vector LoadFloats(const int8_t* from) {
#ifdef __AVX512F__
  if constexpr (kLanesOf<Vector> == 16) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(Load<__m128i>(from)));
#endif
  if constexpr (kLanesOf<Vector> == 8) {
#ifdef __AVX2__
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Load<int64_t>(from))));
#else
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
    // In one step, GCC would convert each lane separately.
    const Shorts shorts = __builtin_convertvector(Load<Bytes>(from), Shorts);
    return __builtin_convertvector(__builtin_convertvector(shorts, VecI32), F32x8);
#endif
  }
}

// Rounds to the nearest float16, ties to even. What is too large becomes the largest.
inline void StoreFloats(Half* to, F32x8 v) {
  const F32x8 size = (F32x8)((U32x8)v & 0x7fffffff), largest = F32x8{} + 65504.0f;
  const F32x8 kept = size < largest ? size : largest;
  const U32x8 bits = (U32x8)kept;
  const U32x8 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const U32x8 subnormal = (U32x8)(kept + 0.5f) & 0xffff;  // floats near 0.5 are 2^-24 apart
  const U32x8 halves = (kept < 0x1p-14f ? subnormal : normal) | ((U32x8)v >> 16 & 0x8000);
  for (int k = 0; k < kLanes; ++k) to[k] = halves[k];
}
inline void StoreFloats(float* to, F32x8 v) { Store(to, v); }

#ifdef __clang__
#define TIDAR_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define TIDAR_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, U32x8{__VA_ARGS__})
#endif

// Each four lanes of the result are a0 + a1, a2 + a3, b0 + b1 and b2 + b3, of the same four lanes.
inline F32x8 AddPairs(F32x8 a, F32x8 b) {
  return TIDAR_SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + TIDAR_SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// The i-th four lanes of the result are the sum of all the fours of v[i].
inline F32x8 AddFours(const F32x8* v) {
  return TIDAR_SHUFFLE(v[0], v[1], 0, 1, 2, 3, 8, 9, 10, 11) +
         TIDAR_SHUFFLE(v[0], v[1], 4, 5, 6, 7, 12, 13, 14, 15);
}

#ifdef __AVX512F__
inline VecF32 AddPairs(VecF32 a, VecF32 b) {
  return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
}

inline VecF32 AddFours(const VecF32* v) {
  auto pairs = [](VecF32 a, VecF32 b) -> VecF32 {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
  };
  return pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
}
#endif

// Stops the compiler from using a pointer early, which would push other values out of the registers.
template <typename Scalar>
inline void OptimizationBarrier(Scalar& value) {
  asm volatile("" : "+r"(value));
}

constexpr float kRound = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2)/2. It is 0 below -60, to keep denormals out of
// later sums.
inline VecF32 Exp(VecF32 x) {
  const VecF32 floored = Max(VecF32{} - 60.0f, x);
  const VecF32 rounded = floored * 1.44269504f + kRound, n = rounded - kRound;
  const VecF32 r = floored - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts
  VecF32 series = VecF32{} + 1.0f / 5040;
  for (const float factorial : {720.f, 120.f, 24.f, 6.f, 2.f, 1.f, 1.f}) series = series * r + 1 / factorial;
  return x < -60.0f ? VecF32{} : (VecF32)((VecU32)series + ((VecU32)rounded << 23));
}

}  // namespace tidar
