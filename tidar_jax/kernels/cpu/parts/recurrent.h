// A recurrent mixer with its projections and its gate. Its reference implementations are
// model/parts/recurrent.py and the three mixers beside it.
#pragma once

#include "../recurrence.h"

namespace tidar {

// Writes the block's output and, for the commit, each entry's row of the recurrence's `inputs`.
inline void RunRecurrent(ResidualBlock& block, WeightReader& reader, Recurrence& recurrence,
                         const std::vector<int32_t>& entries, float* inputs) {
  const float* norm = reader.Next().floats();
  const Linear in(reader, 5), out(reader, 1);
  const Rule rule = recurrence.rule;
  const int64_t channels = recurrence.channels, heads = recurrence.heads, width = recurrence.output_width;
  const int64_t rows = block.rows, gated_channels = rule == kConvolution ? channels : 0;
  const auto arrays = Scratch<Rule>({rows * channels, rows * gated_channels, rows * heads, rows * heads, rows * width});
  float *x = arrays[0], *input_gate = arrays[1], *step = arrays[2], *beta = arrays[3], *gate = arrays[4];

  block.Project(in, block.normed, block.width,
                {{x, channels}, {input_gate, channels}, {step, heads}, {beta, heads}, {gate, width}});
  block.EachRow(channels / 8, [&](int64_t r) {
    float* row = inputs + entries[r] * recurrence.input_width;
    std::copy_n(x + r * channels, channels, row);
    for (int64_t c = 0; c < gated_channels; ++c) row[c] *= input_gate[r * channels + c];
    std::copy_n(step + r * heads, heads, row + channels);
    if (rule == kDelta) std::copy_n(beta + r * heads, heads, row + channels + heads);
  });

  float* outputs = recurrence.Advance(inputs);
  block.EachRow(width, [&](int64_t r) {
    float *y = outputs + r * width, *z = gate + r * width;
    const int64_t size = rule == kMamba ? width / recurrence.key_heads : recurrence.value_dim;
    for (int64_t at = 0; rule == kDelta && at < width; at += size) RmsNorm(y + at, norm, size, block.eps, y + at);
    if (rule != kConvolution) Silu(z, width);
    for (int64_t i = 0; i < width; ++i) y[i] *= z[i];
    for (int64_t at = 0; rule == kMamba && at < width; at += size) RmsNorm(y + at, norm + at, size, block.eps, y + at);
  });
  block.Project(out, outputs, width, {{block.output, block.width}});
}

}  // namespace tidar
