// 8-bit matmuls where the instruction sums only pairs of products, into 16 bits.
//
// A 16-bit sum takes a group of 16 products before it is widened. Value i of a line is in group
// i % 8 / 2, so the even words hold two groups, one in each half, and the odd words the other two.
// No input can overflow anything:
//   - A group of inputs is at most 170 long and one of weights 192, so their product fits 16 bits.
//   - Inputs are stored plus 128. Adjacent weights sum to at most 128, so no pair saturates, and
//     each sum starts at -128 times its weights' sum, which takes the 128 away again as it wraps.
//   - Widening multiplies by an integer, which gives each group of inputs a scale of its own. Their
//     range is set by the depth, so that the total fits 32 bits.
#pragma once
#include "hadamard.h"
#include "int16.h"

struct Int8 : WordFormat<Int8, Int8Kernel, 4> {
  // After its values, a line has two words for each row or column: multipliers, or starting sums.
  static constexpr int kInputLineWords = (kTileRows + 1) * kLineWords;
  static constexpr int kWeightLineWords = kLineWords + 2;

  template <class EachLine>
  static VITPACK_INLINE void multiply(const Word* a, const Ints* b, int64_t lines, Sums* totals, bool first,
                                      EachLine each_line) {
    if (first) {
#pragma GCC unroll 24
      for (int at = 0; at < kTileRows * kTileVectors; ++at) {
        totals[at] = Sums{};
        asm volatile("" : "+m"(totals[at]));  // or GCC makes a slow string instruction of the loop
      }
    }
    do {
      each_line();
      asm("" : "+r"(totals));  // or GCC keeps the address of each total, on the stack
#pragma GCC unroll 2
      for (int odd = 0; odd < 2; ++odd) {
        Tile<Int8> tile;
        tile.for_each([=](Sums& sum, int, int v) { sum = b[(kLineWords + odd) * kTileVectors + v]; });
#pragma GCC unroll 8
        for (int word = odd; word < kLineWords; word += 2)
          add_word(tile.sums, a + word, kLineWords, b + word * kTileVectors);
        const Word* multipliers = a + kTileRows * kLineWords + odd;
        Ints multiplier{};
        tile.for_each([&](Sums& sum, int row, int v) {
          if (v == 0) multiplier = Ints{} + multipliers[2 * row];
          widen_onto(totals[row * kTileVectors + v], sum, multiplier);
        });
      }
      a += kInputLineWords;
      b += kWeightLineWords * kTileVectors;
    } while (--lines);
  }

  static WeightScale encode_weights(float* row, int64_t depth) {
    const auto pair_or_value = [](Floats x) { return larger(magnitude(x + exchange<1>(x)), magnitude(x)); };
    GroupScales scales;
    rotate_row(row, depth, [&](const RotatedBlock& x) { scales.add(x, kWeightLength, pair_or_value); });
    const float scale = scales.largest();
    const Floats inverse = splat(1.f / scale);
    Word* line = reinterpret_cast<Word*>(row);
    for (const float* block = row; block < row + depth; block += kLineValues, line += kWeightLineWords) {
      const Floats* values = reinterpret_cast<const Floats*>(block);
      const auto quantize = [=](Floats x) { return to_floats(round_to_ints(x * inverse)); };
      const Floats sums = over_group(fold(values, quantize, add), add);
      write_lines(block, kLineValues, line, 0, [=](const Floats* x) { return round_to_bytes(x, inverse); });
      store_groups(line + kLineWords, round_to_ints(sums * -128.f) & 0xffff);
    }
    return {scale / kRotationBlock};
  }

  // The memory after the row holds its groups' scales for a while.
  static InputScale encode_input(float* row, int64_t depth, Word* tile, int place) {
    Floats* const least_scales = reinterpret_cast<Floats*>(row + depth);
    Floats* next = least_scales;
    GroupScales scales;
    rotate_row(row, depth, [&](const RotatedBlock& x) { *next++ = scales.add(x, kInputLength, magnitude); });
    const int64_t top_multiplier = 65535 / (depth / 16);
    const float unit = scales.largest() / float(top_multiplier - 1), inverse_unit = 1.f / unit;
    for (int64_t line = 0; line < depth / kLineValues; ++line, tile += kInputLineWords) {
      // A shade over a half rounds up to at least 1.
      const Ints multipliers = round_to_ints(multiply_add(least_scales[line], splat(inverse_unit), splat(0.501f)));
      const Floats inverse = inverse_unit / to_floats(multipliers);
      write_lines(row + line * kLineValues, kLineValues, tile + place * kLineWords, 0,
                  [=](const Floats* values) { return plus_128(round_to_bytes(values, inverse)); });
      store_groups(tile + kTileRows * kLineWords + 2 * place, multipliers);
    }
    return {unit};
  }

  static VITPACK_INLINE Floats decode(Sums sums, InputScale input, const ColumnTerms& column) {
    return Int16::decode(sums, input, column);
  }

 private:
  static constexpr float kInputLength = 168, kWeightLength = 190;  // rounding adds at most 2

  template <class Combine>
  static VITPACK_INLINE Floats over_group(Floats x, Combine combine) {
    if constexpr (kLanes == 16) x = combine(x, exchange<8>(x));
    return combine(x, exchange<1>(x));
  }

  // From lanes that each hold their group's number to four halves of words.
  static VITPACK_INLINE void store_groups(Word* to, Ints values) {
    uint16_t halves[kLanes];
    store_halves(halves, shuffle(values, [](int lane) { return 2 * lane % kLanes; }));
    std::memcpy(to, halves, 2 * sizeof(Word));
  }

  class GroupScales {
   public:
    // In each lane, the least scale that keeps its group within `length`, and size(x) within 127.
    template <class Size>
    VITPACK_INLINE Floats add(const RotatedBlock& x, float length, Size size) {
      const Floats squares = over_group(fold(x, [](Floats v) { return v * v; }, ::add), ::add);
      const Floats peaks = over_group(fold(x, size, larger), larger);
      const Floats scales = larger(peaks * (1 / 126.99f), square_root(squares + kLeastSquare) * (1 / length));
      most = larger(most, scales);
      poison += scales * 0.f;
      return scales;
    }

    // NaN if the row holds a value that is not finite.
    float largest() const { return reduce(most, larger) + sum_lanes(poison); }

   private:
    Floats most = {}, poison = {};
  };
};
