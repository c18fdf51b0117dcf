// Products with weight matrices. Decoding is bound by reading the weights, so each is read once for
// all the tokens of a step.
//
// Every sum runs over the inputs in order, so a row's result does not depend on the other rows.
#pragma once

#include <algorithm>
#include <vector>

#include "float_product.h"
#include "integer_product.h"
#include "thread_pool.h"

namespace tidar {

// Several products run as one job: query, key and value of one input, or several experts, each with
// an input of its own.
inline void Multiply(ThreadPool& pool, std::vector<Input> inputs, const std::vector<Product>& products) {
  static constexpr std::array kByFormat = {
      MultiplyFloats<kFloat32>, MultiplyFloats<kBfloat16>, MultiplyFloats<kFloat16>,
      MultiplyIntegers<Q8_0>,   MultiplyIntegers<Q4_0>,    MultiplyIntegers<Q5_0>,
      MultiplyIntegers<IQ4_NL>, MultiplyIntegers<MXFP4>,   MultiplyIntegers<Q2_K>,
      MultiplyIntegers<Q3_K>,   MultiplyIntegers<Q4_K>,    MultiplyIntegers<Q5_K>,
      MultiplyIntegers<Q6_K>,   MultiplyIntegers<IQ4_XS>};
  constexpr int64_t kTaskWidth = kTaskPanels * kPanelWidth;
  std::vector<int64_t> first_task = {0};  // of each product
  int64_t multiply_adds = 0;
  bool small_blocks = false, large_blocks = false;
  for (const Product& p : products) {
    first_task.push_back(first_task.back() + (p.outputs + kTaskWidth - 1) / kTaskWidth);
    multiply_adds += inputs[p.input].rows * inputs[p.input].width * p.outputs;
    if (p.matrix.format >= kQ8_0) (p.matrix.format >= kQ2_K ? large_blocks : small_blocks) = true;
  }
  if (small_blocks) QuantizeInputs<32>(pool, inputs);
  if (large_blocks) QuantizeInputs<256>(pool, inputs);
  pool.ForEach(first_task.back(), multiply_adds, [&](int64_t task) {
    const size_t i = std::upper_bound(first_task.begin(), first_task.end(), task) - first_task.begin() - 1;
    const Product& p = products[i];
    kByFormat[p.matrix.format](inputs[p.input], p, (task - first_task[i]) * kTaskPanels);
  });
}

}  // namespace tidar
