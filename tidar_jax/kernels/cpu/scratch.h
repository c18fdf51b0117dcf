// Memory that a kernel reuses from call to call.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace tidar {

// Thread-local float arrays of these sizes, valid until the next call with the same tag type. Each
// starts a cache line, so that no two threads write to one line.
template <typename Tag, size_t Count>
std::array<float*, Count> Scratch(const int64_t (&sizes)[Count]) {
  struct alignas(64) Line {
    float floats[16];
  };
  thread_local std::vector<Line> lines;
  size_t starts[Count + 1] = {};
  for (size_t i = 0; i < Count; ++i) starts[i + 1] = starts[i] + sizes[i] / 16 + 1;
  lines.resize(std::max(lines.size(), starts[Count]));
  std::array<float*, Count> arrays;
  for (size_t i = 0; i < Count; ++i) arrays[i] = reinterpret_cast<float*>(&lines[starts[i]]);
  return arrays;
}

}  // namespace tidar
