// The gated MLP. Its reference implementation is model/parts/mlp.py.
#pragma once

#include "block.h"

namespace tidar {

enum Activation { kSilu, kGelu };  // in the order of KERNEL_ACTIVATIONS in kernel_call.py

// gate = activation(gate) * up. SiLU and the tanh form of GELU are both g * sigmoid(z).
inline void Gate(Activation activation, float* gate, const float* up, int64_t size) {
  auto apply = [&](int64_t i, size_t bytes) {
    VecF32 g = {}, u = {};
    std::memcpy(&g, gate + i, bytes), std::memcpy(&u, up + i, bytes);
    const VecF32 z = activation == kGelu ? 1.59576912f * (g + 0.044715f * g * g * g) : g;
    const VecF32 e = Exp(z < 0.0f ? z : -z);
    g = (g < 0.0f ? g * e : g) / (1.0f + e) * u;
    std::memcpy(gate + i, &g, bytes);
  };
  int64_t i = 0;
  for (; i + kLanesOf<VecF32> <= size; i += kLanesOf<VecF32>) apply(i, sizeof(VecF32));
  if (i < size) apply(i, (size - i) * sizeof(float));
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

inline void RunMlp(ResidualBlock& block, WeightReader& reader, const ffi::Dictionary& settings) {
  const auto activation = Activation(Integer(settings, "activation"));
  GatedMlp(reader).Run(block, Integer(settings, "mlp_width"), activation);
}

}  // namespace tidar
