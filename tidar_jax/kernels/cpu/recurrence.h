// A short convolution and a linear recurrence, over chains and trees of tokens. Its reference
// implementation is kernels/recurrence.py, which explains the arguments.
//
// Each token's sums have one order, whatever else is in the pass.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "parts/block.h"

namespace tidar {

enum Rule { kConvolution, kDelta, kMamba };  // in the order of RULES in recurrence.py

inline void Silu(float* x, int64_t size) {
  auto apply = [&](int64_t i, size_t bytes) {
    VecF32 v = {};
    std::memcpy(&v, x + i, bytes);
    const VecF32 e = Exp(v < 0.0f ? v : -v);
    v = (v < 0.0f ? v * e : v) / (1.0f + e);
    std::memcpy(x + i, &v, bytes);
  };
  int64_t i = 0;
  for (; i + kLanesOf<VecF32> <= size; i += kLanesOf<VecF32>) apply(i, sizeof(VecF32));
  if (i < size) apply(i, (size - i) * sizeof(float));
}

class Recurrence {
 public:
  // `walk` is [4, entries]: the fields of `Walk`.
  Recurrence(ThreadPool& pool, const ffi::Dictionary& settings, WeightReader& reader, IntBuffer walk,
             FloatBuffer tails, FloatBuffer matrices)
      : rule(Rule(Integer(settings, "rule"))),
        channels(Integer(settings, "channels")),
        heads(Integer(settings, "heads")),
        key_heads(Integer(settings, "key_heads")),
        value_dim(Integer(settings, "value_dim")),
        input_width(channels + heads * (rule == kDelta ? 2 : 1)),
        output_width(rule == kConvolution ? channels : heads * value_dim),
        pool_(pool),
        taps_(Integer(settings, "taps")),
        key_dim_(Integer(settings, "key_dim")),
        tiled_heads_(Integer(settings, "tiled_heads")),
        convolution_(reader.Next().floats()),
        convolution_bias_(reader.Next().floats()),
        step_offset_(reader.Next().floats()),
        decay_rate_(reader.Next().floats()),
        skip_(reader.Next().floats()) {
    const int64_t entries = walk.dimensions()[1], slots = tails.dimensions()[1];
    const int64_t first_slot = Integer(settings, "layer") * slots;
    const int32_t *used = walk.typed_data(), *parent = used + entries;
    auto place = [&](int64_t slot) -> Slot {
      if (slot < 0 || slot >= slots) return {};
      return {tails.typed_data() + (first_slot + slot) * (taps_ - 1) * channels,
              matrices.typed_data() + (first_slot + slot) * heads * key_dim_ * value_dim};
    };
    std::vector<int32_t> token_of(entries, -1);
    for (int32_t e = 0; e < entries; ++e) {
      if (!used[e]) continue;
      const int32_t from = parent[e] >= 0 && parent[e] < e ? token_of[parent[e]] : -1;
      token_of[e] = tokens_.size();
      if (from >= 0) tokens_[from].last_child = token_of[e];
      tokens_.push_back({e, from, -1, place(used[2 * entries + e]), place(used[3 * entries + e])});
    }
  }

  const Rule rule;
  const int64_t channels, heads, key_heads, value_dim, input_width, output_width;

  // `inputs` has a row for each entry. Returns [used entries, output_width], until the next call.
  float* Advance(const float* inputs) {
    const int64_t count = tokens_.size();
    const auto arrays = Scratch<Recurrence>({count * channels, count * heads, count * heads, count * output_width});
    mixed_ = arrays[0], decay_ = arrays[1], strength_ = arrays[2], outputs_ = arrays[3];
    pool_.ForEach(count, 16 * count * channels, [&](int64_t t) {
      Convolve(inputs, t);
      if (rule != kConvolution) Prepare(inputs + tokens_[t].entry * input_width + channels, t);
    });
    WriteTails(inputs);
    if (rule == kConvolution) return mixed_;
    pool_.ForEach(heads, 8 * count * heads * key_dim_ * value_dim, [&](int64_t head) {
      constexpr int kWidth = kLanesOf<VecF32>;
      int64_t column = 0;
      for (; column + 4 * kWidth <= value_dim; column += 4 * kWidth) UpdateColumns<VecF32, 4>(head, column);
      for (; column + kLanes <= value_dim; column += kLanes) UpdateColumns<F32x8, 1>(head, column);
      for (; column < value_dim; ++column) UpdateColumns<float, 1>(head, column);
    });
    return outputs_;
  }

 private:
  static constexpr int kRecent = 32;  // RECENT in paged_tokens.py

  struct Slot {
    float *tail = nullptr, *matrix = nullptr;
  };
  struct Token {
    int32_t entry, parent, last_child;
    Slot source, target;
  };

  // The convolution's input `back` positions before a token, or null before the text's start.
  const float* InputBefore(const float* inputs, int64_t t, int64_t back) const {
    for (; back && tokens_[t].parent >= 0; --back) t = tokens_[t].parent;
    if (!back) return inputs + tokens_[t].entry * input_width;
    return tokens_[t].source.tail ? tokens_[t].source.tail + (taps_ - 1 - back) * channels : nullptr;
  }

  void Convolve(const float* inputs, int64_t t) {
    float* __restrict mixed = mixed_ + t * channels;
    if (convolution_bias_) {
      std::copy_n(convolution_bias_, channels, mixed);
    } else {
      std::fill_n(mixed, channels, 0.0f);
    }
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const float *x = InputBefore(inputs, t, taps_ - 1 - tap), *weight = convolution_ + tap * channels;
      for (int64_t c = 0, end = x ? channels : 0; c < end; ++c) mixed[c] += weight[c] * x[c];
    }
  }

  // A row may write the slot that it read, and then another. So the last token goes first, and
  // within a tail the oldest input does: neither overwrites what is still to be copied.
  void WriteTails(const float* inputs) {
    for (int64_t t = tokens_.size() - 1; t >= 0; --t) {
      for (int64_t tap = 0; tokens_[t].target.tail && tap < taps_ - 1; ++tap) {
        float* to = tokens_[t].target.tail + tap * channels;
        const float* x = InputBefore(inputs, t, taps_ - 2 - tap);
        x ? std::copy_n(x, channels, to) : std::fill_n(to, channels, 0.0f);
      }
    }
  }

  // `gates` are each head's step, and then each head's beta.
  void Prepare(const float* gates, int64_t t) {
    float* mixed = mixed_ + t * channels;
    Silu(mixed, channels);
    for (int64_t h = 0; h < heads; ++h) {
      const float x = gates[h] + step_offset_[h];
      const float step = std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x)));
      decay_[t * heads + h] = std::exp(decay_rate_[h] * step);
      strength_[t * heads + h] = rule == kDelta ? 1 / (1 + std::exp(-gates[heads + h])) : step;
    }
    for (int64_t h = 0; rule == kDelta && h < 2 * key_heads; ++h) {  // the queries, then the keys
      float *x = mixed + h * key_dim_, total = 1e-6f;
      F32x8 squares = {};
      int64_t i = 0;
      for (; i + kLanes <= key_dim_; i += kLanes) squares += Load(x + i) * Load(x + i);
      for (; i < key_dim_; ++i) total += x[i] * x[i];
      for (int k = 0; k < kLanes; ++k) total += squares[k];
      const float factor = 1 / std::sqrt(h < key_heads ? total * key_dim_ : total);
      for (i = 0; i < key_dim_; ++i) x[i] *= factor;
    }
  }

  // Walks all the tokens over some columns of one head's matrix, which stay in the processor's cache.
  template <typename Vector, int Vectors>
  void UpdateColumns(int64_t head, int64_t column) {
    constexpr int kWidth = kLanesOf<Vector>, kColumns = Vectors * kWidth;
    struct Columns {
      float* data;
      int64_t stride;
    };
    const int64_t rows = key_dim_, size = rows * kColumns, in_slot = head * rows * value_dim + column;
    const int64_t key_head = tiled_heads_ ? head % key_heads : head * key_heads / heads;
    const int64_t key_width = key_heads * rows, value_width = heads * value_dim;
    const int64_t query_at = (rule == kDelta ? 0 : value_width + key_width) + key_head * rows;
    const int64_t key_at = (rule == kDelta ? key_width : value_width) + key_head * rows;
    const int64_t value_at = (rule == kDelta ? 2 * key_width : 0) + head * value_dim + column;
    float *const scratch = Scratch<Columns>({kRecent * size})[0], zeros[kColumns] = {};
    Columns recent[kRecent] = {};

    for (int64_t t = 0; t < static_cast<int64_t>(tokens_.size()); ++t) {
      const Token& token = tokens_[t];
      Columns from = {zeros, 0}, to = {scratch + t % kRecent * size, kColumns};
      if (token.parent >= 0) {
        const Token& parent = tokens_[token.parent];
        from = recent[token.parent % kRecent];
        if (parent.last_child == t && !parent.target.matrix) to = from;  // no other token needs it
      } else if (token.source.matrix) {
        from = {token.source.matrix + in_slot, value_dim};
      }
      if (token.target.matrix) to = {token.target.matrix + in_slot, value_dim};
      recent[t % kRecent] = to;

      const float *mixed = mixed_ + t * channels, *query = mixed + query_at, *key = mixed + key_at;
      const float decay = decay_[t * heads + head], strength = strength_[t * heads + head];
      Vector recalled[Vectors] = {}, written[Vectors], output[Vectors] = {};
      for (int64_t i = 0; rule == kDelta && i < rows; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) recalled[v] += key[i] * Load<Vector>(from.data + i * from.stride + v * kWidth);
      }
      for (int v = 0; v < Vectors; ++v) {
        const Vector value = Load<Vector>(mixed + value_at + v * kWidth);
        written[v] = strength * (value - decay * recalled[v]);
        if (skip_) output[v] = skip_[head] * value;
      }
      for (int64_t i = 0; i < rows; ++i) {
        const float k = key[i], q = query[i];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          const Vector row = decay * Load<Vector>(from.data + i * from.stride + v * kWidth) + k * written[v];
          Store(to.data + i * to.stride + v * kWidth, row);
          output[v] += q * row;
        }
      }
      for (int v = 0; v < Vectors; ++v) Store(outputs_ + t * value_width + head * value_dim + column + v * kWidth, output[v]);
    }
  }

  ThreadPool& pool_;
  const int64_t taps_, key_dim_;
  const bool tiled_heads_;
  const float *convolution_, *convolution_bias_, *step_offset_, *decay_rate_, *skip_;
  std::vector<Token> tokens_;
  float *mixed_, *decay_, *strength_, *outputs_;
};

}  // namespace tidar
