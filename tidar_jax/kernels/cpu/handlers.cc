// Binds the kernels to XLA's foreign function interface. The Python callers check the shapes.

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "layer.h"
#include "xla/ffi/api/ffi.h"

namespace tidar {
namespace {

namespace ffi = xla::ffi;
using FloatBuffer = ffi::Buffer<ffi::F32>;
using IntBuffer = ffi::Buffer<ffi::S32>;

Pool* pool = nullptr;

using Formats = ffi::Span<const int32_t>;

// Hands out weights in order. A format below 0 stands for one that the model lacks, and a quantised
// matrix takes two buffers.
struct WeightReader {
  Formats formats;
  ffi::RemainingArgs buffers;
  size_t weights_read = 0, buffers_read = 0;

  const void* Data() { return buffers.get<ffi::AnyBuffer>(buffers_read++).value().untyped_data(); }

  Weight Next() {
    const int32_t format = formats[weights_read++];
    if (format < 0) return {};
    return {Data(), Format(format), format >= kQ8_0 ? static_cast<const Half*>(Data()) : nullptr};
  }
};

// Only the first `count` rows of each result are written.
ffi::Error Project(FloatBuffer x, IntBuffer count, ffi::RemainingArgs matrices,
                   ffi::RemainingRets results, Formats formats) {
  const int64_t inputs = x.dimensions().back();
  const int64_t rows = std::min<int64_t>(x.element_count() / inputs, *count.typed_data());
  if (rows <= 0) return ffi::Error::Success();
  WeightReader reader{formats, matrices};
  std::vector<Product> products;
  for (size_t i = 0; i < results.size(); ++i) {
    ffi::Result<FloatBuffer> y = results.get<FloatBuffer>(i).value();
    products.push_back({reader.Next(), y->typed_data(), y->dimensions().back()});
  }
  Multiply(*pool, {x.typed_data(), rows, inputs}, products);
  return ffi::Error::Success();
}

ffi::Error Norm(FloatBuffer x, FloatBuffer scale, ffi::Result<FloatBuffer> y, float eps) {
  const size_t width = scale.element_count();
  for (size_t at = 0; at < x.element_count(); at += width) {
    RmsNorm(x.typed_data() + at, scale.typed_data(), width, eps, y->typed_data() + at);
  }
  return ffi::Error::Success();
}

// The results share their memory with the first three arguments. The weights are in the order of
// layer.py's WEIGHTS.
ffi::Error Layer(FloatBuffer, ffi::AnyBuffer, ffi::AnyBuffer, FloatBuffer rotation,
                 ffi::Buffer<ffi::PRED> attention_mask, IntBuffer segment, IntBuffer index, IntBuffer position,
                 IntBuffer tables, IntBuffer length, ffi::RemainingArgs weights,
                 ffi::Result<FloatBuffer> x, ffi::Result<ffi::AnyBuffer> keys,
                 ffi::Result<ffi::AnyBuffer> values, Formats formats, int64_t layer, int64_t heads,
                 int64_t head_dim, int64_t window, int64_t activation, int64_t mlp_width,
                 int64_t rank, int64_t real_len, float eps) {
  WeightReader reader{formats, weights};
  LayerWeights w;
  for (Weight* vector : {&w.attention_norm, &w.mlp_norm, &w.query_norm, &w.key_norm,
                         &w.attention_output_norm, &w.mlp_output_norm, &w.query_scale}) {
    *vector = reader.Next();
  }
  for (Weight& factor : w.into_rank) factor = reader.Next();
  for (Projection& p : w.projections) p = {reader.Next(), reader.Next(), reader.Next()};

  const auto cache = keys->dimensions();  // layers, pages, page size, KV heads * head_dim
  const Pass pass({segment.typed_data(), index.typed_data(), position.typed_data(), attention_mask.typed_data(),
                   tables.typed_data(), length.typed_data(), static_cast<int64_t>(segment.element_count()),
                   attention_mask.dimensions()[1], real_len, tables.dimensions()[1], cache[1]});
  const Spec spec = {x->dimensions().back(), heads, cache[3] / head_dim, head_dim, mlp_width, rank,
                     rotation.dimensions().back(), window, Activation(activation), eps};
  DecoderLayer decoder{*pool, spec, pass, rotation.typed_data(), w};
  void *k = keys->untyped_data(), *v = values->untyped_data();
  const int64_t start = layer * cache[1] * cache[2] * cache[3];
  if (keys->element_type() == ffi::F32) {
    decoder.Run(x->typed_data(), static_cast<float*>(k) + start, static_cast<float*>(v) + start);
  } else {
    decoder.Run(x->typed_data(), static_cast<Half*>(k) + start, static_cast<Half*>(v) + start);
  }
  return ffi::Error::Success();
}

// Writes nothing, so the system lends a page of its results only when that is first written.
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_layer, Layer,
                              ffi::Ffi::Bind()
                                  .Arg<FloatBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Arg<IntBuffer>()
                                  .Arg<IntBuffer>()
                                  .Arg<IntBuffer>()
                                  .Arg<IntBuffer>()
                                  .Arg<IntBuffer>()
                                  .RemainingArgs()
                                  .Ret<FloatBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<Formats>("formats")
                                  .Attr<int64_t>("layer")
                                  .Attr<int64_t>("heads")
                                  .Attr<int64_t>("head_dim")
                                  .Attr<int64_t>("window")
                                  .Attr<int64_t>("activation")
                                  .Attr<int64_t>("mlp_width")
                                  .Attr<int64_t>("rank")
                                  .Attr<int64_t>("real_len")
                                  .Attr<float>("eps"));

extern "C" void tidar_start(int threads) {
  if (!pool) pool = new Pool(threads);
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
