// The block Hadamard rotation that spreads outliers before a row is rounded to 8 bits.
#pragma once
#include "tile.h"

constexpr int kRotationBlock = kDepthUnit;
constexpr int kRotationVectors = kRotationBlock / kLanes;
using RotatedBlock = Floats[kRotationVectors];

template <int Distance = 1>
VITPACK_INLINE Floats butterflies_within(Floats x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    const Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1.f) : splat(1.f);
    return butterflies_within<2 * Distance>(multiply_add(x, signs, exchange<Distance>(x)));
  }
}

// Multiplies each block by the Hadamard matrix of ones and minus ones, and shows it to `measure`.
// Doing so to both sides of a matmul makes it kRotationBlock times larger.
template <class Measure>
VITPACK_INLINE void rotate_row(float* row, int64_t depth, Measure measure) {
  for (float* block = row; block < row + depth; block += kRotationBlock) {
    RotatedBlock x;
#pragma GCC unroll 16
    for (int v = 0; v < kRotationVectors; ++v) x[v] = butterflies_within(load<Floats>(block + v * kLanes));
#pragma GCC unroll 4
    for (int distance = 1; distance < kRotationVectors; distance *= 2)
#pragma GCC unroll 16
      for (int v = 0; v < kRotationVectors; ++v)
        if (!(v & distance)) {
          const Floats a = x[v], b = x[v + distance];
          x[v] = a + b;
          x[v + distance] = a - b;
        }
#pragma GCC unroll 16
    for (int v = 0; v < kRotationVectors; ++v) store(block + v * kLanes, x[v]);
    measure(x);
  }
}

// Combines term(x[v]) over a block, lane by lane, as a tree.
template <int Count = kRotationVectors, class Term, class Combine>
VITPACK_INLINE Floats fold(const Floats* x, Term term, Combine combine) {
  if constexpr (Count == 1)
    return term(x[0]);
  else
    return combine(fold<Count / 2>(x, term, combine), fold<Count / 2>(x + Count / 2, term, combine));
}

// Four vectors of quantized values from -128 to 127, as bytes.
VITPACK_INLINE Ints round_to_bytes(const Floats* values, Floats inverse, Floats shift = Floats{}) {
  Ints quantized[4];
#pragma GCC unroll 4
  for (int v = 0; v < 4; ++v) quantized[v] = round_to_ints(multiply_add(values[v], inverse, shift));
  return pack_int8(quantized);
}

// x86's instructions take their inputs unsigned.
VITPACK_INLINE Ints plus_128(Ints bytes) { return Ints(Bits(bytes) ^ 0x80808080); }
