// GGUF's block formats. quantized.py describes them, and is their reference implementation. Each
// SIMD lane computes one output. A quad is four neighbouring inputs, which share a 32-bit word.
#pragma once

#include "dot.h"
#include "product.h"

namespace tidar {

constexpr uint32_t kEachByte = 0x01010101;

// One block of each lane's output.
struct Block {
  const uint32_t* words;  // [words, 16]
  const Half* scales;     // [scales, 16]

  Bits Word(size_t index) const { return Load<Bits>(words + index * kPanelWidth); }
  Wide Scale(int index) const { return LoadFloats<Wide>(scales + index * kPanelWidth); }
  // From each byte of a word, `count` bits that begin at `first`, moved to begin at `to`.
  Bits Field(size_t index, int first, int count, int to = 0) const {
    const Bits moved = first >= to ? Word(index) >> (first - to) : Word(index) << (to - first);
    return moved & kEachByte * (((1 << count) - 1) << to);
  }
};

// A block is read in sections, whose quads all unpack alike. `Place` says which of the block's quads
// one is, and `Codes` gives its unsigned codes.
template <int CodeBits>
struct Symmetric {
  static constexpr int kBits = CodeBits, kWords = kBits, kScales = 1;
  static constexpr int kSize = 32, kSections = 1, kSteps = 1;

  static constexpr size_t Place(size_t, int quad) { return quad; }
  static Bits Codes(const Block& b, size_t, int quad) {
    if constexpr (kBits == 8) return b.Word(quad) ^ 128 * kEachByte;
    const Bits low = b.Field(kBits - 4 + quad % 4, quad / 4 * 4, 4);
    if constexpr (kBits == 4) return low;
    // The product spreads four neighbouring bits over four bytes.
    return low | ((b.Word(0) >> 4 * quad & 15) * 0x02040810 & 16 * kEachByte);
  }
};

template <int CodeBits>
struct WithMinimum {
  static constexpr int kBits = CodeBits, kWords = 3 + 8 * kBits, kScales = 2;
  static constexpr int kSize = 256, kSections = 4, kSteps = 8;

  static constexpr size_t Place(size_t section, int quad) { return 16 * section + quad; }
  static Bits Codes(const Block& b, size_t section, int quad) {
    const Bits low = b.Field(kWords - 32 + 8 * section + quad % 8, quad / 8 * 4, 4);
    if constexpr (kBits == 4) return low;
    return low | (b.Word(3 + quad % 8) >> (2 * section + quad / 8) & kEachByte) << 4;
  }
  // Four steps or minimums, a byte each.
  static Bits SixBits(const Block& b, int word, int which) {
    return word ? b.Field(2, 4 * which, 4) | b.Field(which, 6, 2, 4) : b.Field(which, 0, 6);
  }
  static Bits Steps(const Block& b, int word) { return SixBits(b, word, 0); }
  static Bits Minimums(const Block& b, int word) { return SixBits(b, word, 1); }
  static Wide MinimumScale(const Block& b) { return b.Scale(1); }
};

struct Q6_K {
  static constexpr int kBits = 6, kWords = 52, kScales = 1;
  static constexpr int kSize = 256, kSections = 4, kSteps = 16;

  static constexpr size_t Place(size_t section, int quad) {
    return section / 2 * 32 + section % 2 * 4 + quad / 4 * 8 + quad % 4;
  }
  static Bits Codes(const Block& b, size_t section, int quad) {
    const size_t half = section / 2, word = section % 2 * 4 + quad % 4;
    return b.Field(16 * half + quad / 4 % 2 * 8 + word, quad / 8 * 4, 4) |
           b.Field(32 + 8 * half + word, quad / 4 * 2, 2, 4);
  }
  static Bits Steps(const Block& b, int word) { return b.Word(48 + word); }
  static Bits Minimums(const Block& b, int word) { return Steps(b, word); }
  static Wide MinimumScale(const Block& b) { return b.Scale(0) * 32.0f; }
};

using Q8_0 = Symmetric<8>;
using Q4_0 = Symmetric<4>;
using Q5_0 = Symmetric<5>;
using Q4_K = WithMinimum<4>;
using Q5_K = WithMinimum<5>;

}  // namespace tidar
