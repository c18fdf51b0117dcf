// Chooses a token's experts. Its reference implementation is `_route` in model/parts/experts.py.
#pragma once

#include "block.h"

namespace tidar {

struct Pair {
  int32_t row, expert;
  float weight;
};

inline float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

class Router {
 public:
  Router(WeightReader& reader, const ffi::Dictionary& settings)
      : matrix(reader.Next()),
        count(Integer(settings, "count")),
        per_token(Integer(settings, "per_token")),
        bias_(reader.Next().floats()),
        selection_bias_(reader.Next().floats()),
        expert_scale_(reader.Next().floats()),
        normalize_(Integer(settings, "normalize")),
        sigmoid_(Integer(settings, "sigmoid")),
        routed_scale_(Factor(settings, "routed_scale")) {}

  const Weight matrix;
  const int64_t count, per_token;

  // Writes one token's `per_token` best experts. A tie goes to the lower number. It overwrites
  // `logits`, and `ranked` is scratch of the same size.
  void Choose(float* logits, float* ranked, int32_t row, Pair* pairs) const {
    for (int64_t e = 0; bias_ && e < count; ++e) logits[e] += bias_[e];
    const float top = *std::max_element(logits, logits + count);
    auto score = [&](float logit) { return sigmoid_ ? Sigmoid(logit) : std::exp(logit - top); };
    if (selection_bias_) {
      float total = sigmoid_;
      for (int64_t e = 0; !sigmoid_ && e < count; ++e) total += score(logits[e]);
      for (int64_t e = 0; e < count; ++e) ranked[e] = score(logits[e]) / total + selection_bias_[e];
    } else {
      ranked = logits;
    }
    float total = 0;
    for (int64_t k = 0; k < per_token; ++k) {
      const int32_t best = std::max_element(ranked, ranked + count) - ranked;
      pairs[k] = {row, best, score(logits[best])};
      total += pairs[k].weight;
      ranked[best] = logits[best] = -INFINITY;
    }
    if (sigmoid_) total = normalize_ ? total + kSigmoidEps : 1;
    for (int64_t e = 0; !sigmoid_ && !normalize_ && e < count; ++e) total += score(logits[e]);
    for (int64_t k = 0; k < per_token; ++k) {
      pairs[k].weight = pairs[k].weight / total * routed_scale_;
      if (expert_scale_) pairs[k].weight *= expert_scale_[pairs[k].expert];
    }
  }

 private:
  static constexpr float kSigmoidEps = 1e-6f;

  const float *const bias_, *const selection_bias_, *const expert_scale_;
  const bool normalize_, sigmoid_;
  const float routed_scale_;
};

}  // namespace tidar
