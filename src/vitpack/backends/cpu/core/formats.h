// The number formats of a product, and the register tile that all products share.
//
// Whatever the format, an operand is a run of 32-bit words along the inner dimension. A word holds
// kPerWord values, and dot() adds the products of two words to a 32-bit sum in each lane.
#pragma once
#include "functions.h"
#include "rows.h"

using Word = int32_t;

constexpr int kTileRows = 6;
constexpr int kTileColumns = kTileVectors * kLanes;

struct Float32 {
  using Sums = Floats;
  using Weight = float;
  static constexpr int kPerWord = 1;
  static VITPACK_INLINE Sums dot(Sums sums, Ints a, Ints b) {
    return multiply_add(Floats(a), Floats(b), sums);
  }
  // Stores one vector of values as consecutive values of an operand.
  static VITPACK_INLINE void put(void* to, Floats values) { store(to, values); }
  // Joins kPerWord vectors lane by lane.
  static VITPACK_INLINE Ints join(const Floats* values) { return Ints(values[0]); }
};

#ifdef VITPACK_HAS_BF16
struct Bfloat16 {
  using Sums = Floats;
  using Weight = uint16_t;
  static constexpr int kPerWord = 2;
  static VITPACK_INLINE Sums dot(Sums sums, Ints a, Ints b) { return dot_bf16(sums, a, b); }
  static VITPACK_INLINE void put(void* to, Floats values) { store_bf16(static_cast<uint16_t*>(to), values); }
  static VITPACK_INLINE Ints join(const Floats* values) { return pair_bf16(values[0], values[1]); }
};
#else
// Weights are kept in 16 bits and widened a panel at a time.
struct Bfloat16 : Float32 {
  using Weight = uint16_t;
  static VITPACK_INLINE Ints widen(const Weight* from) { return Ints(load_bf16(from)); }
};
#endif

#ifdef VITPACK_HAS_VNNI
struct Int8 {
  using Sums = Ints;
  using Weight = int8_t;
  static constexpr int kPerWord = 4;
  static VITPACK_INLINE Sums dot(Sums sums, Ints a, Ints b) { return dot_int8(sums, a, b); }
  static VITPACK_INLINE void put(void* to, Floats values) { store_bytes(to, round_to_ints(values)); }
};
#else
struct Int8 {
  using Sums = Ints;
  using Weight = int8_t;
  static constexpr int kPerWord = 2;
  static VITPACK_INLINE Sums dot(Sums sums, Ints a, Ints b) { return dot_int16(sums, a, b); }
  static VITPACK_INLINE void put(void* to, Floats values) {
    store_halves(static_cast<uint16_t*>(to), round_to_ints(values));
  }
  static VITPACK_INLINE Ints widen(const Weight* from) { return widen_bytes(from); }
};
#endif

template <class Format>
constexpr bool kIsInt8 = std::is_same_v<Format, Int8>;
template <class Format>
constexpr bool kWidensWeights = sizeof(typename Format::Weight) * Format::kPerWord < sizeof(Word);

// kTileRows by Vectors sums that stay in registers. In memory their rows are kTileColumns apart.
template <class Format, int Vectors = kTileVectors>
struct Tile {
  typename Format::Sums sums[kTileRows][Vectors];

  template <class Visit>
  VITPACK_INLINE void for_each(Visit visit) {
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) visit(sums[row][v], row * kTileVectors + v, v);
  }

  // One word of each row of `a`, against one word of each column of `b`.
  VITPACK_INLINE void add_products(const Word* a, int64_t row_step, const Ints* b) {
    Ints columns[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) columns[v] = b[v];
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row) {
      const Ints word = Ints{} + a[row * row_step];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[row][v] = Format::dot(sums[row][v], word, columns[v]);
    }
  }
};
