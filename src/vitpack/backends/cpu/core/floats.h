// The floating-point formats of a product.
//
// A format encodes a row of weights in place, as words; encodes a row of inputs into its tile;
// multiplies a tile by a panel; and turns a sum into a float. For attention it also packs kPerWord
// vectors end to end, and joins them lane by lane.
#pragma once
#include "rows.h"
#include "tile.h"

template <class Format, int PerWord>
struct FloatFormat : WordFormat<Format, PerWord> {
  using Sums = Floats;

  static WeightScale encode_weights(float*, int64_t) { return {}; }

  static InputScale encode_input(float* row, int64_t depth, Word* tile, int place) {
    Format::write_lines(row, depth, tile + place * kLineWords, Format::kInputLineWords,
                        [](const Floats* values) { return Format::pack(values); });
    return {};
  }

  static VITPACK_INLINE Floats decode(Sums sums, InputScale, const Weights& weights, int64_t column) {
    return sums + load<Floats>(weights.bias + column);
  }
};

struct Float32 : FloatFormat<Float32, 1> {
  template <int Count>
  static VITPACK_INLINE void dot(Sums (&sums)[Count], Ints a, const Ints* b) {
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) sums[v] = multiply_add(Floats(a), Floats(b[v]), sums[v]);
  }
  static VITPACK_INLINE Ints pack(const Floats* values) { return Ints(values[0]); }
  static VITPACK_INLINE Ints join(const Floats* values) { return Ints(values[0]); }
};

inline WeightScale narrow_to_bf16(float* row, int64_t depth) {
  for (int64_t i = 0; i < depth; i += kLanes) store_bf16(reinterpret_cast<uint16_t*>(row) + i, load<Floats>(row + i));
  return {};
}

#ifdef VITPACK_HAS_BF16
struct Bfloat16 : FloatFormat<Bfloat16, 2> {
  template <int Count>
  static VITPACK_INLINE void dot(Sums (&sums)[Count], Ints a, const Ints* b) {
    dot_bf16(sums, a, b);
  }
  static VITPACK_INLINE Ints pack(const Floats* values) {
    uint16_t halves[2 * kLanes];
    store_bf16(halves, values[0]);
    store_bf16(halves + kLanes, values[1]);
    return load<Ints>(halves);
  }
  static VITPACK_INLINE Ints join(const Floats* values) { return pair_bf16(values[0], values[1]); }
  static WeightScale encode_weights(float* row, int64_t depth) { return narrow_to_bf16(row, depth); }
};
#else
// Weights are kept two to a word, and widened to float32 a panel at a time.
struct Bfloat16 : Float32 {
  static constexpr int kWeightLineWords = kLineWords / 2;
  static constexpr bool kWidensWeights = true;

  static WeightScale encode_weights(float* row, int64_t depth) { return narrow_to_bf16(row, depth); }

  static void widen(const Ints* from, int64_t lines, Ints* to) {
    for (int64_t word = 0; word < lines * kWeightLineWords; ++word, from += kTileVectors, to += 2 * kTileVectors)
      for (int v = 0; v < kTileVectors; ++v) {
        to[v] = Ints(Bits(from[v]) << 16);
        to[v + kTileVectors] = Ints(Bits(from[v]) & 0xffff0000);
      }
  }
};
#endif
