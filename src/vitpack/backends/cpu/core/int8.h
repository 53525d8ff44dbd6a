// 8-bit matmuls where one instruction sums four products into 32 bits. After the rotation, a row
// of weights has one scale, and a row of inputs a scale and an offset.
#pragma once
#include "hadamard.h"

struct Int8 : WordFormat<Int8, Int8Kernel, 4> {
  static WeightScale encode_weights(float* row, int64_t depth) {
    const Range range = rotate_and_measure(row, depth);
    const float largest = std::min<int64_t>(127, INT32_MAX / 255 / depth);  // or a sum could overflow
    const float scale = std::max(-range.low, range.high) / largest;
    const Floats inverse = splat(inverse_or_zero(scale));
    Floats sums = {};
    write_lines(row, depth, reinterpret_cast<Word*>(row), kLineWords, [&](const Floats* values) {
      for (int v = 0; v < kPerWord; ++v) sums += to_floats(round_to_ints(values[v] * inverse));
      return round_to_bytes(values, inverse);
    });
    return {scale / kRotationBlock, sum_lanes(sums)};
  }

  static InputScale encode_input(float* row, int64_t depth, Word* tile, int place) {
    const Range range = rotate_and_measure(row, depth);
    const float scale = (range.high - range.low) / 255.f, inverse = inverse_or_zero(scale);
    const Floats shift = splat(-range.low * inverse - 128.f);
    write_lines(row, depth, tile + place * kLineWords, kInputLineWords, [=](const Floats* values) {
      const Ints bytes = round_to_bytes(values, splat(inverse), shift);
      return kUnsignedInputs ? plus_128(bytes) : bytes;
    });
    return {scale, kUnsignedInputs ? range.low : range.low + 128.f * scale};
  }

  static VITPACK_INLINE Floats decode(Sums sums, InputScale input, const ColumnTerms& column) {
    const Floats product = multiply_add(to_floats(sums), splat(input.scale), column.sum * input.offset);
    return multiply_add(product, column.scale, column.bias);
  }

 private:
  struct Range {
    float low, high;  // both NaN if the row holds a value that is not finite
  };

  static Range rotate_and_measure(float* row, int64_t depth) {
    const auto same = [](Floats x) { return x; };
    Floats low = {}, high = {}, poison = {};
    rotate_row(row, depth, [&](const RotatedBlock& x) {
      low = smaller(low, fold(x, same, smaller));
      high = larger(high, fold(x, same, larger));
      poison += x[0] * 0.f;  // every output depends on every input of its block
    });
    const float nan_or_zero = sum_lanes(poison);
    return {reduce(low, smaller) + nan_or_zero, reduce(high, larger) + nan_or_zero};
  }
};
