// Binds the kernels to XLA's foreign function interface. The Python callers check the shapes.

#include "layer.h"
#include "xla/ffi/api/ffi.h"

namespace tidar {
namespace {

namespace ffi = xla::ffi;
using FloatBuffer = ffi::Buffer<ffi::F32>;

Pool* pool = nullptr;

Format FormatOf(const ffi::AnyBuffer& panels) {
  const auto type = panels.element_type();
  return type == ffi::U32 ? kBfloat16 : type == ffi::S32 ? kInt8 : kFloat32;
}

ffi::Error Project(FloatBuffer x, ffi::RemainingArgs matrices, ffi::RemainingRets results) {
  const int64_t inputs = x.dimensions().back(), rows = x.element_count() / inputs;
  std::vector<Product> products;
  for (size_t i = 0; i < matrices.size(); ++i) {
    ffi::AnyBuffer weights = matrices.get<ffi::AnyBuffer>(i).value();
    ffi::Result<FloatBuffer> y = results.get<FloatBuffer>(i).value();
    products.push_back({x.typed_data(), weights.untyped_data(), y->typed_data(), rows, inputs,
                        y->dimensions().back(), FormatOf(weights)});
  }
  Multiply(*pool, products);
  return ffi::Error::Success();
}

// The results share their memory with the first three arguments. `weights` has those that are
// `present`, in the order of layer.py's WEIGHTS.
ffi::Error Layer(FloatBuffer, FloatBuffer, FloatBuffer, FloatBuffer rotation,
                 ffi::Buffer<ffi::PRED> visible, ffi::Buffer<ffi::S32> length,
                 ffi::RemainingArgs weights, ffi::Result<FloatBuffer> x,
                 ffi::Result<FloatBuffer> keys, ffi::Result<FloatBuffer> values, int64_t present,
                 int64_t heads, int64_t mlp_width, int64_t rank, int64_t clean_len, float eps) {
  size_t taken = 0;
  auto next = [&]() -> Weight {
    const bool given = present & 1;
    present >>= 1;
    if (!given) return {};
    const ffi::AnyBuffer buffer = weights.get<ffi::AnyBuffer>(taken++).value();
    return {buffer.untyped_data(), FormatOf(buffer)};
  };
  LayerWeights w;
  for (Weight* norm : {&w.attention_norm, &w.mlp_norm, &w.query_norm, &w.key_norm}) *norm = next();
  for (Weight& factor : w.into_rank) factor = next();
  for (Projection& p : w.projections) p = {next(), next(), next()};

  const auto in = x->dimensions(), cache = keys->dimensions();
  const Pass pass = {in[0], in[1], clean_len, rotation.typed_data(), visible.typed_data(),
                     length.typed_data()};
  const Sizes sizes = {in[2], heads, cache[2], cache[3], mlp_width, rank, cache[1], eps};
  DecoderLayer{*pool, sizes, pass, w}.Run(x->typed_data(), keys->typed_data(), values->typed_data());
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    tidar_project, Project, ffi::Ffi::Bind().Arg<FloatBuffer>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tidar_layer, Layer,
                              ffi::Ffi::Bind()
                                  .Arg<FloatBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .RemainingArgs()
                                  .Ret<FloatBuffer>()
                                  .Ret<FloatBuffer>()
                                  .Ret<FloatBuffer>()
                                  .Attr<int64_t>("present")
                                  .Attr<int64_t>("heads")
                                  .Attr<int64_t>("mlp_width")
                                  .Attr<int64_t>("rank")
                                  .Attr<int64_t>("clean_len")
                                  .Attr<float>("eps"));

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
