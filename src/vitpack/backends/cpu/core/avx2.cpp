// The core for AVX2 with FMA.
#include <immintrin.h>

#define VITPACK_LANES 8
#include "vectors.h"

constexpr int kTileVectors = 2;
constexpr int kBlockTiles = 22;
constexpr int kDepthWords = 384;  // one panel of this depth stays in the first-level cache

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Ints load_halves(const uint16_t* from) {
  return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}

inline void store_halves(uint16_t* to, Ints values) {
  const __m256i all = __m256i(values);
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}

inline Ints widen_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

// 16-bit products are exact, where vpmaddubsw would saturate. In assembly because the compiler
// reorders the integer sums of a tile and then runs out of registers.
inline Ints dot_int16(Ints sums, Ints a, Ints b) {
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+x"(sums), "=&x"(products)
               : "x"(a), "x"(b));
  return sums;
}

#include "exports.h"
