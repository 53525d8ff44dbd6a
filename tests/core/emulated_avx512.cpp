// The core with AVX-512's tile shapes and number formats, on any processor: plain loops stand in
// for the few instructions that a build supplies.
#define VITPACK_LANES 16
#define VITPACK_HAS_VNNI
#define VITPACK_HAS_BF16
#include "vectors.h"

constexpr int kTileVectors = 4;
constexpr int kBlockTiles = 16;
constexpr int kDepthWords = 384;

using Halves = uint16_t __attribute__((vector_size(32)));
using Bytes = uint8_t __attribute__((vector_size(16)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Ints load_halves(const uint16_t* from) { return __builtin_convertvector(load<Halves>(from), Ints); }
inline void store_halves(uint16_t* to, Ints values) { store(to, __builtin_convertvector(values, Halves)); }
inline void store_bytes(void* to, Ints values) { store(to, __builtin_convertvector(values, Bytes)); }

inline Bits rounded(Floats values) {
  const Bits bits = Bits(values);
  return values == values ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
}
inline void store_bf16(uint16_t* to, Floats values) { store_halves(to, Ints(rounded(values))); }
inline Ints pair_bf16(Floats low, Floats high) { return Ints(rounded(low) | rounded(high) << 16); }

__attribute__((noinline)) inline Floats dot_bf16(Floats sums, Ints a, Ints b) {
  sums += Floats(Bits(a) & 0xffff0000) * Floats(Bits(b) & 0xffff0000);
  return sums + Floats(Bits(a) << 16) * Floats(Bits(b) << 16);
}

__attribute__((noinline)) inline Ints dot_int8(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
  for (int shift = 0; shift < 32; shift += 8)
    sums += (unsigned_bytes >> shift & 255) * (Ints(Bits(signed_bytes) << (24 - shift)) >> 24);
  return sums;
}

#include "exports.h"
