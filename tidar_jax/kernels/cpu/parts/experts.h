// A mixture of experts. Its reference implementation is model/parts/experts.py, with
// experts_beside_mlp.py.
//
// The step's (token, expert) pairs are sorted by expert, so each chosen expert's weights are read
// once, for all of its tokens. A token's experts are summed in the order of their numbers, so its
// result does not depend on the other tokens.
#pragma once

#include <numeric>

#include "mlp.h"
#include "router.h"

namespace tidar {

inline void AddTo(float* sum, const float* term, int64_t size) {
  for (int64_t i = 0; i < size; ++i) sum[i] += term[i];
}

class Experts {
 public:
  Experts(ResidualBlock& block, WeightReader& reader, const ffi::Dictionary& settings)
      : block_(block),
        router_(reader, settings),
        count_(router_.count),
        per_token_(router_.per_token),
        hidden_width_(Integer(settings, "expert_width")),
        masks_skip_experts_(Integer(settings, "masks_skip_experts")),
        activation_(Activation(Integer(settings, "activation"))),
        clamp_(Factor(settings, "clamp")),
        sharpness_(Factor(settings, "sharpness")),
        gate_(reader.Next()),
        up_(reader.Next()),
        down_(reader.Next()),
        gate_bias_(reader.Next().floats()),
        up_bias_(reader.Next().floats()),
        down_bias_(reader.Next().floats()) {}

  // Adds the chosen experts' outputs to `output`. Each array is [rows, width].
  void Add(const float* for_router, const float* input, float* output) {
    Route(for_router);
    // Experts run in batches: several at once to keep all threads busy when each has few tokens,
    // and not so many that their activations leave the processor's cache.
    for (int64_t first = 0, end; first < count_; first = end) {
      end = first + 1;
      while (end < count_ && starts_[end + 1] - starts_[first] <= kBatchPairs) ++end;
      if (starts_[end] > starts_[first]) AddBatch(first, end, input, output);
    }
  }

 private:
  static constexpr int64_t kBatchPairs = 128;

  // Fills `pairs_`, sorted by expert. Expert e has those from `starts_[e]` to `starts_[e + 1]`.
  void Route(const float* input) {
    const int64_t rows = block_.rows;
    const auto arrays = Scratch<Pair>({rows * count_, rows * count_});
    float *logits = arrays[0], *ranked = arrays[1];
    Multiply(block_.pool, {{input, rows, block_.width}}, {{router_.matrix, logits, count_}});
    std::vector<Pair> by_row(rows * per_token_);
    block_.EachRow(count_ * per_token_, [&](int64_t r) {
      router_.Choose(logits + r * count_, ranked + r * count_, r, &by_row[r * per_token_]);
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
  void AddBatch(int64_t first, int64_t end, const float* input, float* output) {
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
      const size_t job = inputs.size();
      inputs.push_back({x + at * width, rows, width});
      activations.push_back({gate + at * hidden, rows, hidden});
      into_hidden.push_back({gate_.ForExpert(e, count_), gate + at * hidden, hidden, false, job});
      into_hidden.push_back({up_.ForExpert(e, count_), up + at * hidden, hidden, false, job});
      out_of_hidden.push_back({down_.ForExpert(e, count_), y + at * width, width, false, job});
    }

    pool.ForEach(size, 8 * size * width, [&](int64_t p) {
      std::copy_n(input + pairs[p].row * width, width, x + p * width);
    });
    Multiply(pool, inputs, into_hidden);
    pool.ForEach(size, 16 * size * hidden, [&](int64_t p) {
      if (gate_bias_) {
        AddTo(gate + p * hidden, gate_bias_ + pairs[p].expert * hidden, hidden);
        AddTo(up + p * hidden, up_bias_ + pairs[p].expert * hidden, hidden);
      }
      if (clamp_) {
        ClampedGate(clamp_, sharpness_, gate + p * hidden, up + p * hidden, hidden);
      } else {
        Gate(activation_, gate + p * hidden, up + p * hidden, hidden);
      }
    });
    Multiply(pool, activations, out_of_hidden);
    // The work is split by column. A split by pair would race, since several pairs add to one token.
    const int64_t lines = (width + 15) / 16, parts = pool.threads();
    pool.ForEach(parts, 8 * size * width, [&](int64_t part) {
      const int64_t begin = lines * part / parts * 16;
      const int64_t stop = std::min(lines * (part + 1) / parts * 16, width);
      for (int64_t p = 0; p < size; ++p) {
        if (down_bias_) AddTo(y + p * width + begin, down_bias_ + pairs[p].expert * width + begin, stop - begin);
        float* sum = output + pairs[p].row * width;
        for (int64_t i = begin; i < stop; ++i) sum[i] += pairs[p].weight * y[p * width + i];
      }
    });
  }

  ResidualBlock& block_;
  const Router router_;
  const int64_t count_, per_token_, hidden_width_;
  const bool masks_skip_experts_;
  const Activation activation_;
  const float clamp_, sharpness_;  // a clamp of 0 is none
  const Weight gate_, up_, down_;
  const float *const gate_bias_, *const up_bias_, *const down_bias_;
  std::vector<Pair> pairs_;
  std::vector<int64_t> starts_;
};

// Multiplies each row of the block's output by a sigmoid gate.
inline void GateOutput(ResidualBlock& block, Weight gate) {
  float* logits = Scratch<Router>({block.rows})[0];
  Multiply(block.pool, {{block.normed, block.rows, block.width}}, {{gate, logits, 1}});
  block.EachRow(block.width / 4, [&](int64_t r) {
    const float factor = Sigmoid(logits[r]);
    for (int64_t i = r * block.width; i < (r + 1) * block.width; ++i) block.output[i] *= factor;
  });
}

// For experts beside an MLP, whose output the block holds: the router and the experts normalise the
// states for themselves, and the two outputs are normalised before they are added.
struct BranchNorms {
  const Weight router, experts, dense_output, experts_output;

  void AddExperts(ResidualBlock& block, Experts& routed) const {
    const int64_t width = block.width, size = block.rows * width;
    const auto arrays = Scratch<BranchNorms>({size, size, size});
    float *for_router = arrays[0], *x = arrays[1], *mixed = arrays[2];
    const float router_scale = 1 / std::sqrt(static_cast<float>(width));
    block.EachRow(2 * width, [&](int64_t r) {
      RmsNorm(block.State(r), router.floats(), width, block.eps, for_router + r * width);
      for (int64_t i = r * width; i < (r + 1) * width; ++i) for_router[i] *= router_scale;
      RmsNorm(block.State(r), experts.floats(), width, block.eps, x + r * width);
      std::fill_n(mixed + r * width, width, 0.0f);
    });
    routed.Add(for_router, x, mixed);
    block.EachRow(2 * width, [&](int64_t r) {
      float *dense = block.output + r * width, *sparse = mixed + r * width;
      RmsNorm(dense, dense_output.floats(), width, block.eps, dense);
      RmsNorm(sparse, experts_output.floats(), width, block.eps, sparse);
      AddTo(dense, sparse, width);
    });
  }
};

inline void RunExperts(ResidualBlock& block, WeightReader& reader, const ffi::Dictionary& settings) {
  Experts experts(block, reader, settings);
  const Weight shared_router = reader.Next();
  const BranchNorms norms{reader.Next(), reader.Next(), reader.Next(), reader.Next()};
  const GatedMlp shared(reader);
  const Linear parallel_adapter(reader, 1);
  if (const int64_t shared_width = Integer(settings, "shared_width")) {
    shared.Run(block, shared_width, Activation(Integer(settings, "activation")));
    if (shared_router.data) GateOutput(block, shared_router);
  } else {
    std::fill_n(block.output, block.rows * block.width, 0.0f);
  }
  if (norms.experts.data) {
    norms.AddExperts(block, experts);
  } else {
    experts.Add(block.normed, block.normed, block.output);
  }
  if (parallel_adapter.lora_a.data) {
    block.Project(parallel_adapter, block.normed, block.width, {{block.output, block.width}});
  }
}

}  // namespace tidar
