// A mixture of experts. Its reference implementation is model/parts/experts.py.
//
// The step's (token, expert) pairs are sorted by expert, so each chosen expert's weights are read
// once, for all of its tokens. A token's experts are summed in the order of their numbers, so its
// result does not depend on the other tokens.
#pragma once

#include <numeric>

#include "mlp.h"

namespace tidar {

struct Pair {
  int32_t row, expert;
  float weight;
};

// Writes one token's `per_token` best experts. A tie goes to the lower number.
inline void ChooseExperts(float* logits, int64_t count, int64_t per_token, bool normalize,
                          int32_t row, Pair* pairs) {
  float top = 0, total = 0;
  for (int64_t k = 0; k < per_token; ++k) {
    const int32_t best = std::max_element(logits, logits + count) - logits;
    if (!k) top = logits[best];
    pairs[k] = {row, best, std::exp(logits[best] - top)};
    total += pairs[k].weight;
    logits[best] = -INFINITY;
  }
  for (int64_t e = 0; !normalize && e < count; ++e) total += std::exp(logits[e] - top);
  for (int64_t k = 0; k < per_token; ++k) pairs[k].weight /= total;
}

class Experts {
 public:
  Experts(ResidualBlock& block, WeightReader& reader, const ffi::Dictionary& settings)
      : block_(block),
        count_(Integer(settings, "count")),
        per_token_(Integer(settings, "per_token")),
        hidden_width_(Integer(settings, "expert_width")),
        normalize_(Integer(settings, "normalize")),
        masks_skip_experts_(Integer(settings, "masks_skip_experts")),
        activation_(Activation(Integer(settings, "activation"))),
        router_(reader.Next()),
        gate_(reader.Next()),
        up_(reader.Next()),
        down_(reader.Next()) {}

  // Adds the chosen experts' outputs to the block's output.
  void Add() {
    Route();
    // Experts run in batches: several at once to keep all threads busy when each has few tokens,
    // and not so many that their activations leave the processor's cache.
    for (int64_t first = 0, end; first < count_; first = end) {
      end = first + 1;
      while (end < count_ && starts_[end + 1] - starts_[first] <= kBatchPairs) ++end;
      if (starts_[end] > starts_[first]) AddBatch(first, end);
    }
  }

 private:
  static constexpr int64_t kBatchPairs = 128;

  // Fills `pairs_`, sorted by expert. Expert e has those from `starts_[e]` to `starts_[e + 1]`.
  void Route() {
    const int64_t rows = block_.rows;
    float* logits = Scratch<Pair>({rows * count_})[0];
    Multiply(block_.pool, {{block_.normed, rows, block_.width}}, {{router_, logits, count_}});
    std::vector<Pair> by_row(rows * per_token_);
    block_.EachRow(count_ * per_token_, [&](int64_t r) {
      ChooseExperts(logits + r * count_, count_, per_token_, normalize_, r, &by_row[r * per_token_]);
    });
    if (masks_skip_experts_) {
      const auto of_mask = [&](const Pair& pair) { return block_.IsMask(pair.row); };
      by_row.erase(std::remove_if(by_row.begin(), by_row.end(), of_mask), by_row.end());
    }
    starts_.assign(count_ + 1, 0);
    for (const Pair& pair : by_row) ++starts_[pair.expert + 1];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    std::vector<int64_t> next = starts_;
    pairs_.resize(by_row.size());
    for (const Pair& pair : by_row) pairs_[next[pair.expert]++] = pair;
  }

  // Runs the experts from `first` up to `end`.
  void AddBatch(int64_t first, int64_t end) {
    ThreadPool& pool = block_.pool;
    const int64_t width = block_.width, hidden = hidden_width_, size = starts_[end] - starts_[first];
    const Pair* pairs = &pairs_[starts_[first]];
    const auto arrays = Scratch<Experts>({size * width, size * hidden, size * hidden});
    float *x = arrays[0], *gate = arrays[1], *up = arrays[2], *y = x;

    std::vector<Input> inputs, activations;
    std::vector<Product> into_hidden, out_of_hidden;
    for (int64_t e = first; e < end; ++e) {
      const int64_t at = starts_[e] - starts_[first], rows = starts_[e + 1] - starts_[e];
      if (!rows) continue;
      const size_t input = inputs.size();
      inputs.push_back({x + at * width, rows, width});
      activations.push_back({gate + at * hidden, rows, hidden});
      into_hidden.push_back({gate_.ForExpert(e, count_), gate + at * hidden, hidden, false, input});
      into_hidden.push_back({up_.ForExpert(e, count_), up + at * hidden, hidden, false, input});
      out_of_hidden.push_back({down_.ForExpert(e, count_), y + at * width, width, false, input});
    }

    pool.ForEach(size, 8 * size * width, [&](int64_t p) {
      std::copy_n(block_.normed + pairs[p].row * width, width, x + p * width);
    });
    Multiply(pool, inputs, into_hidden);
    pool.ForEach(size, 16 * size * hidden, [&](int64_t p) {
      Gate(activation_, gate + p * hidden, up + p * hidden, hidden);
    });
    Multiply(pool, activations, out_of_hidden);
    // The work is split by column. A split by pair would race, since several pairs add to one token.
    const int64_t lines = (width + 15) / 16, parts = pool.threads();
    pool.ForEach(parts, 8 * size * width, [&](int64_t part) {
      const int64_t begin = lines * part / parts * 16;
      const int64_t stop = std::min(lines * (part + 1) / parts * 16, width);
      for (int64_t p = 0; p < size; ++p) {
        float* sum = block_.output + pairs[p].row * width;
        for (int64_t i = begin; i < stop; ++i) sum[i] += pairs[p].weight * y[p * width + i];
      }
    });
  }

  ResidualBlock& block_;
  const int64_t count_, per_token_, hidden_width_;
  const bool normalize_, masks_skip_experts_;
  const Activation activation_;
  const Weight router_, gate_, up_, down_;
  std::vector<Pair> pairs_;
  std::vector<int64_t> starts_;
};

inline void RunExperts(ResidualBlock& block, WeightReader& reader, const ffi::Dictionary& settings) {
  Experts experts(block, reader, settings);
  const GatedMlp shared(reader);
  const Linear parallel_adapter(reader, 1);
  if (const int64_t shared_width = Integer(settings, "shared_width")) {
    shared.Run(block, shared_width, Activation(Integer(settings, "activation")));
  } else {
    std::fill_n(block.output, block.rows * block.width, 0.0f);
  }
  experts.Add();
  if (parallel_adapter.lora_a.data) {
    block.Project(parallel_adapter, block.normed, block.width, {{block.output, block.width}});
  }
}

}  // namespace tidar
