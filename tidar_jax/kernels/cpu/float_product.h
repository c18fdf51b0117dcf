// The product with float weights. Each is read once and used for several token rows whose sums stay
// in registers: all but the first are nearly free.
#pragma once

#include <array>
#include <utility>

#include "product.h"

namespace tidar {

// One accumulator holds 8 outputs of a panel. With AVX-512, it holds 8 from each of two panels.
#ifdef __AVX512F__
constexpr int kVectorPanels = 2, kMaxRows = 12;
#else
constexpr int kVectorPanels = 1, kMaxRows = 6;  // registers: 12 sums, 2 weights, an input, a mask
#endif
using Sums = VecF32;

// 32 bytes from each of a vector's panels.
inline VecU32 LoadAcross(const char* line, int64_t panel_bytes) {
#ifdef __AVX512F__
  const __m512i first = _mm512_castsi256_si512(Load<__m256i>(line));
  return (VecU32)_mm512_inserti64x4(first, Load<__m256i>(line + panel_bytes), 1);
#else
  return Load<VecU32>(line);
#endif
}

// While a tile reads line i of a panel, it prefetches `panel start + ahead + i * stride`.
struct Prefetch {
  int64_t ahead, stride;
};

// A line of a panel has one input's weights.
constexpr int LineBytes(Format format) { return format == kFloat32 ? 64 : 32; }

// A line's weights for the first or the second half of the outputs.
template <Format F>
inline Sums Widen(const char* line, int64_t panel_bytes, int half) {
  if constexpr (F == kFloat16) {
    Half parts[kVectorPanels][kLanes];
    for (int j = 0; j < kVectorPanels; ++j) {
      std::memcpy(parts[j], line + j * panel_bytes + half * sizeof parts[j], sizeof parts[j]);
    }
    return LoadFloats<Sums>(parts[0]);
  } else if constexpr (F == kBfloat16) {  // a bfloat16 is the upper half of a float32
    const VecU32 bits = LoadAcross(line, panel_bytes);
    return (Sums)(half ? bits & 0xffff0000u : bits << 16);
  } else {
    return (Sums)LoadAcross(line + half * sizeof(F32x8), panel_bytes);
  }
}

template <Format F, int Rows>
__attribute__((noinline)) void MultiplyTile(const Input& in, const Product& p, int64_t row,
                                            int64_t first_panel, Prefetch prefetch) {
  // One or two rows take both panels at once, to hide FMA latency. Three would spill a register.
  constexpr int kPanels = Rows <= 2 ? 2 : kVectorPanels, kVectorGroups = kPanels / kVectorPanels;
  const int64_t inputs = in.width, panel_bytes = inputs * LineBytes(F);
  const float* x = in.x + row * inputs;

  for (int64_t panel = first_panel; panel < first_panel + kTaskPanels; panel += kPanels) {
    const char* weights = static_cast<const char*>(p.matrix.data) + panel * panel_bytes;
    Sums sums[Rows][2 * kVectorGroups] = {};
    for (int64_t i = 0; i < inputs; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < kPanels; ++j) {
        __builtin_prefetch(weights + j * panel_bytes + prefetch.ahead + i * prefetch.stride);
      }
#pragma GCC unroll 2
      for (int j = 0; j < kVectorGroups; ++j) {
        const char* line = weights + j * panel_bytes + i * LineBytes(F);
        const Sums low = Widen<F>(line, panel_bytes, 0), high = Widen<F>(line, panel_bytes, 1);
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) {
          const float input = x[r * inputs + i];
          sums[r][2 * j] += input * low;
          sums[r][2 * j + 1] += input * high;
        }
      }
    }
    // Stored one by one: taking the address of `sums` would push it out of the registers.
    float tile[Rows][2 * kVectorGroups][kVectorPanels * kLanes];
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < 2 * kVectorGroups; ++j) Store(tile[r][j], sums[r][j]);
    }
    for (int r = 0; r < Rows; ++r) {
      for (int half = 0; half < 2 * kPanels; ++half) {
        const float* from = kVectorPanels == 1 ? tile[r][half] : tile[r][half % 2] + half / 2 * kLanes;
        p.Write(row + r, panel * kPanelWidth + half * kLanes, from);
      }
    }
  }
}

template <Format F, int... Height>
constexpr auto Tiles(std::integer_sequence<int, Height...>) {
  return std::array{&MultiplyTile<F, Height + 1>...};
}

// All rows against one pair of panels, in tiles of nearly equal height: seven rows run as 3 + 4.
template <Format F>
void MultiplyFloats(const Input& in, const Product& p, int64_t first_panel) {
  static constexpr auto kByHeight = Tiles<F>(std::make_integer_sequence<int, kMaxRows>());
  const int64_t tiles = (in.rows + kMaxRows - 1) / kMaxRows;
  const int64_t panel_bytes = in.width * LineBytes(F);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    // The tiles share the prefetching of the next pair, so that loads overlap the arithmetic.
    const Prefetch prefetch = {kTaskPanels * panel_bytes + panel_bytes * tile / tiles,
                               (LineBytes(F) + tiles - 1) / tiles};
    const int64_t begin = in.rows * tile / tiles, end = in.rows * (tile + 1) / tiles;
    kByHeight[end - begin - 1](in, p, begin, first_panel, prefetch);
  }
}

}  // namespace tidar
