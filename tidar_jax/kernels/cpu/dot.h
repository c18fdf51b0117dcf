// Integer dot products, in each processor's instructions. All give the same exact sums.
//
// A `Run` adds up products of unsigned codes and signed bytes, four to a lane at a time.
#pragma once

#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

#include "simd.h"

namespace tidar {

using Shorts = int16_t __attribute__((vector_size(sizeof(Wide))));
#if defined(__AVX512F__)
#define TIDAR_X86(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif defined(__AVX2__)
#define TIDAR_X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#endif

// Four bytes in every lane.
inline Bits Spread(const void* bytes) { return Bits{} + Load<uint32_t>(bytes); }

// The first or the second 16-bit integer of each lane.
inline Signed Pick(Shorts pairs, int which) { return (Signed)((Bits)pairs << 16 * !which) >> 16; }

inline Signed PairDot(Shorts a, Shorts b) {
#ifdef TIDAR_X86
  return (Signed)TIDAR_X86(madd_epi16, a, b);
#else
  return Pick(a, 0) * Pick(b, 0) + Pick(a, 1) * Pick(b, 1);
#endif
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)

using Run = Signed;
#ifdef TIDAR_X86
constexpr int kWidestCode = 8;
#else
constexpr int kWidestCode = 7;  // Arm takes both sides as signed
#endif
constexpr int LongestRun(int) { return 8; }

inline Run AddProducts(Run run, Bits codes, Bits x) {
#if defined(__AVX512VNNI__)
  return (Run)_mm512_dpbusd_epi32((__m512i)run, (__m512i)codes, (__m512i)x);
#elif defined(__AVXVNNI__)
  return (Run)_mm256_dpbusd_avx_epi32((__m256i)run, (__m256i)codes, (__m256i)x);
#else
  auto halves = Load<int32x4x2_t>(&run);
  const auto a = Load<int8x16x2_t>(&codes), b = Load<int8x16x2_t>(&x);
  for (int i = 0; i < 2; ++i) halves.val[i] = vdotq_s32(halves.val[i], a.val[i], b.val[i]);
  return Load<Run>(&halves);
#endif
}

// A multiplier for runs, from the first or the second integer of each lane.
inline Run Step(Shorts pairs, int which) { return Pick(pairs, which); }
inline Signed Times(Run run, Run step) { return run * step; }

#else

using Run = Shorts;
constexpr int kWidestCode = 7;
// The additions that cannot overflow 16 bits.
constexpr int LongestRun(int code_bits) { return 128 >> code_bits; }

inline Run AddProducts(Run run, Bits codes, Bits x) {
#ifdef TIDAR_X86
  return run + (Run)TIDAR_X86(maddubs_epi16, codes, x);
#else
  return run + ((Run)codes & 255) * ((Run)(x << 8) >> 8) + ((Run)codes >> 8) * ((Run)x >> 8);
#endif
}

inline Run Step(Shorts pairs, int which) {
#ifdef TIDAR_X86
  Bits places;  // of the bytes to take, within each 16
  for (int k = 0; k < kLanesOf<Wide>; ++k) places[k] = 0x01000100 + 0x02020202 * (k % 4 * 2 + which);
  return (Run)TIDAR_X86(shuffle_epi8, pairs, places);
#else
  const Bits half = which ? (Bits)pairs >> 16 : (Bits)pairs & 0xffff;
  return (Run)(half | half << 16);
#endif
}
inline Signed Times(Run run, Run step) { return PairDot(run, step); }

#endif

// Stops the compiler from regrouping integer sums, which would push them out of the registers.
template <typename Vector>
inline void Settle(Vector vector) {
#ifdef TIDAR_X86
  asm volatile("" : : "v"(vector));
#endif
}

// Stops it from reading through a pointer early, for the same reason.
template <typename Scalar>
inline void Forget(Scalar& value) {
  asm volatile("" : "+r"(value));
}

}  // namespace tidar
