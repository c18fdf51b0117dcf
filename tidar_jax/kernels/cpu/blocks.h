// GGUF's block formats. quantized.py describes them, and is their reference implementation. Each
// SIMD lane computes one output. A quad is four neighbouring inputs, which share a 32-bit word.
#pragma once

#include "dot.h"
#include "product.h"

namespace tidar {

constexpr uint32_t kEachByte = 0x01010101;

// The same quantisation block of several output rows, one row per SIMD lane.
struct Block {
  const uint32_t* words;  // [words, 16]
  const Half* scales;     // [scales, 16]

  VecU32 Word(size_t index) const { return Load<VecU32>(words + index * kPanelWidth); }
  VecF32 Scale(int index) const { return LoadFloats<VecF32>(scales + index * kPanelWidth); }
  // From each byte of a word, `count` bits that begin at `first`, moved to begin at `to`.
  VecU32 Field(size_t index, int first, int count, int to = 0) const {
    const VecU32 moved = first >= to ? Word(index) >> (first - to) : Word(index) << (to - first);
    return moved & kEachByte * (((1 << count) - 1) << to);
  }
};

// A block is read in sections, whose quads all unpack alike. `QuadIndex` returns a quad's index
// within the block, and `Codes` its unsigned codes.
template <int CodeBits>
struct Symmetric {
  static constexpr int kBits = CodeBits, kWords = kBits, kScales = 1;
  static constexpr int kSize = 32, kSections = 1, kSubBlocks = 1;

  static constexpr size_t QuadIndex(size_t, int quad) { return quad; }
  static VecU32 Codes(const Block& b, size_t, int quad) {
    if constexpr (kBits == 8) return b.Word(quad) ^ 128 * kEachByte;
    const VecU32 low = b.Field(kBits - 4 + quad % 4, quad / 4 * 4, 4);
    if constexpr (kBits == 4) return low;
    // The product spreads four neighbouring bits over four bytes.
    return low | ((b.Word(0) >> 4 * quad & 15) * 0x02040810 & 16 * kEachByte);
  }
};

template <int CodeBits>
struct WithMinimum {
  static constexpr int kBits = CodeBits, kWords = 3 + 8 * kBits, kScales = 2;
  static constexpr int kSize = 256, kSections = 4, kSubBlocks = 8;

  static constexpr size_t QuadIndex(size_t section, int quad) { return 16 * section + quad; }
  static VecU32 Codes(const Block& b, size_t section, int quad) {
    const VecU32 low = b.Field(kWords - 32 + 8 * section + quad % 8, quad / 8 * 4, 4);
    if constexpr (kBits == 4) return low;
    return low | (b.Word(3 + quad % 8) >> (2 * section + quad / 8) & kEachByte) << 4;
  }
  // Four sub-block scales or minimums, a byte each.
  static VecU32 SixBits(const Block& b, int word, int which) {
    return word ? b.Field(2, 4 * which, 4) | b.Field(which, 6, 2, 4) : b.Field(which, 0, 6);
  }
  static VecU32 SubScales(const Block& b, int word) { return SixBits(b, word, 0); }
  static VecU32 Minimums(const Block& b, int word) { return SixBits(b, word, 1); }
  static VecF32 MinimumScale(const Block& b) { return b.Scale(1); }
};

struct Q6_K {
  static constexpr int kBits = 6, kWords = 52, kScales = 1;
  static constexpr int kSize = 256, kSections = 4, kSubBlocks = 16;

  static constexpr size_t QuadIndex(size_t section, int quad) {
    return section / 2 * 32 + section % 2 * 4 + quad / 4 * 8 + quad % 4;
  }
  static VecU32 Codes(const Block& b, size_t section, int quad) {
    const size_t half = section / 2, word = section % 2 * 4 + quad % 4;
    return b.Field(16 * half + quad / 4 % 2 * 8 + word, quad / 8 * 4, 4) |
           b.Field(32 + 8 * half + word, quad / 4 * 2, 2, 4);
  }
  static VecU32 SubScales(const Block& b, int word) { return b.Word(48 + word); }
  static VecU32 Minimums(const Block& b, int word) { return SubScales(b, word); }
  static VecF32 MinimumScale(const Block& b) { return b.Scale(0) * 32.0f; }
};

using Q8_0 = Symmetric<8>;
using Q4_0 = Symmetric<4>;
using Q5_0 = Symmetric<5>;
using Q4_K = WithMinimum<4>;
using Q5_K = WithMinimum<5>;

}  // namespace tidar
