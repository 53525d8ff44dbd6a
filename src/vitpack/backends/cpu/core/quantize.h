// The block Hadamard rotation that spreads outliers before a row is quantized.
#pragma once
#include "functions.h"

constexpr int kRotationBlock = 64;

template <int Distance = 1>
VITPACK_INLINE Floats butterflies_within(Floats x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    const Floats signs = (lane_numbers() & Distance) != 0 ? splat(-1.f) : splat(1.f);
    return butterflies_within<2 * Distance>(multiply_add(x, signs, exchange<Distance>(x)));
  }
}

struct Range {
  float low, high;  // both NaN if the row holds a value that is not finite
};

// Multiplies each block by the Hadamard matrix of ones and minus ones. Doing so to both sides of
// a product makes it kRotationBlock times larger, which the weights' scales undo.
inline Range rotate_row(float* row, int64_t count) {
  constexpr int vectors = kRotationBlock / kLanes;
  Floats low = {}, high = {}, poison = {};
  for (float* block = row; block < row + count; block += kRotationBlock) {
    Floats x[vectors];
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) x[v] = butterflies_within(load<Floats>(block + v * kLanes));
#pragma GCC unroll 3
    for (int distance = 1; distance < vectors; distance *= 2)
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v)
        if (!(v & distance)) {
          const Floats a = x[v], b = x[v + distance];
          x[v] = a + b;
          x[v + distance] = a - b;
        }
    Floats block_low = x[0], block_high = x[0];
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) {
      store(block + v * kLanes, x[v]);
      block_low = smaller(block_low, x[v]);
      block_high = larger(block_high, x[v]);
    }
    low = smaller(low, block_low);
    high = larger(high, block_high);
    poison += x[0] * 0.f;  // every output depends on every input of its block
  }
  const float nan_or_zero = sum_lanes(poison);
  return {reduce(low, smaller) + nan_or_zero, reduce(high, larger) + nan_or_zero};
}

inline float inverse_or_zero(float step) { return step > 1e-30f ? 1.f / step : 0.f; }
