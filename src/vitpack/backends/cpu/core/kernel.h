// A kernel is the innermost loop of a matmul: a tile of sums in registers, and how words of the
// operands (see tile.h) are added to it. Each architecture supplies one for each kind of number.
//
//   add_along<Words>(sums, a, row_stride, b)     Words words of each row, with rows `row_stride` apart
//   add_across<Words>(sums, a, word_stride, b)   the same with rows side by side, and words apart
//
// `b` holds kTileVectors vectors for each word, of which `sums` may take fewer.
#pragma once
#include "vectors.h"

using Word = int32_t;

constexpr int kLineWords = 16;

// kTileRows by Vectors sums that stay in registers. In memory their rows are kTileColumns apart.
template <class Kernel, int Vectors = Kernel::kTileVectors>
struct Tile {
  typename Kernel::Sums sums[Kernel::kTileRows][Vectors];

  template <class Visit>
  VITPACK_INLINE void for_each(Visit visit) {
#pragma GCC unroll 6
    for (int row = 0; row < Kernel::kTileRows; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) visit(sums[row][v], row, v);
  }

  VITPACK_INLINE void clear() {
    for_each([](auto& sum, int, int) { sum = typename Kernel::Sums{}; });
  }
};

template <class Self, class Vector, int Rows, int Vectors>
struct Kernel {
  using Sums = Vector;
  static constexpr int kTileRows = Rows, kTileVectors = Vectors, kTileColumns = Vectors * kLanes;
  // A linear layer's task is a block of up to kBlockTiles tiles. A panel of kDepthLines lines,
  // 24 KB on x86, stays in the first-level cache while they pass.
  static constexpr int kBlockTiles = kLanes == 16 ? 33 : 22, kDepthLines = kLanes == 16 ? 6 : 24;
  // See winograd.h.
  static constexpr bool kFolds = false;
  static constexpr bool is_folded(int /* row */, int /* vector */) { return false; }

  struct Claim {};  // held while a thread multiplies

  // For instructions that want another order: of a packed tile, of a packed panel, and to and from
  // their own order of sums.
  static void arrange_inputs(Word*, int64_t /* lines */) {}
  static void arrange_weights(Word*, int64_t /* words of a column */) {}
  static VITPACK_INLINE void arrange_sums(Sums (&)[Rows][Vectors]) {}

  // Adds `lines` lines to `sums`, or if they are the `first` sets them. Calls `each_line` between
  // lines, where there is time to fetch other data.
  template <class EachLine>
  static VITPACK_INLINE void multiply(const Word* a, const Ints* b, int64_t lines, Sums* sums, bool first,
                                      EachLine each_line) {
    Tile<Self> tile;
    if (first) {
      tile.clear();
    } else {
      tile.for_each([=](Sums& sum, int row, int v) { sum = sums[row * Vectors + v]; });
      Self::arrange_sums(tile.sums);
    }
    do {
      each_line();
      Self::template add_along<kLineWords>(tile.sums, a, kLineWords, b);
      a += Rows * kLineWords;
      b += kLineWords * Vectors;
    } while (--lines);
    Self::arrange_sums(tile.sums);
    tile.for_each([=](Sums& sum, int row, int v) { sums[row * Vectors + v] = sum; });
  }

  // Multiplies one line again and again, to show the processor's peak.
  __attribute__((noinline)) static void run_at_peak(int64_t lines) {
    Tile<Self> tile;
    tile.clear();
    Ints a[Rows], b[4 * Vectors];
    std::fill_n(a, Rows, Ints(splat(1.2345678f)));
    std::fill_n(b, 4 * Vectors, Ints(splat(1.3579e-9f)));
    for (int64_t word = 0; word < lines * kLineWords; word += Self::kRepeatedWords) {
      Self::repeat(tile.sums, a, b);
      tile.for_each([](Sums& sum, int, int) { asm volatile("" : VITPACK_IN_REGISTER(sum)); });
    }
  }

  static constexpr int kRepeatedWords = 4;
  static VITPACK_INLINE void repeat(Sums (&sums)[Rows][Vectors], const Ints* a, const Ints* b) {
    Self::template add_along<4>(sums, reinterpret_cast<const Word*>(a), 4, b);
  }
};

// Copies each word of a row to every lane, and calls Self::dot(sums of the row, word, columns).
template <class Self, class Sums, int Rows, int Vectors>
struct BroadcastKernel : Kernel<Self, Sums, Rows, Vectors> {
  static constexpr int kRepeatedWords = 1;
  static VITPACK_INLINE void repeat(Sums (&sums)[Rows][Vectors], const Ints* a, const Ints* b) {
#pragma GCC unroll 6
    for (auto& row : sums) Self::dot(row, a[0], b);
  }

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

  template <int Words, int Count>
  static VITPACK_INLINE void add_across(Sums (&sums)[Rows][Count], const Word* a, int64_t word_stride, const Ints* b) {
#pragma GCC unroll 6
    for (int word = 0; word < Words; ++word) add_word(sums, a + word * word_stride, 1, b + word * Vectors);
  }
};
