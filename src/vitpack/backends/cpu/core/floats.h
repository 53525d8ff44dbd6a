// The floating-point formats of a matmul.
//
// A format encodes a row of weights in place, as words; encodes a row of inputs into its tile;
// multiplies a tile by a panel; and turns a sum into a float. For attention it also packs kPerWord
// vectors end to end, and joins them lane by lane.
#pragma once
#include "rows.h"
#include "tile.h"

template <class Format, class Base>
struct FloatFormat : Base {
  static InputScale encode_input(float* row, int64_t depth, Word* tile, int place) {
    Format::write_lines(row, depth, tile + place * kLineWords, Format::kInputLineWords,
                        [](const Floats* values) { return Format::pack(values); });
    return {};
  }

  static VITPACK_INLINE Floats decode(Floats sums, InputScale, const ColumnTerms& column) { return sums + column.bias; }
};

struct Float32 : FloatFormat<Float32, WordFormat<Float32, Float32Kernel, 1>> {
  static VITPACK_INLINE Ints pack(const Floats* values) { return Ints(values[0]); }
  static VITPACK_INLINE Ints join(const Floats* values) { return Ints(values[0]); }
  static WeightScale encode_weights(float*, int64_t) { return {}; }
};

inline WeightScale narrow_to_bf16(float* row, int64_t depth) {
  for (int64_t i = 0; i < depth; i += kLanes) store_bf16(reinterpret_cast<uint16_t*>(row) + i, load<Floats>(row + i));
  return {};
}

#ifdef VITPACK_HAS_BF16
template <class Kernel>
struct Bfloat16On : FloatFormat<Bfloat16On<Kernel>, WordFormat<Bfloat16On<Kernel>, Kernel, 2>> {
  static VITPACK_INLINE Ints pack(const Floats* values) {
    uint16_t halves[2 * kLanes];
    store_bf16(halves, values[0]);
    store_bf16(halves + kLanes, values[1]);
    return load<Ints>(halves);
  }
  static VITPACK_INLINE Ints join(const Floats* values) { return pair_bf16(values[0], values[1]); }
  static WeightScale encode_weights(float* row, int64_t depth) { return narrow_to_bf16(row, depth); }
};
using Bfloat16 = Bfloat16On<Bfloat16Kernel>;
#else
struct Bfloat16 : FloatFormat<Bfloat16, WidenedFormat<Bfloat16>> {
  static VITPACK_INLINE Ints pack(const Floats* values) { return Ints(values[0]); }
  static VITPACK_INLINE Floats low_half(Ints words) { return Floats(Bits(words) << 16); }
  static VITPACK_INLINE Floats high_half(Ints words) { return Floats(Bits(words) & 0xffff0000); }
  static WeightScale encode_weights(float* row, int64_t depth) { return narrow_to_bf16(row, depth); }
};
#endif
