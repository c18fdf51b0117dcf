// Products with weight matrices. Decoding is bound by reading the weights, so each is read once for
// all the tokens of a step.
//
// Every sum runs over the inputs in order, so a row's result does not depend on the other rows.
#pragma once

#include <algorithm>
#include <vector>

#include "float_product.h"
#include "integer_product.h"
#include "pool.h"

namespace tidar {

// Several products of one input, such as query, key and value, run as one job.
inline void Multiply(Pool& pool, Input in, const std::vector<Product>& products) {
  static constexpr std::array kByFormat = {
      MultiplyFloats<kFloat32>, MultiplyFloats<kBfloat16>, MultiplyFloats<kFloat16>,
      MultiplyIntegers<Q8_0>,   MultiplyIntegers<Q4_0>,    MultiplyIntegers<Q5_0>,
      MultiplyIntegers<Q4_K>,   MultiplyIntegers<Q5_K>,    MultiplyIntegers<Q6_K>};
  constexpr int64_t kTaskWidth = kTaskPanels * kPanelWidth;
  auto tasks_of = [](const Product& p) { return (p.outputs + kTaskWidth - 1) / kTaskWidth; };
  int64_t tasks = 0, multiply_adds = 0;
  for (const Product& p : products) {
    tasks += tasks_of(p);
    multiply_adds += in.rows * in.width * p.outputs;
    const Format format = p.matrix.format;
    if (format >= kQ8_0) format >= kQ4_K ? RoundInput<256>(pool, in) : RoundInput<32>(pool, in);
  }
  pool.ForEach(tasks, multiply_adds, [&](int64_t task) {
    const Product* p = products.data();
    for (; task >= tasks_of(*p); ++p) task -= tasks_of(*p);
    kByFormat[p->matrix.format](in, *p, task * kTaskPanels);
  });
}

}  // namespace tidar
