// Reads the arguments that XLA's foreign function interface hands to a kernel.
#pragma once

#include "product.h"
#include "xla/ffi/api/ffi.h"

namespace tidar {

namespace ffi = xla::ffi;
using FloatBuffer = ffi::Buffer<ffi::F32>;
using IntBuffer = ffi::Buffer<ffi::S32>;
using Formats = ffi::Span<const int32_t>;

// Hands out weights in the order of packing.py's `kernel_arguments`. A format below 0 stands for a
// weight that the model lacks, and a quantised matrix takes two buffers.
class WeightReader {
 public:
  WeightReader(Formats formats, ffi::RemainingArgs buffers) : formats_(formats), buffers_(buffers) {}

  Weight Next() {
    const int32_t format = formats_[weights_read_++];
    if (format < 0) return {};
    const ffi::AnyBuffer data = NextBuffer();
    Weight weight{data.untyped_data(), Format(format)};
    weight.bytes = data.size_bytes();
    if (format >= kQ8_0) {
      const ffi::AnyBuffer scales = NextBuffer();
      weight.scales = static_cast<const char*>(scales.untyped_data());
      weight.scale_bytes = scales.size_bytes();
    }
    return weight;
  }

 private:
  ffi::AnyBuffer NextBuffer() { return buffers_.get<ffi::AnyBuffer>(buffers_read_++).value(); }

  Formats formats_;
  ffi::RemainingArgs buffers_;
  size_t weights_read_ = 0, buffers_read_ = 0;
};

inline int64_t Integer(const ffi::Dictionary& settings, std::string_view name) {
  return settings.get<int64_t>(name).value();
}

inline float Factor(const ffi::Dictionary& settings, std::string_view name) {
  return settings.get<float>(name).value();
}

}  // namespace tidar
