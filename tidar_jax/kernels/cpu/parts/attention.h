// Attention with its projections and rotary embedding. Its reference implementation is
// model/parts/attention.py.
#pragma once

#include "../pass.h"
#include "block.h"

namespace tidar {

inline void Rotate(float* head, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[i] + first * sin[i];
  }
}

// Writes the block's output, and the real tokens' keys and values into this layer's pages.
// `rotation` is [2, entries, rotated pairs], and a page's rows have `kv_width` numbers.
template <typename Cached>
void RunAttention(ResidualBlock& block, WeightReader& reader, const ffi::Dictionary& settings,
                  const Pass& pass, FloatBuffer rotation, Cached* keys, Cached* values,
                  int64_t kv_width) {
  const Weight query_norm = reader.Next(), key_norm = reader.Next(), query_scale = reader.Next();
  const Linear in(reader, 3), out(reader, 1);
  const int64_t heads = Integer(settings, "heads"), head_dim = Integer(settings, "head_dim");
  const int64_t kv_heads = kv_width / head_dim, query_width = heads * head_dim;
  const int64_t wide = block.rows * query_width, narrow = block.rows * kv_width;
  const auto arrays = Scratch<Pass>({wide, narrow, narrow, narrow, narrow, wide});
  float *q = arrays[0], *k = arrays[1], *v = arrays[2], *attended = arrays[5];
  Cached* new_keys = reinterpret_cast<Cached*>(arrays[3]);
  Cached* new_values = reinterpret_cast<Cached*>(arrays[4]);

  auto norm_and_rotate = [&](int64_t r, float* first_head, int64_t count, Weight norm) {
    const int64_t half = rotation.dimensions().back();
    const float* cos = rotation.typed_data() + pass.entry[r] * half;
    for (float* head = first_head; head < first_head + count * head_dim; head += head_dim) {
      if (norm.data) RmsNorm(head, norm.floats(), head_dim, block.eps, head);
      Rotate(head, cos, cos + pass.layout.entries * half, half);
    }
  };

  block.Project(in, block.normed, block.width, {{q, query_width}, {k, kv_width}, {v, kv_width}});
  block.EachRow(query_width, [&](int64_t r) {
    norm_and_rotate(r, q + r * query_width, heads, query_norm);
    norm_and_rotate(r, k + r * kv_width, kv_heads, key_norm);
    if (const float* scale = query_scale.floats()) {
      for (int64_t i = r * query_width; i < (r + 1) * query_width; ++i) q[i] *= scale[pass.entry[r]];
    }
    for (int64_t i = r * kv_width; i < (r + 1) * kv_width; i += kLanes) {
      StoreFloats(new_keys + i, Load(k + i));
      StoreFloats(new_values + i, Load(v + i));
    }
    if (const int64_t slot = pass.SlotOf(r); slot >= 0) {
      std::copy_n(new_keys + r * kv_width, kv_width, keys + slot * kv_width);
      std::copy_n(new_values + r * kv_width, kv_width, values + slot * kv_width);
    }
  });
  Attend<Cached>(block.pool,
                 {q, {keys, new_keys}, {values, new_values}, pass.index.data(), attended,
                  pass.layout.width, kv_heads, heads / kv_heads, head_dim, Integer(settings, "window")},
                 pass.segments);
  block.Project(out, attended, query_width, {{block.output, block.width}});
}

}  // namespace tidar
