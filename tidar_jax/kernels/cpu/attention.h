// Attention that reads only as far as a token sees, so it costs by a row's length and not by the
// cache's capacity.
//
// Sums run over the slots in order, and a hidden slot adds exactly 0. So a token gets the same bits
// whatever else is in the step, and wherever in a tree of drafts it stands.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>
#include <vector>

#include "pool.h"
#include "simd.h"

namespace tidar {

template <typename Cached>
struct Attention {
  const float* queries;   // [batch, tokens, kv_heads * group, dim]
  const Cached* keys;     // [batch, slots, kv_heads, dim]
  const Cached* values;   // the same
  const bool* visible;    // [batch, tokens, slots]
  const int32_t* length;  // [batch]: no slot past the length and the tokens is visible
  float* result;          // as the queries
  int64_t batch, tokens, slots, kv_heads, group, dim;

  int64_t End(int64_t row) const { return std::min(length[row] + tokens, slots); }
};

// A task's part of a row: some neighbouring KV heads, for some neighbouring tokens.
struct Tile {
  int64_t row, first_head, heads, first_token, tokens;
};

constexpr int kTileQueries = 3, kRunSlots = 16;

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

// Adds a run of slots' weighted values to some vectors of a few queries' sums.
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
void AddSlots(const float* weights, int64_t padded, const Cached* values, int64_t stride,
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

// The slots from the first that one of the tokens sees to the last.
inline std::pair<int64_t, int64_t> SeenSlots(const bool* visible, int64_t tokens, int64_t slots,
                                             int64_t end) {
  auto seen = [&](int64_t slot) {
    for (int64_t t = 0; t < tokens; ++t) {
      if (visible[t * slots + slot]) return true;
    }
    return false;
  };
  int64_t begin = 0;
  while (end > 1 && !seen(end - 1)) --end;
  while (begin < end - 1 && !seen(begin)) ++begin;
  return {begin, end};
}

// Walks the cache in the order of its memory, a run of slots at a time, and reads each key and
// value once for all the queries of its head.
template <typename Vector, typename Cached>
void AttendTile(const Attention<Cached>& a, const Tile& tile) {
  const bool* visible = a.visible + (tile.row * a.tokens + tile.first_token) * a.slots;
  const auto [begin, end] = SeenSlots(visible, tile.tokens, a.slots, a.End(tile.row));
  const int64_t count = end - begin, padded = ((count + 15) / 16 | 1) * 16;
  const int64_t dim = a.dim, stride = a.kv_heads * dim;
  const int64_t start = (tile.row * a.slots + begin) * stride + tile.first_head * dim;
  const int64_t each = tile.tokens * a.group, queries = tile.heads * each;
  auto place = [&](int64_t q) {  // queries go by KV head, then by token
    const int64_t token = tile.row * a.tokens + tile.first_token + q % each / a.group;
    return ((token * a.kv_heads + tile.first_head + q / each) * a.group + q % a.group) * dim;
  };
  // While one head works on a run, it fetches its share of the next.
  auto fetch_next = [&](const Cached* cached, int64_t run, int64_t head, int64_t length) {
    for (int64_t i = length * head / tile.heads; i < length * (head + 1) / tile.heads; ++i) {
      const Cached* slot = cached + start + (run + kRunSlots + i) * stride;
      for (int64_t d = 0; d < tile.heads * dim; d += 64 / sizeof(Cached)) {
        __builtin_prefetch(slot + d, 0, 2);
      }
    }
  };

  thread_local std::vector<float> buffer;
  buffer.resize(std::max<size_t>(buffer.size(), (queries + 1) * (padded + dim + 1) + 8 * dim + 16));
  float* scores = buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % 64 / sizeof(float);
  float *bias = scores + queries * padded, *widened = bias + padded;
  float *vectors = widened + kLanes * dim, *totals = vectors + queries * dim;

  for (int64_t q = 0; q < queries; ++q) std::copy_n(a.queries + place(q), dim, vectors + q * dim);
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  for (int64_t i = 0; i < padded; i += kLanes) {
    for (int64_t head = 0; head < tile.heads; ++head) {
      fetch_next(a.keys, i, head, kLanes);
      const float* keys[kLanes];
      for (int k = 0; k < kLanes; ++k) {
        const Cached* key = a.keys + start + std::min(i + k, count - 1) * stride + head * dim;
        if constexpr (std::is_same_v<Cached, float>) {
          keys[k] = key;
        } else {
          keys[k] = widened + k * dim;
          for (int64_t d = 0; d < dim; d += kLanesOf<Vector>) {
            Store(widened + k * dim + d, LoadFloats<Vector>(key + d));
          }
        }
      }
      for (int64_t q = head * each; q < (head + 1) * each; ++q) {
        Store(scores + q * padded + i, Scores<Vector>(vectors + q * dim, keys, dim) * scale);
      }
    }
  }

  for (int64_t t = 0; t < tile.tokens; ++t) {
    const uint8_t* own = reinterpret_cast<const uint8_t*>(visible) + t * a.slots + begin;
    for (int64_t i = 0; i < count; ++i) bias[i] = own[i] ? 0 : -INFINITY;
    std::fill(bias + count, bias + padded, -INFINITY);
    for (int64_t first = t * a.group; first < queries; first += each) {
      for (int64_t q = first; q < first + a.group; ++q) Exponentiate(scores + q * padded, bias, padded);
    }
  }

  static constexpr std::array kByQueries = {AddSlots<Vector, 1, Cached>, AddSlots<Vector, 2, Cached>,
                                            AddSlots<Vector, 3, Cached>};
  std::fill_n(vectors, queries * (dim + 1), 0.0f);  // now the sums, and then the totals
  for (int64_t i = 0; i < count; i += kRunSlots) {
    for (int64_t head = 0; head < tile.heads; ++head) {
      fetch_next(a.values, i, head, kRunSlots);
      for (int64_t q = head * each; q < (head + 1) * each; q += kTileQueries) {
        kByQueries[std::min<int64_t>(kTileQueries, (head + 1) * each - q) - 1](
            scores + q * padded + i, padded, a.values + start + i * stride + head * dim, stride,
            std::min<int64_t>(kRunSlots, count - i), vectors + q * dim, totals + q, dim);
      }
    }
  }
  for (int64_t q = 0; q < queries; ++q) {
    float* result = a.result + place(q);
    for (int64_t d = 0; d < dim; ++d) result[d] = vectors[q * dim + d] / totals[q];
  }
}

template <typename Cached>
void Attend(Pool& pool, const Attention<Cached>& a) {
  // Threads share the work by heads where there are enough, and else by tokens too.
  const int64_t heads = std::clamp<int64_t>(a.kv_heads / (2 * pool.threads()), 1, 8);
  const int64_t tokens = heads > 1 ? 24 : 4;
  const int64_t across = (a.kv_heads + heads - 1) / heads, down = (a.tokens + tokens - 1) / tokens;
  const auto attend = a.dim % kLanesOf<Wide> ? AttendTile<Floats, Cached> : AttendTile<Wide, Cached>;
  int64_t multiply_adds = 0;  // counted fourfold: they are slower than a product's
  for (int64_t row = 0; row < a.batch; ++row) {
    multiply_adds += 8 * a.End(row) * a.tokens * a.kv_heads * a.group * a.dim;
  }
  pool.ForEach(a.batch * across * down, multiply_adds, [&](int64_t task) {
    const int64_t part = task % down, head = task / down % across * heads;
    const int64_t first = a.tokens * part / down;
    attend(a, {task / down / across, head, std::min(heads, a.kv_heads - head), first,
               a.tokens * (part + 1) / down - first});
  });
}

}  // namespace tidar
