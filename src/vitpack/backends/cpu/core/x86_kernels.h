// The kernels of x86, built on the dot products of x86.h.
#pragma once
#include "kernel.h"

#define VITPACK_HAS_DOT_INT16

// The sums fill three quarters of the registers.
template <class Self, class Sums>
using X86Kernel = BroadcastKernel<Self, Sums, 6, kLanes / 4>;

struct Float32Kernel : X86Kernel<Float32Kernel, Floats> {
  template <int Count>
  static VITPACK_INLINE void dot(Sums (&sums)[Count], Ints a, const Ints* b) {
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) sums[v] = multiply_add(Floats(a), Floats(b[v]), sums[v]);
  }
};

#ifdef VITPACK_IS_ZEN
#include "winograd.h"
using Int16Kernel = WinogradKernel;
#else
struct Int16Kernel : X86Kernel<Int16Kernel, Ints> {
  template <int Count>
  static VITPACK_INLINE void dot(Sums (&sums)[Count], Ints a, const Ints* b) {
    dot_int16(sums, a, b);
  }
};
#endif

#ifdef VITPACK_HAS_BF16
struct Bfloat16AttentionKernel : X86Kernel<Bfloat16AttentionKernel, Floats> {
  template <int Count>
  static VITPACK_INLINE void dot(Sums (&sums)[Count], Ints a, const Ints* b) {
    dot_bf16(sums, a, b);
  }
};
#endif

#ifdef VITPACK_HAS_TILES
#include "amx_kernels.h"
#else
struct Int8Kernel : X86Kernel<Int8Kernel, Ints> {
  static constexpr bool kUnsignedInputs = true;
#ifdef VITPACK_IS_ZEN
  // The second-level cache keeps up, so panels are deep and the sums are stored less often.
  static constexpr int kDepthLines = 24;
#endif

  template <int Count>
  static VITPACK_INLINE void dot(Sums (&sums)[Count], Ints a, const Ints* b) {
#ifdef VITPACK_HAS_DOT_INT8
    dot_int8(sums, a, b);
#else
    dot_int8_narrow(sums, a, b);
#endif
  }
};

#ifdef VITPACK_HAS_BF16
using Bfloat16Kernel = Bfloat16AttentionKernel;
#endif
#endif
