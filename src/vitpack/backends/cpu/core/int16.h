// 16-bit integer products. Each row is scaled to a length under the square root of 2^31, so by
// the Cauchy-Schwarz inequality no sum of products can overflow, whatever the values.
#pragma once
#include "functions.h"
#include "rows.h"
#include "tile.h"

struct Int16 : WordFormat<Int16, 2> {
  using Sums = Ints;

  template <int Count>
  static VITPACK_INLINE void dot(Sums (&sums)[Count], Ints a, const Ints* b) {
    dot_int16(sums, a, b);
  }

  static VITPACK_INLINE Ints pack(const Floats* values) {
    const Ints levels[] = {round_to_ints(values[0]), round_to_ints(values[1])};
    return pack_int16(levels);
  }

  static VITPACK_INLINE Ints join(const Floats* values) {
    return Ints((Bits(values[0] + kRounder) & 0xffff) | Bits(values[1] + kRounder) << 16);
  }

  // The length to scale `count` values to, so that once they are rounded it is within `limit`.
  static float length_before_rounding(float limit, int64_t count) {
    return 0.999f * limit - 0.5f * std::sqrt(float(count));
  }

  static WeightScale encode_weights(float* row, int64_t depth) {
    return {encode(row, depth, reinterpret_cast<Word*>(row), kLineWords)};
  }

  static InputScale encode_input(float* row, int64_t depth, Word* tile, int place) {
    return {encode(row, depth, tile + place * kLineWords, kInputLineWords)};
  }

  static VITPACK_INLINE Floats decode(Sums sums, InputScale input, const Weights& weights, int64_t column) {
    return multiply_add(to_floats(sums) * input.step, load<Floats>(weights.scales + column),
                        load<Floats>(weights.bias + column));
  }

 private:
  static float encode(const float* row, int64_t depth, Word* to, int64_t line_step) {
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
    const float step = std::max(by_length, peak / 32767.f);  // in this order, a NaN is kept
    const float inverse = 1.f / step;
    write_lines(row, depth, to, line_step, [=](const Floats* values) {
      const Floats scaled[] = {values[0] * inverse, values[1] * inverse};
      return pack(scaled);
    });
    return step;
  }
};
