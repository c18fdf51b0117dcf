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
  const void* scales;     // [scales, 16]

  VecU32 Word(size_t index) const { return Load<VecU32>(words + index * kPanelWidth); }
  VecF32 Scale(int index) const {
    return LoadFloats<VecF32>(static_cast<const Half*>(scales) + index * kPanelWidth);
  }
  // From each byte of a word, `count` bits that begin at `first`, moved to begin at `to`.
  VecU32 Field(size_t index, int first, int count, int to = 0) const {
    const VecU32 moved = first >= to ? Word(index) >> (first - to) : Word(index) << (to - first);
    return moved & kEachByte * (((1 << count) - 1) << to);
  }
};

// What the codes of the formats with uneven levels stand for, plus 128 and plus 12.
constexpr uint8_t kIq4Values[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFp4Values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Subtracts 32 from each byte of six bits, with no borrow between them.
inline VecU32 Minus32(VecU32 bytes) { return (bytes + 96 * kEachByte) ^ 128 * kEachByte; }

// A block is read in sections, whose quads all unpack alike. `QuadIndex` returns a quad's index
// within the block, and `Codes` its unsigned codes, which have `kBits` bits. With no sub-blocks,
// the code `kZero` stands for 0. Sub-blocks subtract `MinimumScale` times their `Minimums`.
struct HalfScales {
  using StoredScale = Half;
  static VecF32 Scale(const Block& b) { return b.Scale(0); }
};

template <int CodeBits>
struct Symmetric : HalfScales {
  static constexpr int kBits = CodeBits, kWords = kBits, kScales = 1, kZero = 1 << (kBits - 1);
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

struct IQ4_NL : Symmetric<4> {
  static constexpr int kBits = 8, kZero = 128;

  static VecU32 Codes(const Block& b, size_t, int quad) {
    return LookUp(kIq4Values, Symmetric::Codes(b, 0, quad));
  }
};

struct MXFP4 : Symmetric<4> {
  static constexpr int kBits = 5, kZero = 12;
  using StoredScale = uint8_t;

  static VecU32 Codes(const Block& b, size_t, int quad) {
    return LookUp(kFp4Values, Symmetric::Codes(b, 0, quad));
  }
  static VecF32 Scale(const Block& b) {
    const VecU32 exponents = LoadBytes(b.scales);
    return (VecF32)((Max(exponents, VecU32{} + 1) - 1) << 23);
  }
};

template <int CodeBits>
struct WithMinimum : HalfScales {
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

// Each half of the block has eight words of two-bit fields. A section takes four of those words.
struct SixteenSubBlocks : HalfScales {
  static constexpr int kSize = 256, kSections = 4, kSubBlocks = 16;

  static constexpr size_t QuadIndex(size_t section, int quad) {
    return section / 2 * 32 + section % 2 * 4 + quad / 4 * 8 + quad % 4;
  }
  static VecU32 TwoBits(const Block& b, int first_word, size_t section, int quad, int to = 0) {
    return b.Field(first_word + 4 * section + quad % 4, quad / 4 * 2, 2, to);
  }
};

struct Q2_K : SixteenSubBlocks {
  static constexpr int kBits = 2, kWords = 20, kScales = 2;

  static VecU32 Codes(const Block& b, size_t section, int quad) { return TwoBits(b, 4, section, quad); }
  static VecU32 SubScales(const Block& b, int word) { return b.Field(word, 0, 4); }
  static VecU32 Minimums(const Block& b, int word) { return b.Field(word, 4, 4); }
  static VecF32 MinimumScale(const Block& b) { return b.Scale(1); }
};

struct Q3_K : SixteenSubBlocks {
  static constexpr int kBits = 3, kWords = 27, kScales = 1;

  static VecU32 Codes(const Block& b, size_t section, int quad) {
    const VecU32 third = b.Word(section % 2 * 4 + quad % 4) >> (section / 2 * 4 + quad / 4);
    return TwoBits(b, 8, section, quad) | (third & kEachByte) << 2;
  }
  static VecU32 SubScales(const Block& b, int word) {
    return Minus32(b.Field(24 + word % 2, word / 2 * 4, 4) | b.Field(26, 2 * word, 2, 4));
  }
  static VecU32 Minimums(const Block& b, int word) { return SubScales(b, word); }
  static VecF32 MinimumScale(const Block& b) { return b.Scale(0) * 4.0f; }
};

struct Q6_K : SixteenSubBlocks {
  static constexpr int kBits = 6, kWords = 52, kScales = 1;

  static VecU32 Codes(const Block& b, size_t section, int quad) {
    const size_t half = section / 2, word = section % 2 * 4 + quad % 4;
    return b.Field(16 * half + quad / 4 % 2 * 8 + word, quad / 8 * 4, 4) |
           TwoBits(b, 32, section, quad, 4);
  }
  static VecU32 SubScales(const Block& b, int word) { return b.Word(48 + word); }
  static VecU32 Minimums(const Block& b, int word) { return SubScales(b, word); }
  static VecF32 MinimumScale(const Block& b) { return b.Scale(0) * 32.0f; }
};

struct IQ4_XS : HalfScales {
  static constexpr int kBits = 8, kWords = 34, kScales = 1;
  static constexpr int kSize = 256, kSections = 8, kSubBlocks = 8;

  static constexpr size_t QuadIndex(size_t section, int quad) { return 8 * section + quad; }
  static VecU32 Codes(const Block& b, size_t section, int quad) {
    return LookUp(kIq4Values, b.Field(2 + 4 * section + quad % 4, quad / 4 * 4, 4));
  }
  // Spreads four neighbouring fields over four bytes.
  template <int Bits>
  static VecU32 Spread(VecU32 fields) {
    fields &= (1 << 4 * Bits) - 1;
    fields = (fields | fields << (16 - 2 * Bits)) & 0x00010001 * ((1 << 2 * Bits) - 1);
    return (fields | fields << (8 - Bits)) & kEachByte * ((1 << Bits) - 1);
  }
  static VecU32 SubScales(const Block& b, int word) {
    return Minus32(Spread<4>(b.Word(1) >> 16 * word) | Spread<2>(b.Word(0) >> (16 + 8 * word)) << 4);
  }
  static VecU32 Minimums(const Block& b, int word) { return SubScales(b, word); }
  static VecF32 MinimumScale(const Block& b) { return b.Scale(0) * 128.0f; }
};

using Q8_0 = Symmetric<8>;
using Q4_0 = Symmetric<4>;
using Q5_0 = Symmetric<5>;
using Q4_K = WithMinimum<4>;
using Q5_K = WithMinimum<5>;

}  // namespace tidar
