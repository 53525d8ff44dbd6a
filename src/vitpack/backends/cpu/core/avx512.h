// What the two AVX-512 builds share.
#pragma once
#include <immintrin.h>

#define VITPACK_LANES 16
#define VITPACK_HAS_VNNI
#include "vectors.h"

constexpr int kTileVectors = 4;
constexpr int kBlockTiles = 16;
constexpr int kDepthWords = 384;  // both operands of a task stay in the second-level cache

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Ints load_halves(const uint16_t* from) {
  return Ints(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
}

inline void store_halves(uint16_t* to, Ints values) {
  store(to, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(values)));
}

inline void store_bytes(void* to, Ints values) {
  store(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(values)));
}

// In assembly because GCC copies the accumulator around the intrinsic, and spills the tile.
inline Ints dot_int8(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}
