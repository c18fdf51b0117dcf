// Attention that reads only as far as a token sees, so it costs by a row's length and not by the
// cache's capacity.
//
// Sums run over the slots in order, and a hidden slot adds exactly 0. So a token gets the same bits
// whatever else is in the step, and wherever in a tree of drafts it stands.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "pool.h"
#include "simd.h"

namespace tidar {

struct Attention {
  const float* queries;   // [batch, tokens, kv_heads * group, dim]
  const float* keys;      // [batch, slots, kv_heads, dim]
  const float* values;    // the same
  const bool* visible;    // [batch, tokens, slots]
  const int32_t* length;  // [batch]: no slot past the length and the tokens is visible
  float* result;          // as the queries
  int64_t batch, tokens, slots, kv_heads, group, dim;

  int64_t End(int64_t row) const { return std::min(length[row] + tokens, slots); }
};

constexpr int kTileTokens = 4, kTileQueries = 3;

// The query's products with eight keys.
template <typename Vector>
inline Floats Scores(const float* query, const float* const (&keys)[kLanes], int64_t dim) {
  Vector sums[kLanes] = {};
  for (int64_t d = 0; d < dim; d += kLanesOf<Vector>) {
    const Vector part = Load<Vector>(query + d);
#pragma GCC unroll 8
    for (int k = 0; k < kLanes; ++k) sums[k] += part * Load<Vector>(keys[k] + d);
  }
  Floats folded[kLanes];
#pragma GCC unroll 8
  for (int k = 0; k < kLanes; ++k) folded[k] = Folded(sums[k]);
  return SumEach(folded);
}

// Turns scores into unnormalised softmax weights, in place. `bias` is 0 or minus infinity.
inline void Exponentiate(float* scores, const float* bias, int64_t padded_count) {
  auto at = [&](int64_t i) { return Load<Wide>(scores + i) + Load<Wide>(bias + i); };
  Wide tops = at(0);
  for (int64_t i = 0; i < padded_count; i += kLanesOf<Wide>) tops = Max(tops, at(i));
  float top = -INFINITY;
  for (int k = 0; k < kLanesOf<Wide>; ++k) top = std::max(top, +tops[k]);
  for (int64_t i = 0; i < padded_count; i += kLanesOf<Wide>) Store(scores + i, Exp(at(i) - top));
}

// For three queries, the weighted mean of the values, over some vectors of their dimensions.
template <typename Vector, int Vectors>
inline void Average(const float* const (&weights)[kTileQueries], const float* values,
                    int64_t stride, int64_t count, float* const (&results)[kTileQueries],
                    int64_t first_dim) {
  Vector sums[kTileQueries][Vectors] = {};
  float totals[kTileQueries] = {};
  for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 3
    for (int q = 0; q < kTileQueries; ++q) {
      totals[q] += weights[q][i];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const float* value = values + i * stride + first_dim + v * kLanesOf<Vector>;
        sums[q][v] += weights[q][i] * Load<Vector>(value);
      }
    }
  }
#pragma GCC unroll 3
  for (int q = 0; q < kTileQueries; ++q) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      Store(results[q] + first_dim + v * kLanesOf<Vector>, sums[q][v] / totals[q]);
    }
  }
}

// The heads that share one KV head, for a few neighbouring tokens: each key is read once for all.
template <typename Vector>
void AttendTile(const Attention& a, int64_t row, int64_t kv_head, int64_t first, int64_t tokens) {
  const bool* visible = a.visible + (row * a.tokens + first) * a.slots;
  auto seen = [&](int64_t slot) {
    for (int64_t t = 0; t < tokens; ++t) {
      if (visible[t * a.slots + slot]) return true;
    }
    return false;
  };
  int64_t begin = 0, end = a.End(row);
  while (end > 1 && !seen(end - 1)) --end;
  while (begin < end - 1 && !seen(begin)) ++begin;

  const int64_t count = end - begin, padded = (count + 15) / 16 * 16, queries = tokens * a.group;
  const int64_t dim = a.dim, stride = a.kv_heads * dim;
  const int64_t start = (row * a.slots + begin) * stride + kv_head * dim;
  thread_local std::vector<float> buffer;
  thread_local std::vector<int64_t> place_buffer;
  buffer.resize(std::max<size_t>(buffer.size(), (queries + 1) * padded));
  place_buffer.resize(queries);
  float *scores = buffer.data(), *bias = scores + queries * padded;
  int64_t* places = place_buffer.data();
  for (int64_t q = 0; q < queries; ++q) {
    const int64_t token = row * a.tokens + first + q / a.group;
    places[q] = ((token * a.kv_heads + kv_head) * a.group + q % a.group) * dim;
  }

  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  for (int64_t i = 0; i < padded; i += kLanes) {
    const float* keys[kLanes];
    for (int k = 0; k < kLanes; ++k) {
      const int64_t at = start + std::min(i + k, count - 1) * stride;
      keys[k] = a.keys + at;
      for (int64_t d = 0; d < dim; d += 16) {
        __builtin_prefetch(a.keys + at + 2 * kLanes * stride + d);
        __builtin_prefetch(a.values + at + d, 0, 2);
      }
    }
    for (int64_t q = 0; q < queries; ++q) {
      Store(scores + q * padded + i, Scores<Vector>(a.queries + places[q], keys, dim) * scale);
    }
  }
  for (int64_t t = 0; t < tokens; ++t) {
    const uint8_t* own = reinterpret_cast<const uint8_t*>(visible) + t * a.slots + begin;
    for (int64_t i = 0; i < count; ++i) bias[i] = own[i] ? 0 : -INFINITY;
    std::fill(bias + count, bias + padded, -INFINITY);
    for (int64_t q = t * a.group; q < (t + 1) * a.group; ++q) {
      Exponentiate(scores + q * padded, bias, padded);
    }
  }
  for (int64_t q = 0; q < queries; q += kTileQueries) {
    const float* weights[kTileQueries];
    float* results[kTileQueries];
    for (int k = 0; k < kTileQueries; ++k) {
      const int64_t own = std::min(q + k, queries - 1);
      weights[k] = scores + own * padded, results[k] = a.result + places[own];
    }
    int64_t d = 0;
    for (; d + 4 * kLanesOf<Vector> <= dim; d += 4 * kLanesOf<Vector>) {
      Average<Vector, 4>(weights, a.values + start, stride, count, results, d);
    }
    for (; d < dim; d += kLanesOf<Vector>) {
      Average<Vector, 1>(weights, a.values + start, stride, count, results, d);
    }
  }
}

inline void Attend(Pool& pool, const Attention& a) {
  const int64_t tiles = (a.tokens + kTileTokens - 1) / kTileTokens;
  const auto attend = a.dim % kLanesOf<Wide> ? AttendTile<Floats> : AttendTile<Wide>;
  int64_t multiply_adds = 0;  // counted fourfold: they are slower than a product's
  for (int64_t row = 0; row < a.batch; ++row) {
    multiply_adds += 8 * a.End(row) * a.tokens * a.kv_heads * a.group * a.dim;
  }
  pool.ForEach(a.batch * a.kv_heads * tiles, multiply_adds, [&](int64_t task) {
    const int64_t tile = task % tiles, head = task / tiles, first = a.tokens * tile / tiles;
    attend(a, head / a.kv_heads, head % a.kv_heads, first, a.tokens * (tile + 1) / tiles - first);
  });
}

}  // namespace tidar
