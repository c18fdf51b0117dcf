// The streaming product. Decoding is bound by reading the weights, so each is read once and used
// for several token rows whose sums stay in registers: all but the first are nearly free.
//
// Every sum runs over the inputs in order, so a row's result does not depend on the other rows.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>
#ifdef __AVX512F__
#include <immintrin.h>
#endif

#include "pool.h"
#include "simd.h"

namespace tidar {

constexpr int kPanelWidth = 16;  // outputs in a panel; matmul.py describes the packing
constexpr int kTaskPanels = 2;

// A vector of sums holds half a panel's outputs or, with AVX-512, half of each of two panels'.
#ifdef __AVX512F__
constexpr int kVectorPanels = 2, kMaxRows = 12;
#else
constexpr int kVectorPanels = 1, kMaxRows = 6;  // 12 sums, 2 weights, 1 input and 1 bit mask
#endif
using Sums = Wide;
using Bits = uint32_t __attribute__((vector_size(sizeof(Sums))));
using Signed = int32_t __attribute__((vector_size(sizeof(Sums))));

enum Format { kFloat32, kBfloat16, kInt8 };

// 32 bytes from each of a vector's panels.
inline Bits LoadAcross(const char* line, int64_t panel_bytes) {
#ifdef __AVX512F__
  const __m512i first = _mm512_castsi256_si512(Load<__m256i>(line));
  return (Bits)_mm512_inserti64x4(first, Load<__m256i>(line + panel_bytes), 1);
#else
  return Load<Bits>(line);
#endif
}

struct Product {
  const float* x;       // [rows, inputs]
  const void* weights;  // [panels, inputs, 16]
  float* y;             // [rows, outputs]
  int64_t rows, inputs, outputs;
  Format format;
  bool add = false;  // to what y holds
};

// While a tile reads line i of a panel, it asks for the byte `ahead + i * stride` past its start.
struct Prefetch {
  int64_t ahead, stride;
};

// A line of a panel has one input's weights or, in 8 bits, two inputs'. Those end with 16 scales.
constexpr int LineBytes(Format format) { return format == kFloat32 ? 64 : 32; }
constexpr int LineInputs(Format format) { return format == kInt8 ? 2 : 1; }
constexpr int64_t PanelBytes(Format format, int64_t inputs) {
  return inputs / LineInputs(format) * LineBytes(format) + (format == kInt8 ? 64 : 0);
}

// The weights of a line's `input`, for the first or the second half of the outputs.
template <Format F>
inline Sums Widen(const char* line, int64_t panel_bytes, int input, int half) {
  const Bits bits = LoadAcross(line + (F == kFloat32 ? half * sizeof(Floats) : 0), panel_bytes);
  if constexpr (F == kInt8) {
    return __builtin_convertvector((Signed)(bits << (24 - 8 * input - 16 * half)) >> 24, Sums);
  } else if constexpr (F == kBfloat16) {  // a bfloat16 is the upper half of a float32
    return (Sums)(half ? bits & 0xffff0000u : bits << 16);
  } else {
    return (Sums)bits;
  }
}

template <Format F, int Rows>
__attribute__((noinline)) void MultiplyTile(const Product& p, int64_t row, int64_t first_panel,
                                            Prefetch prefetch) {
  // Few rows take both panels at once, to have enough sums in flight. Three would spill one.
  constexpr int kPanels = Rows <= 2 ? 2 : kVectorPanels, kPairs = kPanels / kVectorPanels;
  const int64_t inputs = p.inputs, lines = inputs / LineInputs(F);
  const int64_t panel_bytes = PanelBytes(F, inputs);
  const float* x = p.x + row * inputs;

  for (int64_t panel = first_panel; panel < first_panel + kTaskPanels; panel += kPanels) {
    const char* weights = static_cast<const char*>(p.weights) + panel * panel_bytes;
    Sums sums[Rows][2 * kPairs] = {};
    for (int64_t i = 0; i < lines; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < kPanels; ++j) {
        __builtin_prefetch(weights + j * panel_bytes + prefetch.ahead + i * prefetch.stride);
      }
#pragma GCC unroll 4
      for (int part = 0; part < kPairs * LineInputs(F); ++part) {
        const int j = part / LineInputs(F), k = part % LineInputs(F);
        const char* line = weights + j * panel_bytes + i * LineBytes(F);
        const Sums low = Widen<F>(line, panel_bytes, k, 0), high = Widen<F>(line, panel_bytes, k, 1);
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) {
          const float input = x[r * inputs + i * LineInputs(F) + k];
          sums[r][2 * j] += input * low;
          sums[r][2 * j + 1] += input * high;
        }
      }
    }
    if constexpr (F == kInt8) {
#pragma GCC unroll 4
      for (int j = 0; j < 2 * kPairs; ++j) {
        const char* line = weights + j / 2 * panel_bytes + lines * LineBytes(F);
        const Sums scales = Widen<kFloat32>(line, panel_bytes, 0, j % 2);
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) sums[r][j] *= scales;
      }
    }
    // Stored one by one: taking the address of `sums` would push it out of the registers.
    float tile[Rows][2 * kPairs][kVectorPanels * kLanes];
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < 2 * kPairs; ++j) Store(tile[r][j], sums[r][j]);
    }
    for (int r = 0; r < Rows; ++r) {
      for (int half = 0; half < 2 * kPanels; ++half) {
        const int64_t column = panel * kPanelWidth + half * kLanes;
        const float* from = kVectorPanels == 1 ? tile[r][half] : tile[r][half % 2] + half / 2 * kLanes;
        float* to = p.y + (row + r) * p.outputs + column;
        if (column + kLanes <= p.outputs) {
          Store(to, p.add ? Load(to) + Load(from) : Load(from));
        } else {
          for (int k = 0; k < p.outputs - column; ++k) to[k] = p.add ? to[k] + from[k] : from[k];
        }
      }
    }
  }
}

template <Format F, int... Height>
constexpr auto Tiles(std::integer_sequence<int, Height...>) {
  return std::array{&MultiplyTile<F, Height + 1>...};
}

// All rows against one pair of panels, in tiles of even height: seven rows run as 3 + 4.
template <Format F>
void MultiplyPanels(const Product& p, int64_t first_panel) {
  static constexpr auto kByHeight = Tiles<F>(std::make_integer_sequence<int, kMaxRows>());
  const int64_t tiles = (p.rows + kMaxRows - 1) / kMaxRows;
  const int64_t panel_bytes = PanelBytes(F, p.inputs);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    // Each tile fetches its part of the next pair, so that memory works during all of them.
    const Prefetch prefetch = {kTaskPanels * panel_bytes + panel_bytes * tile / tiles,
                               (LineBytes(F) + tiles - 1) / tiles};
    const int64_t begin = p.rows * tile / tiles, end = p.rows * (tile + 1) / tiles;
    kByHeight[end - begin - 1](p, begin, first_panel, prefetch);
  }
}

// Several products, such as query, key and value, run as one job.
inline void Multiply(Pool& pool, const std::vector<Product>& products) {
  static constexpr std::array kByFormat = {MultiplyPanels<kFloat32>, MultiplyPanels<kBfloat16>,
                                           MultiplyPanels<kInt8>};
  constexpr int64_t kTaskWidth = kTaskPanels * kPanelWidth;
  auto tasks_of = [](const Product& p) { return (p.outputs + kTaskWidth - 1) / kTaskWidth; };
  int64_t tasks = 0, multiply_adds = 0;
  for (const Product& p : products) {
    tasks += tasks_of(p);
    multiply_adds += p.rows * p.inputs * p.outputs;
  }
  pool.ForEach(tasks, multiply_adds, [&](int64_t task) {
    const Product* p = products.data();
    for (; task >= tasks_of(*p); ++p) task -= tasks_of(*p);
    kByFormat[p->format](*p, task * kTaskPanels);
  });
}

}  // namespace tidar
