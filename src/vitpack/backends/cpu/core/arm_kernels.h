// The kernels of Arm. They use nearly all 32 registers, so loads and products are volatile
// assembly: a compiler that moved a load earlier would have to spill a sum.
#pragma once
#include "kernel.h"

#define VITPACK_HAS_DOT_INT8

VITPACK_INLINE Ints load_in_turn(const void* from) {
  Ints words;
  asm volatile("ldr %q0, %1" : "=w"(words) : "m"(*static_cast<const Word(*)[kLanes]>(from)));
  return words;
}

// Multiplies four columns by one lane of a register, with Self::add<Lane>(sums, a, b).
template <class Self, class Sums>
struct LaneKernel : Kernel<Self, Sums, 6, 4> {
  static constexpr int kRows = 6, kVectors = 4;

  template <int Words, int Count>
  static VITPACK_INLINE void add_along(Sums (&sums)[kRows][Count], const Word* a, int64_t row_stride, const Ints* b) {
    static_assert(Words % kLanes == 0);
#pragma GCC unroll 4
    for (int word = 0; word < Words; word += kLanes, b += kLanes * kVectors) {
      Ints next = load_in_turn(b), rows[kRows];
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) rows[row] = load_in_turn(a + row * row_stride + word);
      unrolled<kLanes * Count>([&](auto step) VITPACK_INLINE_LAMBDA {
        constexpr int at = decltype(step)::value, ahead = at + 1;
        const Ints columns = next;
        if constexpr (ahead < kLanes * Count) next = load_in_turn(b + ahead / Count * kVectors + ahead % Count);
#pragma GCC unroll 6
        for (int row = 0; row < kRows; ++row) Self::template add<at / Count>(sums[row][at % Count], rows[row], columns);
      });
    }
  }

  template <int Words, int Count>
  static VITPACK_INLINE void add_across(Sums (&sums)[kRows][Count], const Word* a, int64_t word_stride, const Ints* b) {
#pragma GCC unroll 6
    for (int word = 0; word < Words; ++word) add_word_across(sums, a + word * word_stride, b + word * Self::kTileVectors);
  }

  template <int Count>
  static VITPACK_INLINE void add_word_across(Sums (&sums)[kRows][Count], const Word* a, const Ints* b) {
    const Ints first = load_in_turn(a), last = load_in_turn(a + kRows - kLanes);
    Ints columns[Count];
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) columns[v] = load_in_turn(b + v);
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v)
      unrolled<kRows>([&](auto index) VITPACK_INLINE_LAMBDA {
        constexpr int row = decltype(index)::value, lane = row < kLanes ? row : row + kLanes - kRows;
        Self::template add<lane>(sums[row][v], row < kLanes ? first : last, columns[v]);
      });
  }
};

// Multiplies two words of two rows by two words of two columns, with Self::add(sums, a, b). So a
// register of sums is a square of four, and both operands are packed in pairs.
template <class Self, class Sums>
struct MatrixKernel : Kernel<Self, Sums, 6, 4> {
  static constexpr int kRows = 6, kVectors = 4;

  // To [pair of rows][pair of words][row][word].
  static void arrange_inputs(Word* tile, int64_t lines) {
    for (int64_t pair = 0; pair < lines * kRows / 2; ++pair) interleave<2>(tile + 2 * pair * kLineWords);
  }

  // To [pair of words][column][word].
  static void arrange_weights(Word* panel, int64_t words) {
    static_assert(kVectors * kLanes == kLineWords);
    for (int64_t word = 0; word < words; word += 2) interleave<1>(panel + word * kLineWords);
  }

  static VITPACK_INLINE void arrange_sums(Sums (&sums)[kRows][kVectors]) {
#pragma GCC unroll 3
    for (int row = 0; row < kRows; row += 2)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) zip<2>(sums[row][v], sums[row + 1][v]);
  }

  template <int Words>
  static VITPACK_INLINE void add_along(Sums (&sums)[kRows][kVectors], const Word* a, int64_t row_stride, const Ints* b) {
#pragma GCC unroll 8
    for (int word = 0; word < Words; word += 2, b += 2 * kVectors) {
      Ints next = load_in_turn(b), rows[kRows / 2];
#pragma GCC unroll 3
      for (int pair = 0; pair < kRows / 2; ++pair) rows[pair] = load_in_turn(a + 2 * (pair * row_stride + word));
#pragma GCC unroll 8
      for (int at = 0; at < 2 * kVectors; ++at) {
        const Ints columns = next;
        if (at + 1 < 2 * kVectors) next = load_in_turn(b + at + 1);
#pragma GCC unroll 3
        for (int pair = 0; pair < kRows / 2; ++pair) Self::add(sums[2 * pair + at % 2][at / 2], rows[pair], columns);
      }
    }
  }

 private:
  // Takes `Run` words from each in turn.
  template <int Run, class Vector>
  static VITPACK_INLINE void zip(Vector& a, Vector& b) {
    const Vector low = shuffle(a, b, [](int lane) { return lane / Run % 2 * kLanes + lane / (2 * Run) * Run + lane % Run; });
    b = shuffle(a, b, [](int lane) { return lane / Run % 2 * kLanes + lane / (2 * Run) * Run + lane % Run + 2; });
    a = low;
  }

  // The same for two lines that lie end to end.
  template <int Run>
  static VITPACK_INLINE void interleave(Word* lines) {
    Ints zipped[kLineWords / kLanes][2];
    for (int v = 0; v < kLineWords / kLanes; ++v) {
      for (int line = 0; line < 2; ++line) zipped[v][line] = load<Ints>(lines + line * kLineWords + v * kLanes);
      zip<Run>(zipped[v][0], zipped[v][1]);
    }
    std::memcpy(lines, zipped, sizeof zipped);
  }
};

#define VITPACK_ADD_BY_LANE(instruction)                                          \
  template <int Lane>                                                             \
  static VITPACK_INLINE void add(Sums& sums, Ints a, Ints b) {                    \
    asm volatile(instruction "[%c3]" : "+w"(sums) : "w"(b), "w"(a), "i"(Lane));   \
  }

#define VITPACK_ADD_MATRICES(instruction) \
  static VITPACK_INLINE void add(Sums& sums, Ints a, Ints b) { asm volatile(instruction : "+w"(sums) : "w"(a), "w"(b)); }

struct Float32Kernel : LaneKernel<Float32Kernel, Floats> {
  VITPACK_ADD_BY_LANE("fmla %0.4s, %1.4s, %2.s")
};

#if defined(__ARM_FEATURE_MATMUL_INT8)
struct Int8Kernel : MatrixKernel<Int8Kernel, Ints> {
  static constexpr bool kUnsignedInputs = false;
  VITPACK_ADD_MATRICES("smmla %0.4s, %1.16b, %2.16b")
};
#elif defined(__ARM_FEATURE_DOTPROD)
struct Int8Kernel : LaneKernel<Int8Kernel, Ints> {
  static constexpr bool kUnsignedInputs = false;
  VITPACK_ADD_BY_LANE("sdot %0.4s, %1.16b, %2.4b")
};
#else
// Weights are within 127, so two products fit 16 bits. Four rows leave registers for them.
struct Int8Kernel : BroadcastKernel<Int8Kernel, Ints, 4, 4> {
  static constexpr bool kUnsignedInputs = false;

  template <int Count>
  static VITPACK_INLINE void dot(Sums (&sums)[Count], Ints a, const Ints* b) {
    Ints low[Count], high[Count], pairs[Count];
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) {
      asm volatile("smull %0.8h, %1.8b, %2.8b" : "=w"(low[v]) : "w"(a), "w"(b[v]));
      asm volatile("smull2 %0.8h, %1.16b, %2.16b" : "=w"(high[v]) : "w"(a), "w"(b[v]));
    }
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) asm volatile("addp %0.8h, %1.8h, %2.8h" : "=w"(pairs[v]) : "w"(low[v]), "w"(high[v]));
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) asm volatile("sadalp %0.4s, %1.8h" : "+w"(sums[v]) : "w"(pairs[v]));
  }
};
#endif

#ifdef VITPACK_HAS_BF16
struct Bfloat16Kernel : MatrixKernel<Bfloat16Kernel, Floats> {
  VITPACK_ADD_MATRICES("bfmmla %0.4s, %1.8h, %2.8h")
};

// Attention reads its operands where they lie, not in pairs.
struct Bfloat16AttentionKernel : LaneKernel<Bfloat16AttentionKernel, Floats> {
  VITPACK_ADD_BY_LANE("bfdot %0.4s, %1.8h, %2.2h")
};
#endif
