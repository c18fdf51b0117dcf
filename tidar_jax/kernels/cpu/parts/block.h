// What the kernels of all parts share: the norm before the part, projections with their adapters
// and biases, and the residual connection. model/parts/kernel_call.py passes the arguments.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "../arguments.h"
#include "../matmul.h"
#include "../scratch.h"

namespace tidar {

// `scale` may be null.
inline void RmsNorm(const float* x, const float* scale, int64_t size, float eps, float* y) {
  F32x8 squares = {};
  float total = 0;
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) squares += Load(x + i) * Load(x + i);
  for (; i < size; ++i) total += x[i] * x[i];
  for (int k = 0; k < kLanes; ++k) total += squares[k];
  const float factor = 1 / std::sqrt(total / size + eps);
  if (scale) {
    for (i = 0; i < size; ++i) y[i] = x[i] * factor * scale[i];
  } else {
    for (i = 0; i < size; ++i) y[i] = x[i] * factor;
  }
}

// Projections that read the same input, in the order of `linear_weights` in kernel_call.py.
struct Linear {
  struct Projection {
    Weight matrix, bias, lora_b;
  };
  Weight lora_a;
  std::vector<Projection> projections;

  Linear(WeightReader& reader, int count) : lora_a(reader.Next()) {
    for (int i = 0; i < count; ++i) projections.push_back({reader.Next(), reader.Next(), reader.Next()});
  }
};

// The tokens of a pass that are not padding, in order. Padding costs no arithmetic.
inline std::vector<int32_t> EntriesInUse(IntBuffer segment) {
  std::vector<int32_t> entries;
  for (size_t i = 0; i < segment.element_count(); ++i) {
    if (segment.typed_data()[i] >= 0) entries.push_back(i);
  }
  return entries;
}

// The norm and the residual connection around one part. The part reads `normed` and writes
// `output`, and its handler then calls `AddOutput`.
class ResidualBlock {
 public:
  struct Target {
    float* y;
    int64_t outputs;
  };

  // Row r of the part's arrays is the token `entries[r]` of `states`.
  ResidualBlock(ThreadPool& pool, FloatBuffer states, IntBuffer index, const std::vector<int32_t>& entries,
                WeightReader& reader, const ffi::Dictionary& settings)
      : pool(pool),
        rows(entries.size()),
        width(states.dimensions().back()),
        eps(settings.get<float>("eps").value()),
        states_(states.typed_data()),
        index_(index.typed_data()),
        entries_(entries),
        real_len_(Integer(settings, "real_len")),
        rank_(Integer(settings, "rank")),
        residual_scale_(settings.get<float>("residual_scale").value()) {
    const Weight norm = reader.Next();
    output_norm_ = reader.Next();
    final_scale_ = reader.Next();
    const auto arrays = Scratch<ResidualBlock>({rows * width, rows * width, rows * rank_});
    normed = arrays[0], output = arrays[1], low_rank_ = arrays[2];
    EachRow(width, [&](int64_t r) {
      if (norm.data) {
        RmsNorm(State(r), norm.floats(), width, eps, normed + r * width);
      } else {
        std::copy_n(State(r), width, normed + r * width);
      }
    });
  }

  ThreadPool& pool;
  const int64_t rows, width;
  const float eps;
  float *normed, *output;  // [rows, width]

  void EachRow(int64_t cost_per_row, const ThreadPool::Task& task) {
    pool.ForEach(rows, 16 * rows * cost_per_row, task);
  }

  int64_t Entry(int64_t row) const { return entries_[row]; }
  float* State(int64_t row) const { return states_ + entries_[row] * width; }
  bool IsMask(int64_t row) const { return index_[entries_[row]] >= real_len_; }

  // Writes a group's projections of `x` or, with `add`, adds them. A projection without a matrix is
  // its adapter alone. Adapters correct the masks, and add 0 to a real token.
  void Project(const Linear& linear, const float* x, int64_t inputs,
               const std::vector<Target>& targets, bool add = false) {
    std::vector<Product> products, corrections;
    for (size_t i = 0; i < targets.size(); ++i) {
      const auto [y, outputs] = targets[i];
      const Linear::Projection& projection = linear.projections[i];
      if (projection.matrix.data) products.push_back({projection.matrix, y, outputs, add});
      corrections.push_back({projection.lora_b, y, outputs, true});
    }
    if (linear.lora_a.data) products.push_back({linear.lora_a, low_rank_, rank_});
    Multiply(pool, {{x, rows, inputs}}, products);
    if (linear.lora_a.data) {
      for (int64_t r = 0; r < rows; ++r) {
        if (!IsMask(r)) std::fill_n(low_rank_ + r * rank_, rank_, 0.0f);
      }
      Multiply(pool, {{low_rank_, rows, rank_}}, corrections);
    }
    for (size_t i = 0; i < targets.size(); ++i) {
      const auto [y, outputs] = targets[i];
      const float* bias = linear.projections[i].bias.floats();
      for (int64_t r = 0; bias && r < rows; ++r) {
        for (int64_t o = 0; o < outputs; ++o) y[r * outputs + o] += bias[o];
      }
    }
  }

  // The residual connection, after the output's norm and before the layer's scale, if it has them.
  void AddOutput() {
    EachRow(width / 2, [&](int64_t r) {
      float *y = output + r * width, *state = State(r);
      if (output_norm_.data) RmsNorm(y, output_norm_.floats(), width, eps, y);
      for (int64_t i = 0; i < width; ++i) state[i] += residual_scale_ * y[i];
      if (final_scale_.data) {
        const float scale = *final_scale_.floats();
        for (int64_t i = 0; i < width; ++i) state[i] *= scale;
      }
    });
  }

 private:
  float *states_, *low_rank_;
  const int32_t* index_;
  const std::vector<int32_t>& entries_;
  const int64_t real_len_, rank_;
  const float residual_scale_;
  Weight output_norm_, final_scale_;
};

}  // namespace tidar
