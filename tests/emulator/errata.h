// Bochs 3.0 fills both halves of the result of vcvtne2ps2bf16 from one operand. So that one
// instruction is replaced by Intel's definition: the second argument gives the lower half.
#ifdef __AVX512BF16__
#include <immintrin.h>

#define _mm512_cvtne2ps_pbh(upper, lower)                                          \
  _mm512_inserti64x4(_mm512_castsi256_si512(__m256i(_mm512_cvtneps_pbh(lower))), \
                     __m256i(_mm512_cvtneps_pbh(upper)), 1)
#endif

// Bochs 3.0 reads the signed bytes of a tile as unsigned. So tdpbusd is replaced by instructions
// that it has right: a signed byte is that byte with its top bit flipped, less 128.
#ifdef __AMX_TILE__
#define VITPACK_LANES 16
#define dot_tiles_int8 dot_tiles_int8_as_on_hardware
#include "amx.h"
#undef dot_tiles_int8

template <int Sums, int A, int B>
inline void dot_tiles_int8() {
  Ints weights[16], changed[16], sums[16];
  const auto add_unsigned = [&](auto change) {
    for (int row = 0; row < 16; ++row) changed[row] = change(weights[row]);
    load_tile<B>(changed, 64);
    asm volatile("tdpbuud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
    store_tile<Sums>(sums, 64);
    for (Ints& row : sums) row = Ints(-Bits(row));
    load_tile<Sums>(sums, 64);
  };
  store_tile<B>(weights, 64);
  add_unsigned([](Ints bytes) { return Ints(Bits(bytes) ^ 0x80808080); });
  add_unsigned([](Ints) { return Ints(Bits{} + 0x80808080); });  // between two negations, it subtracts
  load_tile<B>(weights, 64);
}
#endif
