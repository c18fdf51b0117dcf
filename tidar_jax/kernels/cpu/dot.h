// Integer dot products, in each processor's instructions. All give the same exact sums.
//
// An `Accumulator` adds up products of unsigned codes and signed bytes, four to a lane at a time.
#pragma once

#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

#include "simd.h"

namespace tidar {

using VecI16 = int16_t __attribute__((vector_size(sizeof(VecF32))));
#if defined(__AVX512F__)
#define TIDAR_X86(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif defined(__AVX2__)
#define TIDAR_X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#endif

// Four bytes in every lane.
inline VecU32 Broadcast(const void* bytes) { return VecU32{} + Load<uint32_t>(bytes); }

// Replaces each byte, which must be below 16, by that entry of the table.
inline VecU32 LookUp(const uint8_t (&table)[16], VecU32 codes) {
#if defined(__AVX512F__)
  return (VecU32)TIDAR_X86(shuffle_epi8, _mm512_broadcast_i32x4(Load<__m128i>(table)), codes);
#elif defined(__AVX2__)
  return (VecU32)TIDAR_X86(shuffle_epi8, _mm256_broadcastsi128_si256(Load<__m128i>(table)), codes);
#elif defined(__ARM_FEATURE_DOTPROD)
  auto halves = Load<uint8x16x2_t>(&codes);
  for (int i = 0; i < 2; ++i) halves.val[i] = vqtbl1q_u8(vld1q_u8(table), halves.val[i]);
  return Load<VecU32>(&halves);
#else
  uint8_t bytes[sizeof codes];
  std::memcpy(bytes, &codes, sizeof codes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return Load<VecU32>(bytes);
#endif
}

// The first or the second 16-bit integer of each lane.
inline VecI32 Pick(VecI16 pairs, int which) { return (VecI32)((VecU32)pairs << 16 * !which) >> 16; }

inline VecI32 PairDot(VecI16 a, VecI16 b) {
#ifdef TIDAR_X86
  return (VecI32)TIDAR_X86(madd_epi16, a, b);
#else
  return Pick(a, 0) * Pick(b, 0) + Pick(a, 1) * Pick(b, 1);
#endif
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)

using Accumulator = VecI32;
#ifdef TIDAR_X86
constexpr int kWidestCode = 8;
#else
constexpr int kWidestCode = 7;  // Arm takes both sides as signed
#endif
constexpr int MaxAccumulations(int) { return 8; }

inline Accumulator AddProducts(Accumulator partial, VecU32 codes, VecU32 x) {
#if defined(__AVX512VNNI__)
  return (Accumulator)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)codes, (__m512i)x);
#elif defined(__AVXVNNI__)
  return (Accumulator)_mm256_dpbusd_avx_epi32((__m256i)partial, (__m256i)codes, (__m256i)x);
#else
  auto halves = Load<int32x4x2_t>(&partial);
  const auto a = Load<int8x16x2_t>(&codes), b = Load<int8x16x2_t>(&x);
  for (int i = 0; i < 2; ++i) halves.val[i] = vdotq_s32(halves.val[i], a.val[i], b.val[i]);
  return Load<Accumulator>(&halves);
#endif
}

// A multiplier for accumulators, from the first or the second integer of each lane.
inline Accumulator SubScale(VecI16 pairs, int which) { return Pick(pairs, which); }
inline VecI32 Times(Accumulator partial, Accumulator sub_scale) { return partial * sub_scale; }

#else

using Accumulator = VecI16;
constexpr int kWidestCode = 7;
// The most accumulations that are safe in int16.
constexpr int MaxAccumulations(int code_bits) { return 128 >> code_bits; }

inline Accumulator AddProducts(Accumulator partial, VecU32 codes, VecU32 x) {
#ifdef TIDAR_X86
  return partial + (Accumulator)TIDAR_X86(maddubs_epi16, codes, x);
#else
  return partial + ((Accumulator)codes & 255) * ((Accumulator)(x << 8) >> 8) +
         ((Accumulator)codes >> 8) * ((Accumulator)x >> 8);
#endif
}

inline Accumulator SubScale(VecI16 pairs, int which) {
#ifdef TIDAR_X86
  VecU32 places;  // of the bytes to take, within each 16
  for (int k = 0; k < kLanesOf<VecF32>; ++k) places[k] = 0x01000100 + 0x02020202 * (k % 4 * 2 + which);
  return (Accumulator)TIDAR_X86(shuffle_epi8, pairs, places);
#else
  const VecU32 half = which ? (VecU32)pairs >> 16 : (VecU32)pairs & 0xffff;
  return (Accumulator)(half | half << 16);
#endif
}
inline VecI32 Times(Accumulator partial, Accumulator sub_scale) { return PairDot(partial, sub_scale); }

#endif

// Stops the compiler from regrouping integer sums, which would push them out of the registers.
template <typename Vector>
inline void KeepInRegister(Vector vector) {
#ifdef TIDAR_X86
  asm volatile("" : : "v"(vector));
#endif
}

}  // namespace tidar
