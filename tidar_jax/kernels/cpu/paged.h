// Attention over a pool of pages. Its reference implementation is kernels/paged.py. Its cost follows
// each row's length, and not the size of the pool.
//
// A token attends to its row's prefix and to some of its segment's tokens, within its window. Sums
// run over those in order, and a masked one adds exactly 0. So a token gets the same bits whatever
// else is in the step, and wherever it is in a tree of drafts.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>
#include <vector>

#include "thread_pool.h"
#include "simd.h"

namespace tidar {

constexpr int kPageSize = 16, kTileQueries = 3;

// One row's tokens in a pass. They are consecutive in the pass.
struct Segment {
  const int32_t* pages;
  int64_t length;    // of the prefix, which those pages hold
  const bool* attention_mask;  // [width, width], by the tokens' indices in the layout
  const int32_t* position;  // [width], by the same
  int64_t first, tokens;
};

template <typename Cached>
struct Keys {
  const Cached* pool;     // [pages, kPageSize, kv_heads, dim]
  const Cached* in_pass;  // [tokens, kv_heads, dim]
};

template <typename Cached>
struct Attention {
  const float* queries;  // [tokens, kv_heads * group, dim]
  Keys<Cached> keys, values;
  const int32_t* index;  // [tokens]: within its segment's layout
  float* result;         // as the queries
  int64_t width, kv_heads, group, dim;
  int64_t window;  // in positions; 0 is none
  const float* sinks;  // null, or for each head the score of one more key, whose value is zero
};

// A task's part of a segment: some neighbouring KV heads, for some neighbouring tokens.
struct Tile {
  const Segment* segment;
  int64_t first_head, heads, first_token, tokens;
};

// The query's products with eight keys.
template <typename Vector>
inline F32x8 Scores(const float* query, const float* const (&keys)[kLanes], int64_t dim) {
  Vector sums[kLanes] = {};
  for (int64_t d = 0; d < dim; d += kLanesOf<Vector>) {
    const Vector part = Load<Vector>(query + d);
#pragma GCC unroll 8
    for (int k = 0; k < kLanes; ++k) sums[k] += part * Load<Vector>(keys[k] + d);
  }
  F32x8 folded[kLanes];
#pragma GCC unroll 8
  for (int k = 0; k < kLanes; ++k) folded[k] = Folded(sums[k]);
  return SumEach(folded);
}

// Turns scores into unnormalised softmax weights, in place, and returns the highest score. `bias` is
// 0 or minus infinity.
inline float Exponentiate(float* scores, const float* bias, int64_t padded_count) {
  auto at = [&](int64_t i) { return Load<VecF32>(scores + i) + Load<VecF32>(bias + i); };
  VecF32 tops = at(0);
  for (int64_t i = 0; i < padded_count; i += kLanesOf<VecF32>) tops = Max(tops, at(i));
  float top = -INFINITY;
  for (int k = 0; k < kLanesOf<VecF32>; ++k) top = std::max(top, +tops[k]);
  for (int64_t i = 0; i < padded_count; i += kLanesOf<VecF32>) Store(scores + i, Exp(at(i) - top));
  return top;
}

// Adds a run of positions' weighted values to some vectors of a few queries' sums.
template <typename Vector, int Queries, int Vectors, typename Cached>
inline void AddValues(const float* weights, int64_t padded, const Cached* values, int64_t stride,
                      int64_t count, float* sums, int64_t dim) {
  constexpr int kWidth = kLanesOf<Vector>;
  Vector held[Queries][Vectors];
#pragma GCC unroll 12
  for (int k = 0; k < Queries * Vectors; ++k) {
    held[k / Vectors][k % Vectors] = Load<Vector>(sums + k / Vectors * dim + k % Vectors * kWidth);
  }
  for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Vector value = LoadFloats<Vector>(values + i * stride + v * kWidth);
#pragma GCC unroll 3
      for (int q = 0; q < Queries; ++q) held[q][v] += weights[q * padded + i] * value;
    }
  }
#pragma GCC unroll 12
  for (int k = 0; k < Queries * Vectors; ++k) {
    Store(sums + k / Vectors * dim + k % Vectors * kWidth, held[k / Vectors][k % Vectors]);
  }
}

template <typename Vector, int Queries, typename Cached>
void AddRun(const float* weights, int64_t padded, const Cached* values, int64_t stride,
            int64_t count, float* sums, float* totals, int64_t dim) {
  for (int q = 0; q < Queries; ++q) {
    float total = totals[q];
    for (int64_t i = 0; i < count; ++i) total += weights[q * padded + i];
    totals[q] = total;
  }
  int64_t d = 0;
  for (; d + 4 * kLanesOf<Vector> <= dim; d += 4 * kLanesOf<Vector>) {
    AddValues<Vector, Queries, 4>(weights, padded, values + d, stride, count, sums + d, dim);
  }
  for (; d < dim; d += kLanesOf<Vector>) {
    AddValues<Vector, Queries, 1>(weights, padded, values + d, stride, count, sums + d, dim);
  }
}

// Walks the prefix a page at a time, and reads each key and value once for all the queries of its
// head.
template <typename Vector, typename Cached>
void AttendTile(const Attention<Cached>& a, const Tile& tile) {
  const Segment& segment = *tile.segment;
  auto earliest = [&](int64_t token) {  // the first position that a token attends to
    return a.window ? std::max<int64_t>(segment.position[a.index[token]] - a.window + 1, 0) : 0;
  };
  int64_t skipped = segment.length;  // the pages that lie before every token's window
  for (int64_t t = 0; t < tile.tokens; ++t) skipped = std::min(skipped, earliest(tile.first_token + t));
  skipped -= skipped % kPageSize;
  const int32_t* pages = segment.pages + skipped / kPageSize;
  const int64_t length = segment.length - skipped, count = length + segment.tokens;
  const int64_t padded = ((count + 15) / 16 | 1) * 16, dim = a.dim, stride = a.kv_heads * dim;
  const int64_t per_head = tile.tokens * a.group, queries = tile.heads * per_head;
  auto place = [&](int64_t q) {  // queries go by KV head, then by token
    const int64_t token = tile.first_token + q % per_head / a.group;
    return ((token * a.kv_heads + tile.first_head + q / per_head) * a.group + q % a.group) * dim;
  };
  auto at = [&](const Keys<Cached>& from, int64_t i) {
    const int64_t head = tile.first_head * dim;
    if (i >= length) {
      return from.in_pass + (segment.first + std::min(i, count - 1) - length) * stride + head;
    }
    return from.pool + (int64_t{pages[i / kPageSize]} * kPageSize + i % kPageSize) * stride + head;
  };
  // While one head works on a run of positions, it fetches its share of those a page later.
  auto fetch_next = [&](const Keys<Cached>& from, int64_t run, int64_t head, int64_t size) {
    for (int64_t i = size * head / tile.heads; i < size * (head + 1) / tile.heads; ++i) {
      const Cached* next = at(from, run + kPageSize + i);
      for (int64_t d = 0; d < tile.heads * dim; d += 64 / sizeof(Cached)) {
        __builtin_prefetch(next + d, 0, 2);
      }
    }
  };

  thread_local std::vector<float> buffer;
  buffer.resize(std::max<size_t>(buffer.size(), (queries + 1) * (padded + dim + 2) + 8 * dim + 16));
  float* scores = buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % 64 / sizeof(float);
  float *bias = scores + queries * padded, *widened = bias + padded;
  float *vectors = widened + kLanes * dim, *totals = vectors + queries * dim, *tops = totals + queries;

  for (int64_t q = 0; q < queries; ++q) std::copy_n(a.queries + place(q), dim, vectors + q * dim);
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Cached* first_heads[kLanes];
    for (int k = 0; k < kLanes; ++k) first_heads[k] = at(a.keys, i + k);
    for (int64_t head = 0; head < tile.heads; ++head) {
      fetch_next(a.keys, i, head, kLanes);
      const float* keys[kLanes];
      for (int k = 0; k < kLanes; ++k) {
        const Cached* key = first_heads[k] + head * dim;
        if constexpr (std::is_same_v<Cached, float>) {
          keys[k] = key;
        } else {
          keys[k] = widened + k * dim;
          for (int64_t d = 0; d < dim; d += kLanesOf<Vector>) {
            Store(widened + k * dim + d, LoadFloats<Vector>(key + d));
          }
        }
      }
      for (int64_t q = head * per_head; q < (head + 1) * per_head; ++q) {
        Store(scores + q * padded + i, Scores<Vector>(vectors + q * dim, keys, dim) * scale);
      }
    }
  }

  std::fill_n(bias, length, 0.0f);
  std::fill(bias + count, bias + padded, -INFINITY);
  for (int64_t t = 0; t < tile.tokens; ++t) {
    const bool* attention_mask = segment.attention_mask + a.index[tile.first_token + t] * a.width;
    const int64_t start = earliest(tile.first_token + t);
    for (int64_t i = 0; a.window && i < length; ++i) bias[i] = skipped + i < start ? -INFINITY : 0;
    for (int64_t i = 0; i < segment.tokens; ++i) {
      const int32_t other = a.index[segment.first + i];
      bias[length + i] = attention_mask[other] && segment.position[other] >= start ? 0 : -INFINITY;
    }
    for (int64_t first = t * a.group; first < queries; first += per_head) {
      for (int64_t q = first; q < first + a.group; ++q) {
        tops[q] = Exponentiate(scores + q * padded, bias, padded);
      }
    }
  }

  static constexpr std::array kByQueries = {AddRun<Vector, 1, Cached>, AddRun<Vector, 2, Cached>,
                                            AddRun<Vector, 3, Cached>};
  std::fill_n(vectors, queries * (dim + 1), 0.0f);  // now the sums, and then the totals
  for (int64_t i = 0, run; i < count; i += run) {
    run = std::min<int64_t>(kPageSize, (i < length ? length : count) - i);
    const Cached* values = at(a.values, i);
    for (int64_t head = 0; head < tile.heads; ++head) {
      fetch_next(a.values, i, head, kPageSize);
      for (int64_t q = head * per_head; q < (head + 1) * per_head; q += kTileQueries) {
        kByQueries[std::min<int64_t>(kTileQueries, (head + 1) * per_head - q) - 1](
            scores + q * padded + i, padded, values + head * dim, stride, run, vectors + q * dim,
            totals + q, dim);
      }
    }
  }
  for (int64_t q = 0; q < queries; ++q) {
    float* result = a.result + place(q);
    if (a.sinks) totals[q] += std::exp(a.sinks[place(q) / dim % (a.kv_heads * a.group)] - tops[q]);
    for (int64_t d = 0; d < dim; ++d) result[d] = vectors[q * dim + d] / totals[q];
  }
}

template <typename Cached>
void Attend(ThreadPool& pool, const Attention<Cached>& a, const std::vector<Segment>& segments) {
  // Threads share the work by heads where there are enough, and else by tokens too.
  const int64_t heads = std::clamp<int64_t>(a.kv_heads / (2 * pool.threads()), 1, 8);
  const int64_t tokens = heads > 1 ? 24 : 4;
  std::vector<Tile> tiles;
  int64_t multiply_adds = 0;  // counted fourfold: they are slower than a product's
  for (const Segment& s : segments) {
    multiply_adds += 8 * (s.length + s.tokens) * s.tokens * a.kv_heads * a.group * a.dim;
    const int64_t parts = (s.tokens + tokens - 1) / tokens;
    for (int64_t head = 0; head < a.kv_heads; head += heads) {
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t first = s.tokens * part / parts, end = s.tokens * (part + 1) / parts;
        tiles.push_back({&s, head, std::min(heads, a.kv_heads - head), s.first + first, end - first});
      }
    }
  }
  const auto attend = a.dim % kLanesOf<VecF32> ? AttendTile<F32x8, Cached> : AttendTile<VecF32, Cached>;
  pool.ForEach(tiles.size(), multiply_adds, [&](int64_t task) { attend(a, tiles[task]); });
}

}  // namespace tidar
