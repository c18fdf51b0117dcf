// What every product has: token rows, a matrix in panels of 16 outputs, and a place for the result.
#pragma once

#include "simd.h"

namespace tidar {

constexpr int kPanelWidth = 16;  // outputs in a panel; packing.py describes the packing
constexpr int kTaskPanels = 2;

// In the order of packing.py's FORMATS. From kQ2_K on, a block has 256 weights.
enum Format {
  kFloat32, kBfloat16, kFloat16, kQ8_0, kQ4_0, kQ5_0, kIQ4_NL, kMXFP4,
  kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kIQ4_XS
};

struct Weight {
  const void* data = nullptr;  // null if the model has none
  Format format = kFloat32;
  const char* scales = nullptr;  // of a quantised matrix
  size_t bytes = 0, scale_bytes = 0;

  const float* floats() const { return static_cast<const float*>(data); }

  // One expert's matrix, of the `count` that this weight holds.
  Weight ForExpert(int64_t index, int64_t count) const {
    return {static_cast<const char*>(data) + bytes / count * index, format,
            scales + scale_bytes / count * index};
  }
};

struct Input {
  const float* x;  // [rows, width]
  int64_t rows, width;
  const void* quantized[2] = {};  // for matrices with small blocks, and for those with large ones
};

struct Product {
  Weight matrix;
  float* y;  // [rows, outputs]
  int64_t outputs;
  bool add = false;  // to what y holds
  size_t input = 0;  // which of a job's inputs it reads

  // Stores eight outputs, and skips any columns beyond `outputs`.
  void Write(int64_t row, int64_t column, const float* sums) const {
    float* to = y + row * outputs + column;
    if (column + kLanes <= outputs) {
      Store(to, add ? Load(to) + Load(sums) : Load(sums));
    } else {
      for (int k = 0; k < outputs - column; ++k) to[k] = add ? to[k] + sums[k] : sums[k];
    }
  }
};

}  // namespace tidar
