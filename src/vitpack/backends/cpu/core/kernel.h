// A kernel is the innermost loop of a matmul: a tile of sums in registers, and how words of the
// operands (see tile.h) are added to it. Each architecture supplies one for each kind of number.
//
//   add_along<Words>(sums, a, row_stride, b)   Words words of each row, with rows `row_stride` apart
//   add_across(sums, a, b)                   one word of each row, with rows side by side
//
// `b` holds kTileVectors vectors for each word, of which `sums` may take fewer.
#pragma once
#include "vectors.h"

using Word = int32_t;

constexpr int kLineWords = 16;

template <class Vector, int Rows, int Vectors>
struct Kernel {
  using Sums = Vector;
  static constexpr int kTileRows = Rows, kTileVectors = Vectors, kTileColumns = Vectors * kLanes;

  // For instructions that want another order: of a packed tile, of a packed panel, and to and from
  // their own order of sums.
  static void arrange_inputs(Word*, int64_t /* lines */) {}
  static void arrange_weights(Word*, int64_t /* words of a column */) {}
  static VITPACK_INLINE void arrange_sums(Sums (&)[Rows][Vectors]) {}
};

// Copies each word of a row to every lane, and calls Self::dot(sums of the row, word, columns).
template <class Self, class Sums, int Rows, int Vectors>
struct BroadcastKernel : Kernel<Sums, Rows, Vectors> {
  template <int Count>
  static VITPACK_INLINE void add_word(Sums (&sums)[Rows][Count], const Word* a, int64_t row_stride, const Ints* b) {
    Ints columns[Count];
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) columns[v] = b[v];
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) Self::dot(sums[row], Ints{} + a[row * row_stride], columns);
  }

  template <int Words, int Count>
  static VITPACK_INLINE void add_along(Sums (&sums)[Rows][Count], const Word* a, int64_t row_stride, const Ints* b) {
#pragma GCC unroll 16
    for (int word = 0; word < Words; ++word) add_word(sums, a + word, row_stride, b + word * Vectors);
  }

  template <int Count>
  static VITPACK_INLINE void add_across(Sums (&sums)[Rows][Count], const Word* a, const Ints* b) {
    add_word(sums, a, 1, b);
  }
};
