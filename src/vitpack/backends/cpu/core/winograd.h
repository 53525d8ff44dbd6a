// A 16-bit kernel for the Zens, which add faster than they multiply.
//
// Winograd's identity trades one of two multiplications for two additions:
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
// The last two terms belong to one operand each, so they are summed once, as its "excess", and
// taken off at the end. Integers that wrap keep it exact. Values need one spare bit.
#pragma once
#include "kernel.h"

struct WinogradKernel : Kernel<WinogradKernel, Ints, 4, kLanes / 4> {
  static constexpr int kBlockTiles = kLanes == 16 ? 50 : 33;
  static constexpr bool kFolds = true;

  // With AVX-512, all pipes are full when about a third of the tile is multiplied plainly:
  // its fourth vector, and one more sum.
  static constexpr bool is_folded(int row, int v) { return kLanes == 8 || (v < 3 && !(row == 1 && v == 1)); }

  template <int Count>
  static VITPACK_INLINE void dot(Sums (&sums)[Count], Ints a, const Ints* b) {
    dot_int16(sums, a, b);
  }

  template <int Words, int Count>
  static VITPACK_INLINE void add_along(Sums (&sums)[4][Count], const Word* a, int64_t row_stride, const Ints* b) {
#pragma GCC unroll 8
    for (int word = 0; word < Words; word += 2) add_two_words(sums, a + word, row_stride, 1, b + word * kTileVectors);
  }

  template <int Words, int Count>
  static VITPACK_INLINE void add_across(Sums (&sums)[4][Count], const Word* a, int64_t word_stride, const Ints* b) {
    static_assert(Words == 2);
    add_two_words(sums, a, 1, word_stride, b);
  }

  // Of each lane, whose `count` words are `stride` vectors apart.
  static VITPACK_INLINE Bits excess_of_lanes(const Ints* words, int64_t count, int64_t stride) {
    Ints sums{};
    for (int64_t word = 0; word < count; word += 2) add_products(sums, words[word * stride], words[(word + 1) * stride]);
    return Bits(sums);
  }

  // Of one row of `count` words, whose lines are `stride` words apart.
  static VITPACK_INLINE uint32_t excess_of_row(const Word* row, uint64_t count, int64_t stride) {
    Ints sums{};
    for (uint64_t word = 0; word < count; word += kLanes) {
      const Ints words = load<Ints>(row + word / kLineWords * stride + word % kLineWords);
      add_products(sums, words, Ints(exchange<1>(Floats(words))));
    }
    Floats total = Floats(sums);  // the odd lanes repeat the even ones
    unrolled<kLanes == 16 ? 3 : 2>([&](auto step) { total = Floats(Bits(total) + Bits(exchange<2 << decltype(step)::value>(total))); });
    return Bits(total)[0];
  }

 private:
  template <int Count>
  static VITPACK_INLINE void add_two_words(Sums (&sums)[4][Count], const Word* a, int64_t row_stride, int64_t word_stride,
                                           const Ints* b) {
    if constexpr (kLanes == 8 && Count == 2) return add_two_words_in_turn(sums, a, row_stride, word_stride, b);
    constexpr int before_fourth = std::min(Count, 3);
    Ints first[Count], second[Count];
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) first[v] = b[v], second[v] = b[kTileVectors + v];
#pragma GCC unroll 4
    for (int row = 0; row < 4; ++row) {
      const Ints a0 = Ints{} + a[row * row_stride], a1 = Ints{} + a[row * row_stride + word_stride];
#pragma GCC unroll 3
      for (int v = 0; v < before_fourth; ++v) {
        if (!is_folded(row, v)) {
          add_products(sums[row][v], a0, first[v]);
          add_products(sums[row][v], a1, second[v]);
          continue;
        }
        const Ints left = add_int16(a0, second[v]), right = add_int16(a1, first[v]);
        if (Count == 4 && v == 0) add_products(sums[row][Count - 1], a0, first[Count - 1]);
        add_products(sums[row][v], left, right);
        if (Count == 4 && v == 2) add_products(sums[row][Count - 1], a1, second[Count - 1]);
      }
    }
  }

  // The same sums. Each column is loaded at its first use, since a run of loads leaves Zen 3's pipes idle.
  template <int Count>
  static VITPACK_INLINE void add_two_words_in_turn(Sums (&sums)[4][Count], const Word* a, int64_t row_stride,
                                                   int64_t word_stride, const Ints* b) {
    Ints columns[4];
#pragma GCC unroll 4
    for (int row = 0; row < 4; ++row) {
      const auto plus_column = [&](Ints words, int at) VITPACK_INLINE_LAMBDA {
        if (row == 0) columns[at] = load_in_turn(b[at]);
        return add_int16(words, columns[at]);
      };
      const Ints a0 = broadcast_in_turn(a[row * row_stride]), a1 = broadcast_in_turn(a[row * row_stride + word_stride]);
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v) {
        const Ints left = plus_column(a0, 2 + v), right = plus_column(a1, v);
        add_products(sums[row][v], left, right);
      }
    }
  }
};
