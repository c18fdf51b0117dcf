// Tokens in 8 bits, for products with quantised weights. Each token is quantised by itself, with a
// scale for each block of the matrix that reads it.
#pragma once

#include <algorithm>
#include <vector>

#include "thread_pool.h"
#include "product.h"

namespace tidar {

template <int Size>
struct QuantizedBlock {
  int8_t codes[Size];
  float scale;
  int32_t total;  // of the codes
  // Sums over 16 codes, and over 32 (llama.cpp's `bsums`). Every four are in the order 0, 2, 1, 3.
  int16_t sums[2][Size / 16];

  static constexpr int SumIndex(int i) { return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; }

  void Set(const float* x) {
    int32_t largest = 0;  // the bits of positive floats are ordered as the floats are
    for (int i = 0; i < Size; ++i) largest = std::max(largest, Load<int32_t>(x + i) & 0x7fffffff);
    const float step = std::max(Load<float>(&largest), 1e-30f) / 127;
    int32_t wide[Size], all = 0;
    for (int i = 0; i < Size; ++i) {
      const float shifted = x[i] / step + kRound;
      all += wide[i] = Load<int32_t>(&shifted) - Load<int32_t>(&kRound);
    }
    for (int i = 0; i < Size; ++i) codes[i] = wide[i];
    scale = step, total = all;
    if constexpr (Size > 32) {
      for (int i = 0; i < Size / 32; ++i) {
        int32_t low = 0, high = 0;
        for (int k = 0; k < 16; ++k) low += wide[32 * i + k], high += wide[32 * i + 16 + k];
        sums[0][SumIndex(2 * i)] = low, sums[0][SumIndex(2 * i + 1)] = high;
        sums[1][SumIndex(i)] = low + high;
      }
    }
  }
};

// Quantises each input to int8 blocks of `Size`, stored as [blocks, rows] and valid until this
// thread's next call. All the inputs have one width.
template <int Size>
void QuantizeInputs(ThreadPool& pool, std::vector<Input>& inputs) {
  thread_local std::vector<QuantizedBlock<Size>> buffer;
  const int64_t width = inputs[0].width, blocks = width / Size, parts = pool.threads();
  int64_t rows = 0;
  for (const Input& in : inputs) rows += in.rows;
  buffer.resize(std::max<size_t>(buffer.size(), blocks * rows));
  QuantizedBlock<Size>* const first = buffer.data();
  pool.ForEach(parts, 16 * rows * width, [&](int64_t part) {
    QuantizedBlock<Size>* to = first;
    for (const Input& in : inputs) {
      for (int64_t b = blocks * part / parts; b < blocks * (part + 1) / parts; ++b) {
        for (int64_t r = 0; r < in.rows; ++r) to[b * in.rows + r].Set(in.x + r * width + b * Size);
      }
      to += blocks * in.rows;
    }
  });
  QuantizedBlock<Size>* next = first;
  for (Input& in : inputs) in.quantized[Size > 32] = next, next += blocks * in.rows;
}

}  // namespace tidar
