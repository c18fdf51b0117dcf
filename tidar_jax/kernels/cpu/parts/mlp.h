// The gated MLP. Its reference implementation is model/parts/mlp.py.
#pragma once

#include "block.h"

namespace tidar {

enum Activation { kSilu, kGelu };  // in the order of KERNEL_ACTIVATIONS in kernel_call.py

// x = function(x, y), a vector at a time.
template <typename Function>
inline void Combine(float* x, const float* y, int64_t size, const Function& function) {
  auto apply = [&](int64_t i, size_t bytes) {
    VecF32 left = {}, right = {};
    std::memcpy(&left, x + i, bytes), std::memcpy(&right, y + i, bytes);
    left = function(left, right);
    std::memcpy(x + i, &left, bytes);
  };
  int64_t i = 0;
  for (; i + kLanesOf<VecF32> <= size; i += kLanesOf<VecF32>) apply(i, sizeof(VecF32));
  if (i < size) apply(i, (size - i) * sizeof(float));
}

inline VecF32 TimesSigmoid(VecF32 x, VecF32 z) {
  const VecF32 e = Exp(z < 0.0f ? z : -z);
  return (z < 0.0f ? x * e : x) / (1.0f + e);
}

// gate = activation(gate) * up. SiLU and the tanh form of GELU are both g * sigmoid(z).
inline void Gate(Activation activation, float* gate, const float* up, int64_t size) {
  Combine(gate, up, size, [&](VecF32 g, VecF32 u) {
    return TimesSigmoid(g, activation == kGelu ? 1.59576912f * (g + 0.044715f * g * g * g) : g) * u;
  });
}

// The same for ClampedSwiglu in kernels/gating.py.
inline void ClampedGate(float limit, float sharpness, float* gate, const float* up, int64_t size) {
  const VecF32 most = VecF32{} + limit;
  Combine(gate, up, size, [&](VecF32 g, VecF32 u) {
    g = g > most ? most : g;
    return TimesSigmoid(g, sharpness * g) * ((u > most ? most : Max(u, -most)) + 1.0f);
  });
}

struct GatedMlp {
  const Linear in, out;

  explicit GatedMlp(WeightReader& reader) : in(reader, 2), out(reader, 1) {}

  // Writes the block's output.
  void Run(ResidualBlock& block, int64_t hidden_width, Activation activation) const {
    const int64_t size = block.rows * hidden_width;
    const auto arrays = Scratch<GatedMlp>({size, size});
    float *gate = arrays[0], *up = arrays[1];
    block.Project(in, block.normed, block.width, {{gate, hidden_width}, {up, hidden_width}});
    block.EachRow(hidden_width, [&](int64_t r) {
      Gate(activation, gate + r * hidden_width, up + r * hidden_width, hidden_width);
    });
    block.Project(out, gate, hidden_width, {{block.output, block.width}});
  }
};

// An MLP whose up projection is given: `embeddings` is [entries, layers, hidden_width]. Its reference
// implementation is model/parts/layer_embedding.py.
inline void RunLayerEmbedding(ResidualBlock& block, WeightReader& reader, const float* embeddings,
                              int64_t layers, int64_t layer, int64_t hidden_width, Activation activation) {
  const Linear in(reader, 1), out(reader, 1);
  float* gate = Scratch<Activation>({block.rows * hidden_width})[0];
  block.Project(in, block.normed, block.width, {{gate, hidden_width}});
  block.EachRow(hidden_width, [&](int64_t r) {
    const float* embedding = embeddings + (block.Entry(r) * layers + layer) * hidden_width;
    Gate(activation, gate + r * hidden_width, embedding, hidden_width);
  });
  block.Project(out, gate, hidden_width, {{block.output, block.width}});
}

inline void RunMlp(ResidualBlock& block, WeightReader& reader, const ffi::Dictionary& settings) {
  const auto activation = Activation(Integer(settings, "activation"));
  const int64_t hidden_width = Integer(settings, "mlp_width");
  if (const float* embeddings = reader.Next().floats()) {
    RunLayerEmbedding(block, reader, embeddings, Integer(settings, "layers"), Integer(settings, "layer"),
                      hidden_width, activation);
  } else {
    GatedMlp(reader).Run(block, hidden_width, activation);
  }
}

}  // namespace tidar
