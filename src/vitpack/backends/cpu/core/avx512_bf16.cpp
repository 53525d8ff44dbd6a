// The core for AVX-512 with VNNI and BF16.
#include "avx512.h"

#define VITPACK_HAS_BF16

inline Floats dot_bf16(Floats sums, Ints a, Ints b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

inline void store_bf16(uint16_t* to, Floats values) { store(to, _mm512_cvtneps_pbh(values)); }

inline Ints pair_bf16(Floats low, Floats high) {
  const Ints lane = lane_numbers();
  const Ints interleave = lane | (lane + 16) << 16;
  const __m512i halves = __m512i(_mm512_cvtne2ps_pbh(high, low));
  return Ints(_mm512_permutexvar_epi16(__m512i(interleave), halves));
}

#include "exports.h"
