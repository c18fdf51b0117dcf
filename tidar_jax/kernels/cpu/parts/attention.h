// Attention with its projections and rotary embedding. Its reference implementation is
// model/parts/attention.py.
#pragma once

#include "../pass.h"
#include "mlp.h"

namespace tidar {

inline void Rotate(float* head, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[i] + first * sin[i];
  }
}

// Writes the block's output, and the real tokens' keys and values into this layer's pages.
// `rotation` is [2, entries, rotated pairs], and a page's rows have `row_size` elements.
//
// If later layers read this one's keys and values, `shared` gets those of the pass, as two arrays of
// [entries, KV heads * head_dim]. Such a layer is given them, and writes no page.
template <typename Cached>
void RunAttention(ResidualBlock& block, WeightReader& reader, const ffi::Dictionary& settings,
                  const Pass& pass, FloatBuffer rotation, Cached* keys, Cached* values,
                  int64_t row_size, std::array<float*, 2> shared) {
  const Weight query_norm = reader.Next(), key_norm = reader.Next(), sinks = reader.Next();
  const Weight query_scale = reader.Next(), given_keys = reader.Next(), given_values = reader.Next();
  const Linear in(reader, 3), out(reader, 1);
  const int64_t heads = Integer(settings, "heads"), head_dim = Integer(settings, "head_dim");
  const bool gated = Integer(settings, "gated"), value_norm = Integer(settings, "value_norm");
  const bool has_keys = in.projections[1].matrix.data, has_values = in.projections[2].matrix.data;
  const int64_t head_size = HeadSize<Cached>(head_dim), kv_heads = row_size / head_size;
  const int64_t kv_width = kv_heads * head_dim, query_width = heads * head_dim;
  const int64_t wide = block.rows * query_width, narrow = block.rows * kv_width;
  const int64_t padded = narrow + 3 * kv_width;  // attention reads keys four at a time
  const auto arrays = Scratch<Pass>({wide, narrow, narrow, padded, narrow, wide, gated * 2 * wide});
  float *q = arrays[0], *k = arrays[1], *v = arrays[2], *attended = arrays[5], *with_gates = arrays[6];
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
  auto finish_keys = [&](int64_t r) {
    float *key = k + r * kv_width, *value = v + r * kv_width;
    if (!has_values) std::copy_n(key, kv_width, value);
    norm_and_rotate(r, key, kv_heads, key_norm);
    for (int64_t i = 0; value_norm && i < kv_width; i += head_dim) {
      RmsNorm(value + i, nullptr, head_dim, block.eps, value + i);
    }
    if (shared[0]) {
      std::copy_n(key, kv_width, shared[0] + pass.entry[r] * kv_width);
      std::copy_n(value, kv_width, shared[1] + pass.entry[r] * kv_width);
    }
  };

  std::vector<ResidualBlock::Target> targets = {{gated ? with_gates : q, (1 + gated) * query_width}};
  if (has_keys) targets.push_back({k, kv_width});
  if (has_values) targets.push_back({v, kv_width});
  block.Project(in, block.normed, block.width, targets);
  block.EachRow(query_width, [&](int64_t r) {
    for (int64_t i = r * query_width; gated && i < (r + 1) * query_width; i += head_dim) {
      std::copy_n(with_gates + 2 * i, head_dim, q + i);
    }
    norm_and_rotate(r, q + r * query_width, heads, query_norm);
    if (const float* scale = query_scale.floats()) {
      for (int64_t i = r * query_width; i < (r + 1) * query_width; ++i) q[i] *= scale[pass.entry[r]];
    }
    if (has_keys) finish_keys(r);
    const float* key = has_keys ? k + r * kv_width : given_keys.floats() + pass.entry[r] * kv_width;
    const float* value = has_keys ? v + r * kv_width : given_values.floats() + pass.entry[r] * kv_width;
    for (int64_t head = 0; head < kv_heads; ++head) {
      StoreHead(new_keys + r * row_size + head * head_size, key + head * head_dim, head_dim);
      StoreHead(new_values + r * row_size + head * head_size, value + head * head_dim, head_dim);
    }
    if (const int64_t slot = pass.SlotOf(r); has_keys && slot >= 0) {
      std::copy_n(new_keys + r * row_size, row_size, keys + slot * row_size);
      std::copy_n(new_values + r * row_size, row_size, values + slot * row_size);
    }
  });
  Attend<Cached>(block.pool,
                 {q, {keys, new_keys}, {values, new_values}, pass.index.data(), attended,
                  pass.layout.width, kv_heads, heads / kv_heads, head_dim, Integer(settings, "window"),
                  sinks.floats()},
                 pass.segments);
  if (gated) {
    block.EachRow(query_width, [&](int64_t r) {
      for (int64_t i = r * query_width; i < (r + 1) * query_width; i += head_dim) {
        Combine(attended + i, with_gates + 2 * i + head_dim, head_dim, TimesSigmoid);
      }
    });
  }
  block.Project(out, attended, query_width, {{block.output, block.width}});
}

}  // namespace tidar
