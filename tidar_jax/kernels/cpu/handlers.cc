// Binds the kernels to XLA's foreign function interface. The Python callers check the shapes.

#include "attention.h"
#include "matmul.h"
#include "pool.h"
#include "xla/ffi/api/ffi.h"

namespace tidar {
namespace {

namespace ffi = xla::ffi;
using FloatBuffer = ffi::Buffer<ffi::F32>;

Pool* pool = nullptr;

// Several weight matrices on one input, such as query, key and value, run as one job.
ffi::Error Project(FloatBuffer x, ffi::RemainingArgs matrices, ffi::RemainingRets results) {
  const int64_t inputs = x.dimensions().back(), rows = x.element_count() / inputs;
  std::vector<Product> products;
  std::vector<int64_t> first_task = {0};
  for (size_t i = 0; i < matrices.size(); ++i) {
    ffi::AnyBuffer weights = matrices.get<ffi::AnyBuffer>(i).value();
    ffi::Result<FloatBuffer> y = results.get<FloatBuffer>(i).value();
    products.push_back({x.typed_data(), weights.untyped_data(), y->typed_data(), rows, inputs,
                        y->dimensions().back(), weights.element_type() == ffi::U32});
    first_task.push_back(first_task.back() + weights.dimensions()[0] / kTaskPanels);
  }
  const int64_t tasks = first_task.back();
  pool->ForEach(tasks, tasks * kTaskPanels * kPanelWidth * inputs * rows, [&](int64_t task) {
    size_t i = 0;
    while (task >= first_task[i + 1]) ++i;
    auto multiply = products[i].bfloat16 ? MultiplyPanels<true> : MultiplyPanels<false>;
    multiply(products[i], (task - first_task[i]) * kTaskPanels);
  });
  return ffi::Error::Success();
}

ffi::Error Attend(FloatBuffer queries, FloatBuffer keys, FloatBuffer values,
                  ffi::Buffer<ffi::PRED> visible, ffi::Result<FloatBuffer> result) {
  const auto q = queries.dimensions(), k = keys.dimensions();
  const Attention a = {queries.typed_data(), keys.typed_data(), values.typed_data(),
                       visible.typed_data(), result->typed_data(), q[1], k[1], k[2], q[2] / k[2],
                       q[3]};
  pool->ForEach(q[0] * a.kv_heads * a.tokens, queries.element_count() * a.slots, [&](int64_t task) {
    AttendGroup(a, task / a.tokens / a.kv_heads, task / a.tokens % a.kv_heads, task % a.tokens);
  });
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    tidar_project, Project, ffi::Ffi::Bind().Arg<FloatBuffer>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_attend, Attend,
                              ffi::Ffi::Bind()
                                  .Arg<FloatBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Ret<FloatBuffer>());

extern "C" void tidar_start(int threads) {
  if (!pool) pool = new Pool(threads);
}

// An index into native.py's INSTRUCTION_SETS.
extern "C" int tidar_cpu_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") ? 2 : 1;
#else
  return 0;
#endif
}

#pragma GCC visibility pop

}  // namespace tidar
