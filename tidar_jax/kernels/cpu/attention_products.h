// The two products of attention, for a few queries and the positions of one page. A query's sums
// have one order, however many queries share the loads.
#pragma once

#include <array>
#include <utility>

#include "cached_heads.h"

namespace tidar {

constexpr int kPageSize = 16;
#ifdef __AVX512F__
constexpr int kMaxQueries = 6;  // registers: four sums and one operand for each
#else
constexpr int kMaxQueries = 3;
#endif

// Asks for some rows ahead of their use, a few cache lines at each call. A processor would not
// foresee the jumps between rows and between pages, and a burst of requests would stall it.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* first, int64_t rows, int64_t row_bytes, int64_t stride_bytes, int64_t calls)
      : row_(static_cast<const char*>(first)), rows_(rows), row_bytes_(row_bytes), stride_(stride_bytes) {
    // A row that starts within a line may end in one more.
    if ((reinterpret_cast<uintptr_t>(first) | stride_bytes) % 64) row_bytes_ += 63;
    row_bytes_ = (row_bytes_ + 63) / 64 * 64;
    step_ = (rows * row_bytes_ / 64 + calls - 1) / calls * 64;
  }

  void Next() {
    for (int64_t left = step_; left > 0 && rows_ > 0;) {
      const int64_t end = std::min(offset_ + left, row_bytes_);
      for (int64_t at = offset_; at < end; at += 64) __builtin_prefetch(row_ + at);
      left -= end - offset_, offset_ = end;
      if (end == row_bytes_) offset_ = 0, row_ += stride_, --rows_;
    }
  }

 private:
  const char* row_ = nullptr;
  int64_t rows_ = 0, row_bytes_ = 0, stride_ = 0, offset_ = 0, step_ = 0;
};

constexpr int kPrefetchCalls = 4;  // by each of the two functions below

// Writes `scores`, of [Queries, kPageSize]. It reads `count` keys, rounded up to a multiple of four,
// and the scores past `count` may be anything.
template <typename Vector, int Queries, typename Cached>
void ScorePage(const float* queries, const HeadRows<Cached>& rows, int64_t count, float* scores,
               Prefetcher& prefetcher) {
  constexpr int kWidth = kLanesOf<Vector>;
  HeadRows<Cached> keys = rows.Copy();
  Vector fours[Queries][kPageSize / 4];
#pragma GCC unroll 1
  for (int four = 0; four < kPageSize / 4; ++four, keys.first += 4 * keys.stride) {
    prefetcher.Next();
    Vector sums[Queries][4] = {};
    for (int64_t d = 0; 4 * four < count && d < keys.dim; d += kWidth) {
      Vector parts[Queries];
#pragma GCC unroll 6
      for (int q = 0; q < Queries; ++q) parts[q] = Load<Vector>(queries + q * keys.dim + d);
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) {
        const Vector key = keys.template At<Vector>(k, d);
#pragma GCC unroll 6
        for (int q = 0; q < Queries; ++q) sums[q][k] = MultiplyAdd(parts[q], key, sums[q][k]);
      }
    }
#pragma GCC unroll 6
    for (int q = 0; q < Queries; ++q) {
      fours[q][four] = AddPairs(AddPairs(sums[q][0], sums[q][1]), AddPairs(sums[q][2], sums[q][3]));
    }
  }
#pragma GCC unroll 6
  for (int q = 0; q < Queries; ++q) {
    for (int k = 0; k < kPageSize; k += kWidth) Store(scores + q * kPageSize + k, AddFours(fours[q] + k / 4));
  }
}

// The same as `AddValues`, for some vectors from `d` on.
template <typename Vector, int Queries, int Vectors, typename Cached>
inline void AddColumns(const float* weights, HeadRows<Cached> values, int64_t count, int64_t d, float* sums,
                       Prefetcher& prefetcher) {
  constexpr int kWidth = kLanesOf<Vector>;
  Vector held[Queries][Vectors];
  auto for_each_sum = [&](const auto& function) {
    float* of_query = sums + d;
#pragma GCC unroll 6
    for (int q = 0; q < Queries; ++q, of_query += values.dim) {
      OptimizationBarrier(of_query);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) function(held[q][v], of_query + v * kWidth);
    }
  };
  for_each_sum([](Vector& sum, const float* place) { sum = Load<Vector>(place); });
  int64_t i = 0;
  do {
    if (!d && i % (kPageSize / kPrefetchCalls) == 0) prefetcher.Next();
    Vector weight[Queries];
#pragma GCC unroll 6
    for (int q = 0; q < Queries; ++q) weight[q] = weights[q * kPageSize + i] - Vector{};
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Vector value = values.template At<Vector>(i, d + v * kWidth);
#pragma GCC unroll 6
      for (int q = 0; q < Queries; ++q) held[q][v] = MultiplyAdd(weight[q], value, held[q][v]);
    }
  } while (++i < count);
  for_each_sum([](Vector sum, float* place) { Store(place, sum); });
}

// Adds `count` values, in order, to `sums` of [Queries, dim]. `weights` is [Queries, kPageSize].
template <typename Vector, int Queries, typename Cached>
__attribute__((flatten)) void AddValues(const float* weights, const HeadRows<Cached>& rows, int64_t count,
                                        float* sums, Prefetcher& prefetcher) {
  const HeadRows<Cached> values = rows.Copy();
  int64_t d = 0;
  for (; d + 4 * kLanesOf<Vector> <= values.dim; d += 4 * kLanesOf<Vector>) {
    AddColumns<Vector, Queries, 4>(weights, values, count, d, sums, prefetcher);
  }
  for (; d < values.dim; d += kLanesOf<Vector>) {
    AddColumns<Vector, Queries, 1>(weights, values, count, d, sums, prefetcher);
  }
}

// Both products, for each number of queries from 1 on.
template <typename Vector, typename Cached, typename = std::make_integer_sequence<int, kMaxQueries>>
struct PageProducts;

template <typename Vector, typename Cached, int... Index>
struct PageProducts<Vector, Cached, std::integer_sequence<int, Index...>> {
  static constexpr std::array kScore = {ScorePage<Vector, Index + 1, Cached>...};
  static constexpr std::array kAdd = {AddValues<Vector, Index + 1, Cached>...};
};

}  // namespace tidar
