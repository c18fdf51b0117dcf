// A whole decoder layer: the twin of model/layer.py. As XLA operations, the small steps between
// the products take longer to hand from thread to thread than to do.
#pragma once

#include "matmul.h"
#include "pass.h"

namespace tidar {

struct Projection {
  Weight matrix, bias, out_of_rank;
};

enum Group { kAttentionIn, kAttentionOut, kMlpIn, kMlpOut };
constexpr int kFirstOfGroup[] = {0, 3, 4, 6};

struct LayerWeights {
  Weight attention_norm, mlp_norm, query_norm, key_norm, attention_output_norm, mlp_output_norm;
  Weight query_scale;         // for each entry of the pass
  Weight into_rank[4];        // by group
  Projection projections[7];  // query, key, value; output; gate, up; down
};

enum Activation { kSilu, kGelu };  // in the order of layer.py's ACTIVATIONS

struct Spec {
  int64_t width, heads, kv_heads, head_dim, mlp_width, rank, rotated_pairs, window;
  Activation activation;
  float eps;
};

inline void RmsNorm(const float* x, const float* scale, int64_t size, float eps, float* y) {
  Floats squares = {};
  float total = 0;
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) squares += Load(x + i) * Load(x + i);
  for (; i < size; ++i) total += x[i] * x[i];
  for (int k = 0; k < kLanes; ++k) total += squares[k];
  const float factor = 1 / std::sqrt(total / size + eps);
  for (i = 0; i < size; ++i) y[i] = x[i] * factor * scale[i];
}

inline void Rotate(float* head, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[i] + first * sin[i];
  }
}

// gate = activation(gate) * up. SiLU and the tanh form of GELU are both g * sigmoid(z).
inline void Gate(Activation activation, float* gate, const float* up, int64_t size) {
  auto apply = [&](int64_t i, size_t bytes) {
    Wide g = {}, u = {};
    std::memcpy(&g, gate + i, bytes), std::memcpy(&u, up + i, bytes);
    const Wide z = activation == kGelu ? 1.59576912f * (g + 0.044715f * g * g * g) : g;
    const Wide e = Exp(z < 0.0f ? z : -z);
    g = (g < 0.0f ? g * e : g) / (1.0f + e) * u;
    std::memcpy(gate + i, &g, bytes);
  };
  int64_t i = 0;
  for (; i + kLanesOf<Wide> <= size; i += kLanesOf<Wide>) apply(i, sizeof(Wide));
  if (i < size) apply(i, (size - i) * sizeof(float));
}

struct DecoderLayer {
  Pool& pool;
  const Spec s;
  const Pass& pass;
  const float* rotation;  // [2, entries, rotated pairs]
  const LayerWeights& w;
  const int64_t rows = pass.entry.size();
  float* low_rank = nullptr;

  struct Target {
    float* y;
    int64_t outputs;
  };

  // Updates the states and this layer's pages in place.
  template <typename Cached>
  void Run(float* states, Cached* keys, Cached* values) {
    if (!rows) return;
    const int64_t wide = s.heads * s.head_dim, narrow = s.kv_heads * s.head_dim;
    const int64_t sizes[] = {s.width, s.width, wide,        narrow,      narrow, narrow,
                             narrow,  wide,    s.mlp_width, s.mlp_width, s.rank};
    const auto [x, normed, q, k, v, stored_k, stored_v, mixed, gate, up, low] = Scratch(sizes);
    Cached *own_keys = reinterpret_cast<Cached*>(stored_k), *own_values = reinterpret_cast<Cached*>(stored_v);
    low_rank = low;
    for (int64_t r = 0; r < rows; ++r) std::copy_n(states + pass.entry[r] * s.width, s.width, x + r * s.width);

    Normalise(x, w.attention_norm, normed);
    Linear(kAttentionIn, normed, s.width, {{q, wide}, {k, narrow}, {v, narrow}}, false);
    EachRow(wide, [&, q = q, k = k, v = v](int64_t r) {
      Position(r, q + r * wide, s.heads, w.query_norm);
      Position(r, k + r * narrow, s.kv_heads, w.key_norm);
      if (const float* scale = w.query_scale.floats()) {
        for (int64_t i = r * wide; i < (r + 1) * wide; ++i) q[i] *= scale[pass.entry[r]];
      }
      for (int64_t i = r * narrow; i < (r + 1) * narrow; i += kLanes) {
        StoreFloats(own_keys + i, Load(k + i));
        StoreFloats(own_values + i, Load(v + i));
      }
      if (const int64_t slot = pass.SlotOf(r); slot >= 0) {
        std::copy_n(own_keys + r * narrow, narrow, keys + slot * narrow);
        std::copy_n(own_values + r * narrow, narrow, values + slot * narrow);
      }
    });
    Attend<Cached>(pool,
                   {q, {keys, own_keys}, {values, own_values}, pass.index.data(), mixed,
                    pass.layout.width, s.kv_heads, s.heads / s.kv_heads, s.head_dim, s.window},
                   pass.segments);
    AddResult(kAttentionOut, mixed, wide, w.attention_output_norm, normed, x);

    Normalise(x, w.mlp_norm, normed);
    Linear(kMlpIn, normed, s.width, {{gate, s.mlp_width}, {up, s.mlp_width}}, false);
    EachRow(s.mlp_width, [&, gate = gate, up = up](int64_t r) {
      Gate(s.activation, gate + r * s.mlp_width, up + r * s.mlp_width, s.mlp_width);
    });
    AddResult(kMlpOut, gate, s.mlp_width, w.mlp_output_norm, normed, x);
    for (int64_t r = 0; r < rows; ++r) std::copy_n(x + r * s.width, s.width, states + pass.entry[r] * s.width);
  }

  // Arrays of these widths. Each starts a cache line, so that threads write to lines of their own.
  template <size_t Count>
  std::array<float*, Count> Scratch(const int64_t (&widths)[Count]) {
    struct alignas(64) Line {
      float floats[16];
    };
    thread_local std::vector<Line> lines;
    size_t starts[Count + 1] = {};
    for (size_t i = 0; i < Count; ++i) starts[i + 1] = starts[i] + rows * widths[i] / 16 + 1;
    lines.resize(std::max(lines.size(), starts[Count]));
    std::array<float*, Count> arrays;
    for (size_t i = 0; i < Count; ++i) arrays[i] = reinterpret_cast<float*>(&lines[starts[i]]);
    return arrays;
  }

  void EachRow(int64_t size, const Pool::Task& task) { pool.ForEach(rows, 16 * rows * size, task); }

  void Normalise(const float* x, Weight scale, float* y) {
    EachRow(s.width, [&](int64_t r) {
      RmsNorm(x + r * s.width, scale.floats(), s.width, s.eps, y + r * s.width);
    });
  }

  // Adds a projection of `input` to the states, after its norm if it has one.
  void AddResult(Group group, const float* input, int64_t inputs, Weight norm, float* scratch, float* x) {
    if (!norm.data) return Linear(group, input, inputs, {{x, s.width}}, true);
    Linear(group, input, inputs, {{scratch, s.width}}, false);
    Normalise(scratch, norm, scratch);
    for (int64_t i = 0; i < rows * s.width; ++i) x[i] += scratch[i];
  }

  void Position(int64_t r, float* heads, int64_t count, Weight norm) {
    const int64_t half = s.rotated_pairs, entry = pass.entry[r];
    for (float* head = heads; head < heads + count * s.head_dim; head += s.head_dim) {
      if (norm.data) RmsNorm(head, norm.floats(), s.head_dim, s.eps, head);
      Rotate(head, rotation + entry * half, rotation + (pass.layout.entries + entry) * half, half);
    }
  }

  // A group's projections. Adapters correct the drafting side, and add 0 to a clean token.
  void Linear(Group group, const float* x, int64_t inputs, std::vector<Target> targets, bool add) {
    std::vector<Product> products, corrections;
    const Projection* member = w.projections + kFirstOfGroup[group];
    for (size_t i = 0; i < targets.size(); ++i) {
      const auto [y, outputs] = targets[i];
      products.push_back({member[i].matrix, y, outputs, add});
      corrections.push_back({member[i].out_of_rank, y, outputs, true});
    }
    const Weight factor = w.into_rank[group];
    if (factor.data) products.push_back({factor, low_rank, s.rank});
    Multiply(pool, {x, rows, inputs}, products);
    if (factor.data) {
      for (int64_t r = 0; r < rows; ++r) {
        if (pass.IsReal(r)) std::fill_n(low_rank + r * s.rank, s.rank, 0.0f);
      }
      Multiply(pool, {low_rank, rows, s.rank}, corrections);
    }
    for (size_t i = 0; i < targets.size(); ++i) {
      const auto [y, outputs] = targets[i];
      const float* bias = member[i].bias.floats();
      for (int64_t r = 0; bias && r < rows; ++r) {
        for (int64_t o = 0; o < outputs; ++o) y[r * outputs + o] += bias[o];
      }
    }
  }
};

}  // namespace tidar
