// 16-bit integer matmuls. Each row is scaled to a length under the square root of 2^31, so by
// the Cauchy-Schwarz inequality no sum of products can overflow, whatever the values.
#pragma once
#include "functions.h"
#include "rows.h"
#include "tile.h"

// The length to scale `count` values to, so that once they are rounded it is within `limit`.
inline float length_before_rounding(float limit, int64_t count) {
  return 0.999f * limit - 0.5f * std::sqrt(float(count));
}

inline float int16_scale(const float* row, int64_t depth, float largest) {
  Floats squares[4] = {}, peaks[4] = {};
  for (int64_t i = 0; i < depth; i += 4 * kLanes)
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) {
      const Floats x = load<Floats>(row + i + v * kLanes);
      squares[v] = multiply_add(x, x, squares[v]);
      peaks[v] = larger(peaks[v], magnitude(x));
    }
  const float square = sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3]));
  const float peak = reduce(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])), larger);
  const float by_length = std::sqrt(square + kLeastSquare) / length_before_rounding(46340.f, depth);
  return std::max(by_length, peak / largest);  // in this order, a NaN is kept
}

VITPACK_INLINE Ints round_to_int16(Floats first, Floats second) {
  const Ints quantized[] = {round_to_ints(first), round_to_ints(second)};
  return pack_int16(quantized);
}

template <class Format, class Base>
struct Int16Format : Base {
  static constexpr float kLargest = Base::kFolds ? 16383 : 32767;

  static WeightScale encode_weights(float* row, int64_t depth) {
    const float scale = int16_scale(row, depth, kLargest), inverse = 1.f / scale;
    for (int64_t i = 0; i < depth; i += 2 * kLanes)
      store(row + i / 2, round_to_int16(load<Floats>(row + i) * inverse, load<Floats>(row + i + kLanes) * inverse));
    return {scale, excess(reinterpret_cast<Word*>(row), depth, kLineWords)};
  }

  static InputScale encode_input(float* row, int64_t depth, Word* tile, int place) {
    const float scale = int16_scale(row, depth, kLargest), inverse = 1.f / scale;
    Base::write_lines(row, depth, tile + place * kLineWords, Base::kInputLineWords, [=](const Floats* values) {
      Floats scaled[Base::kPerWord];
      for (int v = 0; v < Base::kPerWord; ++v) scaled[v] = values[v] * inverse;
      return Format::pack(scaled);
    });
    return {scale, excess(tile + place * kLineWords, depth, Base::kInputLineWords)};
  }

  // Winograd's, as the bits of a float.
  static float excess([[maybe_unused]] const Word* row, [[maybe_unused]] int64_t depth, [[maybe_unused]] int64_t line_stride) {
    uint32_t bits = 0;
    if constexpr (Base::kFolds) bits = Base::excess_of_row(row, depth / Base::kPerWord, line_stride);
    return load<float>(&bits);
  }

  template <class Sums>
  static VITPACK_INLINE Floats decode(Sums sums, InputScale input, const ColumnTerms& column) {
    return multiply_add(__builtin_convertvector(sums, Floats) * input.scale, column.scale, column.bias);
  }
};

#ifdef VITPACK_HAS_DOT_INT16
struct Int16 : Int16Format<Int16, WordFormat<Int16, Int16Kernel, 2>> {
  static VITPACK_INLINE Ints pack(const Floats* values) { return round_to_int16(values[0], values[1]); }

  static VITPACK_INLINE Ints join(const Floats* values) {
    return Ints(join_low_halves(Ints(values[0] + kRounder), Ints(values[1] + kRounder)));
  }

  // Attention's exponentials are taken in 16 bits, so an instruction does twice as many as in floats.
  // An exponent counts how often the top weight is halved, in fixed point.
  static constexpr float kHalving = 4096, kLastExponent = 65000;

  // Of values from 0 to kLastExponent, to which kRounder has been added.
  static VITPACK_INLINE Ints join_exponents(Floats low, Floats high) { return Ints(join_low_halves(Ints(low), Ints(high))); }

  // 2^(14 - exponent), to one part in 8,000 and then rounded.
  static VITPACK_INLINE Ints weights_of(Ints exponents) {
    const Shorts fraction = Shorts(exponents) << 4;
    Shorts series = Shorts{} + 1278;
    for (uint16_t coefficient : {7538, 22643, 32765}) series = coefficient - multiply_high(series, fraction);
    return Ints(halve_rounded(series, Shorts(exponents) >> 12));
  }
};
#else
// The same quantized values, multiplied as floats.
struct Int16 : Int16Format<Int16, WidenedFormat<Int16>> {
  static VITPACK_INLINE Ints pack(const Floats* values) { return Ints(to_floats(round_to_ints(values[0]))); }
  static VITPACK_INLINE Floats low_half(Ints words) { return high_half(Ints(Bits(words) << 16)); }
  static VITPACK_INLINE Floats high_half(Ints words) { return to_floats(words >> 16); }
};
#endif
