// The product with quantised weights. Each quad of weights is unpacked once for a tile of tokens,
// and a block's sums stay exact integers until its end.
#pragma once

#include <array>
#include <utility>

#include "blocks.h"
#include "quantized_input.h"

namespace tidar {

#if defined(__AVX512F__)
constexpr int kIntegerRows = 8;
#elif defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
constexpr int kIntegerRows = 6;  // registers: two for each row, and four for unpacking
#else
constexpr int kIntegerRows = 2;
#endif
// Far enough to cover the memory's latency while several tokens' arithmetic holds up the requests, and
// well within the first-level cache.
constexpr int kPrefetchBytes = kLanesOf<VecF32> == 16 ? 12288 : 8192;

inline VecF32 ToFloats(VecI32 v) { return __builtin_convertvector(v, VecF32); }

// Signed bytes 0 and 2 of each word, or 1 and 3.
inline VecI16 BytePairs(VecU32 word, int odd) { return (VecI16)(odd ? word : word << 8) >> 8; }

// Adds `sub_scale` times the dot products over some quads, for each token.
template <int Quads, int RowBytes, int Rows, typename Unpack>
inline void AddQuads(VecI32 (&int_sums)[Rows], const int8_t* x, Accumulator sub_scale, Unpack codes_of) {
  Accumulator partial[Rows] = {};
#pragma GCC unroll 8
  for (int quad = 0; quad < Quads; ++quad) {
    const VecU32 codes = codes_of(quad);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      partial[r] = AddProducts(partial[r], codes, Broadcast(x + r * RowBytes + 4 * quad));
      KeepInRegister(partial[r]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) int_sums[r] += Times(partial[r], sub_scale), KeepInRegister(int_sums[r]);
}

template <typename F, int Rows>
inline void AddBlock(VecF32 (&sums)[Rows], Block b, const QuantizedBlock<F::kSize>* x,
                     const char*& ahead, int64_t stride) {
  // Codes that are too wide for this processor go as two planes of nibbles.
  constexpr int kPlanes = F::kBits > kWidestCode ? 2 : 1;
  constexpr int kSectionQuads = F::kSize / 4 / F::kSections, kSubBlockQuads = F::kSize / 4 / F::kSubBlocks;
  constexpr int kQuads = std::min(MaxAccumulations(F::kBits / kPlanes), kSubBlockQuads);
  constexpr int kStoredBits = 32 * F::kWords / F::kSize;
  constexpr int kLines = kStoredBits * kQuads * kLanesOf<VecF32> / (8 * kPanelWidth) + 1;
  Accumulator sub_scales[F::kSubBlocks] = {SubScale(VecI16{} + 1, 0)};
  if constexpr (F::kSubBlocks > 1) {
#pragma GCC unroll 16
    for (int i = 0; i < F::kSubBlocks; ++i) {
      sub_scales[i] = SubScale(BytePairs(F::SubScales(b, i / 4), i % 2), i / 2 % 2);
    }
  }

  VecI32 int_sums[Rows] = {};
#pragma GCC unroll 1
  for (size_t section = 0; section < F::kSections; ++section) {
    const int8_t* bytes = x->codes + 4 * F::QuadIndex(section, 0);
    const Accumulator* section_scales = sub_scales + F::QuadIndex(section, 0) / kSubBlockQuads;
#pragma GCC unroll 16
    for (int quad = 0; quad < kSectionQuads; quad += kQuads) {
      for (int line = 0; line < kLines; ++line) __builtin_prefetch(ahead + 64 * line);
      ahead += stride * kQuads >> 8;
      OptimizationBarrier(bytes), OptimizationBarrier(b.words);
      const Accumulator sub_scale = section_scales[F::QuadIndex(0, quad) / kSubBlockQuads];
#pragma GCC unroll 2
      for (int plane = 0; plane < kPlanes; ++plane) {
        AddQuads<kQuads, sizeof *x>(int_sums, bytes + 4 * F::QuadIndex(0, quad), sub_scale << 4 * plane,
                        [&](int next) {
          const VecU32 codes = F::Codes(b, section, quad + next);
          return kPlanes == 1 ? codes : codes >> 4 * plane & 15 * kEachByte;
        });
      }
    }
  }

  if constexpr (F::kSubBlocks == 1) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      sums[r] += ToFloats(int_sums[r] - x[r].total * F::kZero) * (F::Scale(b) * x[r].scale);
    }
  } else {
    VecI16 minimums[F::kSubBlocks / 2];
#pragma GCC unroll 8
    for (int i = 0; i < F::kSubBlocks / 2; ++i) minimums[i] = BytePairs(F::Minimums(b, i / 2), i % 2);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      VecI32 min_correction = {};
#pragma GCC unroll 8
      for (int i = 0; i < F::kSubBlocks / 2; ++i) {
        min_correction += PairDot(minimums[i], (VecI16)Broadcast(x[r].sums[F::kSubBlocks == 8] + 2 * i));
      }
      sums[r] += ToFloats(int_sums[r]) * (F::Scale(b) * x[r].scale);
      sums[r] -= ToFloats(min_correction) * (F::MinimumScale(b) * x[r].scale);
    }
  }
}

template <typename F>
constexpr int64_t kBlockBytes = F::kWords * kPanelWidth * sizeof(uint32_t);

// A tile prefetches from `ahead` bytes past its panel's start, one byte for every `tiles` that it
// reads. `stride` is that rate in bytes per quad, as a fixed-point number with 8 fractional bits.
template <typename F, int Rows>
__attribute__((flatten)) void MultiplyIntegerTile(const Input& in, const Product& p, int64_t row,
                                                  int64_t panel, int64_t ahead, int64_t tiles) {
  constexpr int kParts = kPanelWidth / kLanesOf<VecF32>;
  const int64_t blocks = in.width / F::kSize;
  const int64_t stride = (kBlockBytes<F> << 8) / (F::kSize / 4 * kParts * tiles);
  const char* words = static_cast<const char*>(p.matrix.data) + panel * blocks * kBlockBytes<F>;
  const auto* scales = reinterpret_cast<const typename F::StoredScale*>(p.matrix.scales) +
                       panel * blocks * F::kScales * kPanelWidth;
  const auto* x = static_cast<const QuantizedBlock<F::kSize>*>(in.quantized[F::kSize > 32]) + row;

  for (int r = 0; r < Rows; ++r) __builtin_prefetch(p.y + (row + r) * p.outputs + panel * kPanelWidth, 1);
  VecF32 sums[kParts][Rows] = {};
  for (int64_t block = 0; block < blocks; ++block, x += in.rows) {
    const char* next = words + ahead + block * (kBlockBytes<F> / tiles);
    const auto* block_words = reinterpret_cast<const uint32_t*>(words + block * kBlockBytes<F>);
    const auto* block_scales = scales + block * F::kScales * kPanelWidth;
    __builtin_prefetch(block_scales + 48 * kPanelWidth);
#pragma GCC unroll 1
    for (int part = 0; part < kParts; ++part) {
      const int lane = part * kLanesOf<VecF32>;
      AddBlock<F>(sums[part], {block_words + lane, block_scales + lane}, x, next, stride);
    }
  }
  for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
#pragma GCC unroll 1
    for (int r = 0; r < Rows; ++r) {
      const float* row_sums = reinterpret_cast<const float*>(&sums[lane / kLanesOf<VecF32>][r]);
      p.Write(row + r, panel * kPanelWidth + lane, row_sums + lane % kLanesOf<VecF32>);
    }
  }
}

template <typename F, int... Height>
constexpr auto IntegerTiles(std::integer_sequence<int, Height...>) {
  return std::array{&MultiplyIntegerTile<F, Height + 1>...};
}

// All rows against a pair of panels, in tiles of nearly equal height.
template <typename F>
void MultiplyIntegers(const Input& in, const Product& p, int64_t first_panel) {
  static constexpr auto kByHeight = IntegerTiles<F>(std::make_integer_sequence<int, kIntegerRows>());
  const int64_t tiles = (in.rows + kIntegerRows - 1) / kIntegerRows;
  const int64_t panel_bytes = in.width / F::kSize * kBlockBytes<F>;
  for (int64_t panel = first_panel; panel < first_panel + kTaskPanels; ++panel) {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      // The tiles share the prefetching of the next panel, so that loads overlap the arithmetic.
      const int64_t ahead = tiles == 1 ? kPrefetchBytes : panel_bytes + panel_bytes * tile / tiles;
      const int64_t begin = in.rows * tile / tiles, end = in.rows * (tile + 1) / tiles;
      kByHeight[end - begin - 1](in, p, begin, panel, ahead, tiles);
    }
  }
}

}  // namespace tidar
