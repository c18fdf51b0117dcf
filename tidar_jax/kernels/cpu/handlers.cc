// Binds the kernels to XLA's foreign function interface. The Python callers check the shapes.

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "parts/attention.h"
#include "parts/experts.h"
#include "parts/mlp.h"
#include "parts/recurrent.h"

namespace tidar {
namespace {

ThreadPool* pool = nullptr;

// Only the first `count` rows of each result are written.
ffi::Error Project(FloatBuffer x, IntBuffer count, ffi::RemainingArgs matrices,
                   ffi::RemainingRets results, Formats formats) {
  const int64_t inputs = x.dimensions().back();
  const int64_t rows = std::min<int64_t>(x.element_count() / inputs, *count.typed_data());
  if (rows <= 0) return ffi::Error::Success();
  WeightReader reader(formats, matrices);
  std::vector<Product> products;
  for (size_t i = 0; i < results.size(); ++i) {
    ffi::Result<FloatBuffer> y = results.get<FloatBuffer>(i).value();
    products.push_back({reader.Next(), y->typed_data(), y->dimensions().back()});
  }
  Multiply(*pool, {{x.typed_data(), rows, inputs}}, products);
  return ffi::Error::Success();
}

ffi::Error Norm(FloatBuffer x, FloatBuffer scale, ffi::Result<FloatBuffer> y, float eps) {
  const size_t width = scale.element_count();
  for (size_t at = 0; at < x.element_count(); at += width) {
    RmsNorm(x.typed_data() + at, scale.typed_data(), width, eps, y->typed_data() + at);
  }
  return ffi::Error::Success();
}

// The index of each row's highest score, and the first one in a tie. Rows past `count` get 0.
ffi::Error Argmax(FloatBuffer scores, IntBuffer count, ffi::Result<IntBuffer> best) {
  const int64_t size = scores.dimensions().back();
  std::fill_n(best->typed_data(), best->element_count(), 0);
  for (int64_t row = 0; row < std::min<int64_t>(best->element_count(), *count.typed_data()); ++row) {
    const float* x = scores.typed_data() + row * size;
    VecF32 tops = VecF32{} - INFINITY;
    int64_t i = 0;
    for (; i + kLanesOf<VecF32> <= size; i += kLanesOf<VecF32>) tops = Max(Load<VecF32>(x + i), tops);
    float top = -INFINITY;
    for (int k = 0; k < kLanesOf<VecF32>; ++k) top = std::max(top, +tops[k]);
    for (; i < size; ++i) top = std::max(top, x[i]);
    best->typed_data()[row] = (std::find(x, x + size, top) - x) % size;  // 0 if all are NaN
  }
  return ffi::Error::Success();
}

// In the kernels of a layer's parts, result i aliases argument i, and is updated
// in place. model/parts/kernel_call.py gives the order of the arguments.

ffi::Error AttentionBlock(FloatBuffer, ffi::AnyBuffer, ffi::AnyBuffer, IntBuffer segment, IntBuffer index,
                          FloatBuffer rotation, ffi::Buffer<ffi::PRED> attention_mask,
                          IntBuffer position, IntBuffer tables, IntBuffer length,
                          ffi::RemainingArgs weights, ffi::Result<FloatBuffer> states,
                          ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values,
                          ffi::RemainingRets shared_results, ffi::Dictionary settings) {
  const auto cache = keys->dimensions();  // layers, pages, page size, a token's elements
  const Pass pass({segment.typed_data(), index.typed_data(), position.typed_data(),
                   attention_mask.typed_data(), tables.typed_data(), length.typed_data(),
                   static_cast<int64_t>(segment.element_count()), attention_mask.dimensions()[1],
                   Integer(settings, "real_len"), tables.dimensions()[1], cache[1]});
  if (pass.entry.empty()) return ffi::Error::Success();
  WeightReader reader(settings.get<Formats>("formats").value(), weights);
  ResidualBlock block(*pool, *states, index, pass.entry, reader, settings);
  const int64_t start = Integer(settings, "layer") * cache[1] * cache[2] * cache[3];
  std::array<float*, 2> shared = {};
  for (size_t i = 0; i < shared_results.size(); ++i) {
    shared[i] = shared_results.get<FloatBuffer>(i).value()->typed_data();
  }
  auto run = [&](auto number) {
    auto *k = static_cast<decltype(number)*>(keys->untyped_data()) + start;
    auto *v = static_cast<decltype(number)*>(values->untyped_data()) + start;
    RunAttention(block, reader, settings, pass, rotation, k, v, cache[3], shared);
  };
  const auto type = keys->element_type();
  type == ffi::F32 ? run(float{}) : type == ffi::S8 ? run(int8_t{}) : run(Half{});
  block.AddOutput();
  return ffi::Error::Success();
}

ffi::Error RecurrentBlock(FloatBuffer, FloatBuffer, FloatBuffer, IntBuffer segment, IntBuffer index, IntBuffer walk,
                          ffi::RemainingArgs weights, ffi::Result<FloatBuffer> states,
                          ffi::Result<FloatBuffer> tails, ffi::Result<FloatBuffer> matrices,
                          ffi::Result<FloatBuffer> inputs, ffi::Dictionary settings) {
  const std::vector<int32_t> entries = EntriesInUse(segment);
  if (entries.empty()) return ffi::Error::Success();
  WeightReader reader(settings.get<Formats>("formats").value(), weights);
  ResidualBlock block(*pool, *states, index, entries, reader, settings);
  Recurrence recurrence(*pool, settings, reader, walk, *tails, *matrices);
  RunRecurrent(block, reader, recurrence, entries, inputs->typed_data());
  block.AddOutput();
  return ffi::Error::Success();
}

// Applies accepted drafts to a recurrent layer's states.
ffi::Error Advance(FloatBuffer, FloatBuffer, IntBuffer walk, FloatBuffer inputs, ffi::RemainingArgs weights,
                   ffi::Result<FloatBuffer> tails, ffi::Result<FloatBuffer> matrices, ffi::Dictionary settings) {
  WeightReader reader(settings.get<Formats>("formats").value(), weights);
  Recurrence(*pool, settings, reader, walk, *tails, *matrices).Advance(inputs.typed_data());
  return ffi::Error::Success();
}

template <void (*Run)(ResidualBlock&, WeightReader&, const ffi::Dictionary&)>
ffi::Error FeedForwardBlock(FloatBuffer, IntBuffer segment, IntBuffer index, ffi::RemainingArgs weights,
                            ffi::Result<FloatBuffer> states, ffi::Dictionary settings) {
  const std::vector<int32_t> entries = EntriesInUse(segment);
  if (entries.empty()) return ffi::Error::Success();
  WeightReader reader(settings.get<Formats>("formats").value(), weights);
  ResidualBlock block(*pool, *states, index, entries, reader, settings);
  Run(block, reader, settings);
  block.AddOutput();
  return ffi::Error::Success();
}

auto BindFeedForward() {
  return ffi::Ffi::Bind()
      .Arg<FloatBuffer>()
      .Arg<IntBuffer>()
      .Arg<IntBuffer>()
      .RemainingArgs()
      .Ret<FloatBuffer>()
      .Attrs();
}

// Writes nothing, so the operating system allocates each page of its results at the first write.
ffi::Error Allocate(ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_allocate, Allocate, ffi::Ffi::Bind().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_project, Project,
                              ffi::Ffi::Bind()
                                  .Arg<FloatBuffer>()
                                  .Arg<IntBuffer>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Formats>("formats"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    tidar_norm, Norm,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<FloatBuffer>().Ret<FloatBuffer>().Attr<float>("eps"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_argmax, Argmax,
                              ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<IntBuffer>().Ret<IntBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_attention, AttentionBlock,
                              ffi::Ffi::Bind()
                                  .Arg<FloatBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<IntBuffer>()
                                  .Arg<IntBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Arg<IntBuffer>()
                                  .Arg<IntBuffer>()
                                  .Arg<IntBuffer>()
                                  .RemainingArgs()
                                  .Ret<FloatBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .RemainingRets()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_recurrent, RecurrentBlock,
                              ffi::Ffi::Bind()
                                  .Arg<FloatBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<IntBuffer>()
                                  .Arg<IntBuffer>()
                                  .Arg<IntBuffer>()
                                  .RemainingArgs()
                                  .Ret<FloatBuffer>()
                                  .Ret<FloatBuffer>()
                                  .Ret<FloatBuffer>()
                                  .Ret<FloatBuffer>()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_advance, Advance,
                              ffi::Ffi::Bind()
                                  .Arg<FloatBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<IntBuffer>()
                                  .Arg<FloatBuffer>()
                                  .RemainingArgs()
                                  .Ret<FloatBuffer>()
                                  .Ret<FloatBuffer>()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_mlp, FeedForwardBlock<RunMlp>, BindFeedForward());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_experts, FeedForwardBlock<RunExperts>, BindFeedForward());

extern "C" void tidar_start(int threads) {
  if (!pool) pool = new ThreadPool(threads);
}

// Bit i says whether this processor runs the i-th of native.py's INSTRUCTION_SETS.
extern "C" int tidar_instruction_sets() {
#if defined(__x86_64__)
  unsigned a = 0, b, c = 0, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
  const bool vnni256 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  const bool vnni512 = avx512 && __builtin_cpu_supports("avx512vnni");
  return 1 | avx2 << 2 | (avx2 && vnni256) << 3 | avx512 << 4 | vnni512 << 5;
#elif defined(__aarch64__) && defined(__linux__)
  return 1 | bool(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) << 1;
#else
  return 1;  // on Apple's processors, the portable build has the dot product
#endif
}

#pragma GCC visibility pop

}  // namespace tidar
