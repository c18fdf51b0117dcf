// One head of a key or a value, as the cache holds it: in float32, in float16, or as int8 codes that
// a float32 scale follows. kernels/int8_cache.py is the reference implementation of the last.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd.h"

namespace tidar {

template <typename Cached>
constexpr bool kHasScale = std::is_same_v<Cached, int8_t>;

// The elements that a head of `dim` numbers takes.
template <typename Cached>
constexpr int64_t HeadSize(int64_t dim) {
  return dim + (kHasScale<Cached> ? sizeof(float) : 0);
}

template <typename Cached>
inline void StoreHead(Cached* to, const float* x, int64_t dim) {
  if constexpr (kHasScale<Cached>) {
    int32_t largest = 0;  // the bits of positive floats are ordered as the floats are
    for (int64_t d = 0; d < dim; ++d) largest = std::max(largest, Load<int32_t>(x + d) & 0x7fffffff);
    const float scale = std::max(Load<float>(&largest), 1e-30f) * (1.0f / 127);
    for (int64_t d = 0; d < dim; ++d) {
      const float shifted = x[d] / scale + kRound;
      to[d] = static_cast<int8_t>(Load<int32_t>(&shifted));
    }
    std::memcpy(to + dim, &scale, sizeof scale);
  } else {
    for (int64_t d = 0; d < dim; d += kLanes) StoreFloats(to + d, Load(x + d));
  }
}

// One head at consecutive positions.
template <typename Cached>
struct HeadRows {
  const Cached* first;
  int64_t stride, dim;

  // Field by field. The caller has just written `first`, and one wide load would wait for that store.
  HeadRows Copy() const { return {first, stride, dim}; }

  // The numbers from `d` on.
  template <typename Vector>
  Vector At(int64_t row, int64_t d) const {
    const Cached* head = first + row * stride;
    if constexpr (kHasScale<Cached>) return LoadFloats<Vector>(head + d) * Load<float>(head + dim);
    return LoadFloats<Vector>(head + d);
  }

  // Copies some rows as float32, for queries that would otherwise convert them many times.
  template <typename Vector>
  HeadRows<float> Widened(int64_t rows, float* to) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t d = 0; d < dim; d += kLanesOf<Vector>) Store(to + row * dim + d, At<Vector>(row, d));
    }
    return {to, dim, dim};
  }
};

}  // namespace tidar
