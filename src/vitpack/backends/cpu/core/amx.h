// AMX's instructions. They are in assembly with a memory clobber, since GCC 12's intrinsics do not
// declare what they read, and the stores before them could be dropped.
#pragma once
#include "vectors.h"

#define VITPACK_HAS_TILES

struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

VITPACK_INLINE void claim_tiles() {
  static constexpr TileShapes shapes;
  asm volatile("ldtilecfg %0" : : "m"(shapes) : "memory");
}

VITPACK_INLINE void release_tiles() { asm volatile("tilerelease" : : : "memory"); }

template <int Tile>
VITPACK_INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
VITPACK_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
VITPACK_INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

// Unsigned bytes of A times signed bytes of B.
template <int Sums, int A, int B>
VITPACK_INLINE void dot_tiles_int8() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}

template <int Sums, int A, int B>
VITPACK_INLINE void dot_tiles_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}
