// The streaming product. Decoding is bound by reading the weights, so each is read once and used
// for up to six token rows whose sums stay in registers: five of those rows are nearly free.
//
// Every sum runs over the inputs in order, so a row's result does not depend on the other rows.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd.h"

namespace tidar {

constexpr int kPanelWidth = 16;  // outputs in a panel; matmul.py describes the packing
constexpr int kTaskPanels = 2;
constexpr int kMaxRows = 6;  // 12 sums, 2 weights, 1 input and 1 bit mask fill AVX2's registers

struct Product {
  const float* x;       // [rows, inputs]
  const void* weights;  // [panels, inputs, 16]
  float* y;             // [rows, outputs]
  int64_t rows, inputs, outputs;
  bool bfloat16;
};

// While a tile reads input i of a panel, it asks for the byte `ahead + i * stride` past its start.
struct Prefetch {
  int64_t ahead, stride;
};

template <bool Bfloat16>
constexpr int kLine = kPanelWidth * (Bfloat16 ? 2 : 4);  // bytes of one input's weights in a panel

template <bool Bfloat16, int Rows>
__attribute__((noinline)) void MultiplyTile(const Product& p, int64_t row, int64_t first_panel,
                                            Prefetch prefetch) {
  // Few rows take both panels at once, to have enough sums in flight. Three would spill one.
  constexpr int kPanels = Rows <= 2 ? 2 : 1;
  const int64_t panel_bytes = p.inputs * kLine<Bfloat16>;
  const int64_t inputs = p.inputs;
  const float* x = p.x + row * inputs;

  for (int64_t panel = first_panel; panel < first_panel + kTaskPanels; panel += kPanels) {
    const char* weights = static_cast<const char*>(p.weights) + panel * panel_bytes;
    Floats sums[Rows][2 * kPanels] = {};
    for (int64_t i = 0; i < inputs; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < kPanels; ++j) {
        const char* line = weights + j * panel_bytes + i * kLine<Bfloat16>;
        __builtin_prefetch(weights + j * panel_bytes + prefetch.ahead + i * prefetch.stride);
        Floats low, high;
        if constexpr (Bfloat16) {  // a bfloat16 is the upper half of a float32
          Words pairs = Load<Words>(line);
          low = (Floats)(pairs << 16), high = (Floats)(pairs & 0xffff0000u);
        } else {
          low = Load(line), high = Load(line + sizeof(Floats));
        }
#pragma GCC unroll 6
        for (int r = 0; r < Rows; ++r) {
          Floats input = Splat(x[r * inputs + i]);
          sums[r][2 * j] += input * low;
          sums[r][2 * j + 1] += input * high;
        }
      }
    }
    // Stored one by one: taking the address of `sums` would push it out of the registers.
    float tile[Rows][kPanels * kPanelWidth];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < 2 * kPanels; ++j) Store(tile[r] + j * kLanes, sums[r][j]);
    }
    const int64_t column = panel * kPanelWidth;
    const int64_t width = std::min<int64_t>(p.outputs - column, kPanels * kPanelWidth);
    for (int r = 0; r < Rows && width > 0; ++r) {
      std::memcpy(p.y + (row + r) * p.outputs + column, tile[r], width * sizeof(float));
    }
  }
}

// All rows against one pair of panels, in tiles of even height: seven rows run as 3 + 4.
template <bool Bfloat16>
void MultiplyPanels(const Product& p, int64_t first_panel) {
  static constexpr void (*kByHeight[kMaxRows])(const Product&, int64_t, int64_t, Prefetch) = {
      MultiplyTile<Bfloat16, 1>, MultiplyTile<Bfloat16, 2>, MultiplyTile<Bfloat16, 3>,
      MultiplyTile<Bfloat16, 4>, MultiplyTile<Bfloat16, 5>, MultiplyTile<Bfloat16, 6>};
  const int64_t tiles = (p.rows + kMaxRows - 1) / kMaxRows;
  const int64_t panel_bytes = p.inputs * kLine<Bfloat16>;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    // Each tile fetches its part of the next pair, so that memory works during all of them.
    const Prefetch prefetch = {kTaskPanels * panel_bytes + panel_bytes * tile / tiles,
                               (kLine<Bfloat16> + tiles - 1) / tiles};
    const int64_t begin = p.rows * tile / tiles, end = p.rows * (tile + 1) / tiles;
    kByHeight[end - begin - 1](p, begin, first_panel, prefetch);
  }
}

}  // namespace tidar
