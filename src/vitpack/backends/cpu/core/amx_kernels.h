// The kernels of AMX. Tiles 0 to 3 hold 32 by 32 sums for the whole depth. A line of inputs is
// tiles 4 and 5, and a line of weights 6 and 7, in the order that tile.h gives them anyway.
#pragma once
#include "kernel.h"

template <class Self, class Sums>
struct AmxKernel : Kernel<Self, Sums, 32, 2> {
  // A block's inputs stay in the second-level cache, and its sums need not leave the tiles.
  static constexpr int kBlockTiles = 7, kDepthLines = 1 << 20;

  // The shapes belong to the thread, where another library may change them between our tasks.
  struct Claim {
    Claim() { claim_tiles(); }
    ~Claim() { release_tiles(); }
  };

  template <class EachLine>
  static VITPACK_INLINE void multiply(const Word* a, const Ints* b, int64_t lines, Sums* sums, bool, EachLine each_line) {
    clear();
    do {
      each_line();
      load_tile<4>(a, 64);
      load_tile<6>(b, 128);
      Self::template dot<0, 4, 6>();
      load_tile<7>(b + 1, 128);
      Self::template dot<1, 4, 7>();
      load_tile<5>(a + 16 * kLineWords, 64);
      Self::template dot<2, 5, 6>();
      Self::template dot<3, 5, 7>();
      a += 32 * kLineWords;
      b += 2 * kLineWords;
    } while (--lines);
    unrolled<4>([=](auto index) VITPACK_INLINE_LAMBDA {
      constexpr int tile = decltype(index)::value;
      store_tile<tile>(sums + tile / 2 * 32 + tile % 2, 128);
    });
  }

  static void run_at_peak(int64_t lines) {
    const Claim claim;
    while (lines--)
      unrolled<4>([](auto index) VITPACK_INLINE_LAMBDA {
        constexpr int tile = decltype(index)::value;
        Self::template dot<tile, 4 + tile / 2, 6 + tile % 2>();
      });
  }

 private:
  static VITPACK_INLINE void clear() {
    unrolled<4>([](auto tile) VITPACK_INLINE_LAMBDA { clear_tile<decltype(tile)::value>(); });
  }
};

struct Int8Kernel : AmxKernel<Int8Kernel, Ints> {
  static constexpr bool kUnsignedInputs = true;

  template <int Sums, int A, int B>
  static VITPACK_INLINE void dot() {
    dot_tiles_int8<Sums, A, B>();
  }
};

struct Bfloat16Kernel : AmxKernel<Bfloat16Kernel, Floats> {
  template <int Sums, int A, int B>
  static VITPACK_INLINE void dot() {
    dot_tiles_bf16<Sums, A, B>();
  }
};
