// Attention that reads only the slots a token sees, so it costs by a row's length and not by the
// cache's capacity. Sums run over those slots in order, whatever else is in the step.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

namespace tidar {

struct Attention {
  const float* queries;  // [batch, tokens, kv_heads * group, head_dim]
  const float* keys;     // [batch, slots, kv_heads, head_dim]
  const float* values;   // the same
  const bool* visible;   // [batch, tokens, slots]
  float* result;         // as the queries
  int64_t tokens, slots, kv_heads, group, head_dim;
};

// The query's products with the eight keys at these offsets.
inline Floats Scores(const float* query, const float* keys, const int64_t* offsets, int64_t dim) {
  Floats sums[kLanes] = {};
  for (int64_t d = 0; d < dim; d += kLanes) {
    Floats part = Load(query + d);
#pragma GCC unroll 8
    for (int k = 0; k < kLanes; ++k) sums[k] += part * Load(keys + offsets[k] + d);
  }
  return SumEach(sums);
}

// Turns scores into unnormalised softmax weights, in place, and returns their sum.
inline float Exponentiate(float* scores, int64_t padded_count) {
  Floats tops = Splat(-INFINITY), totals = {};
  for (int64_t i = 0; i < padded_count; i += kLanes) tops = Max(tops, Load(scores + i));
  float top = -INFINITY, total = 0;
  for (int k = 0; k < kLanes; ++k) top = std::max(top, +tops[k]);
  for (int64_t i = 0; i < padded_count; i += kLanes) {
    Floats weights = Exp(Load(scores + i) - top);
    Store(scores + i, weights);
    totals += weights;
  }
  for (int k = 0; k < kLanes; ++k) total += totals[k];
  return total;
}

// The weighted mean of the values, over Vectors * 8 of their dimensions.
template <int Vectors>
inline void Average(const float* weights, float total, const float* values, const int64_t* offsets,
                    int64_t count, float* result) {
  Floats sums[Vectors] = {};
  for (int64_t i = 0; i < count; ++i) {
    Floats weight = Splat(weights[i]);
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) sums[v] += weight * Load(values + offsets[i] + v * kLanes);
  }
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) Store(result + v * kLanes, sums[v] / total);
}

// One token's heads that share one KV head.
inline void AttendGroup(const Attention& a, int64_t row, int64_t kv_head, int64_t token) {
  thread_local std::vector<int64_t> offset_buffer;
  thread_local std::vector<float> score_buffer;
  offset_buffer.resize(a.slots + kLanes);
  score_buffer.resize(a.group * (a.slots + kLanes));
  int64_t* offsets = offset_buffer.data();
  float* scores = score_buffer.data();

  const int64_t dim = a.head_dim, slots = a.slots, stride = a.kv_heads * dim;
  const bool* visible = a.visible + (row * a.tokens + token) * slots;
  int64_t count = 0;
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (visible[slot]) offsets[count++] = (row * slots + slot) * stride + kv_head * dim;
  }
  const int64_t padded = (count + kLanes - 1) / kLanes * kLanes;
  std::fill(offsets + count, offsets + padded, 0);

  const int64_t first_head = ((row * a.tokens + token) * a.kv_heads + kv_head) * a.group;
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  for (int64_t i = 0; i < padded; i += kLanes) {
    for (int64_t head = 0; head < a.group; ++head) {
      const float* query = a.queries + (first_head + head) * dim;
      Store(scores + head * padded + i, Scores(query, a.keys, offsets + i, dim) * scale);
    }
  }
  for (int64_t head = 0; head < a.group; ++head) {
    float* weights = scores + head * padded;
    float* result = a.result + (first_head + head) * dim;
    std::fill(weights + count, weights + padded, -INFINITY);
    const float total = Exponentiate(weights, padded);
    int64_t d = 0;
    for (; d + 8 * kLanes <= dim; d += 8 * kLanes) {
      Average<8>(weights, total, a.values + d, offsets, count, result + d);
    }
    for (; d < dim; d += kLanes) Average<1>(weights, total, a.values + d, offsets, count, result + d);
  }
}

}  // namespace tidar
