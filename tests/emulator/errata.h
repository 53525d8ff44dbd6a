// Bochs 3.0 fills both halves of the result of vcvtne2ps2bf16 from one operand. So that one
// instruction is replaced by Intel's definition: the second argument gives the lower half.
#ifdef __AVX512BF16__
#include <immintrin.h>

#define _mm512_cvtne2ps_pbh(upper, lower)                                          \
  _mm512_inserti64x4(_mm512_castsi256_si512(__m256i(_mm512_cvtneps_pbh(lower))), \
                     __m256i(_mm512_cvtneps_pbh(upper)), 1)
#endif
