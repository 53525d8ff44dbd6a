// Reading, writing and normalising one row of a matrix.
#pragma once
#include <cmath>

#include "abi.h"

VITPACK_INLINE Floats load_bf16(const uint16_t* from) { return Floats(Bits(load_halves(from)) << 16); }

#ifndef VITPACK_HAS_BF16
VITPACK_INLINE void store_bf16(uint16_t* to, Floats values) {
  const Bits bits = Bits(values);
  const Ints nearest_even = Ints((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  store_halves(to, values == values ? nearest_even : Ints{} + 0x7fc0);
}
#endif

VITPACK_INLINE float* floats_at(const Matrix& matrix, int64_t row) {
  return static_cast<float*>(matrix.data) + row * matrix.stride;
}

// As __builtin_prefetch numbers them.
enum Cache { kFirstLevel = 3, kSecondLevel = 2 };

// Inlined, or GCC takes it for a function without effect and drops its calls.
template <Cache Into = kFirstLevel>
VITPACK_INLINE void fetch_bytes(const char* start, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(start + byte, 0, Into);
  __builtin_prefetch(start + bytes - 1, 0, Into);  // they need not start a line
}

template <Cache Into = kFirstLevel>
VITPACK_INLINE void fetch_row(const Matrix& from, int64_t row, int64_t column, int64_t count) {
  const int64_t element_bytes = from.is_bf16 ? 2 : 4, start = std::min(row, from.rows - 1) * from.stride + column;
  fetch_bytes<Into>(static_cast<const char*>(from.data) + start * element_bytes, count * element_bytes);
}

// Fills `to` with `count` values, then zeros up to `padded`, a multiple of the lanes.
VITPACK_INLINE void read_row(const Matrix& from, int64_t row, int64_t column, int64_t count, float* to,
                     int64_t padded) {
  const int64_t start = row * from.stride + column;
  int64_t i = 0;
  if (from.is_bf16) {
    const uint16_t* halves = static_cast<const uint16_t*>(from.data) + start;
    for (; i + kLanes <= count; i += kLanes) store(to + i, load_bf16(halves + i));
    for (; i < count; ++i) store(to + i, uint32_t(halves[i]) << 16);
  } else {
    const float* floats = static_cast<const float*>(from.data) + start;
    for (; i + kLanes <= count; i += kLanes) store(to + i, load<Floats>(floats + i));
    for (; i < count; ++i) to[i] = floats[i];
  }
  for (; i < padded; ++i) to[i] = 0;
}

VITPACK_INLINE void read_row_or_zeros(const Matrix& from, int64_t row, float* to, int64_t padded) {
  if (row < from.rows)
    read_row(from, row, 0, from.columns, to, padded);
  else
    std::fill_n(to, padded, 0.f);
}

// `from` must be readable up to the next multiple of the lanes.
VITPACK_INLINE void write_row(const Matrix& to, int64_t row, int64_t column, int64_t count,
                              const float* from) {
  const int64_t start = row * to.stride + column;
  int64_t i = 0;
  if (to.is_bf16) {
    uint16_t* halves = static_cast<uint16_t*>(to.data) + start;
    for (; i + kLanes <= count; i += kLanes) store_bf16(halves + i, load<Floats>(from + i));
    if (i < count) {
      uint16_t last[kLanes];
      store_bf16(last, load<Floats>(from + i));
      std::memcpy(halves + i, last, (count - i) * sizeof *last);
    }
  } else {
    float* floats = static_cast<float*>(to.data) + start;
    for (; i + kLanes <= count; i += kLanes) store(floats + i, load<Floats>(from + i));
    for (; i < count; ++i) floats[i] = from[i];
  }
}

VITPACK_INLINE void add_to_row(const Matrix& to, int64_t row, int64_t column, int64_t count,
                               const float* from) {
  float* floats = floats_at(to, row) + column;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(floats + i, load<Floats>(floats + i) + load<Floats>(from + i));
  for (; i < count; ++i) floats[i] += from[i];
}

// The mean of term(value). Four running sums hide the latency of the additions.
template <class Term>
VITPACK_INLINE float row_mean(const float* row, int64_t count, Term term) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes)
    for (int v = 0; v < 4; ++v) sums[v] += term(load<Floats>(row + i + v * kLanes));
  float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += term(row[i]);
  return sum / count;
}

// `to` may be `row`.
inline void normalize_row(const float* row, float* to, int64_t count, const Norm norm) {
  const float mean = norm.bias ? row_mean(row, count, [](auto x) { return x; }) : 0.f;
  const float variance = row_mean(row, count, [=](auto x) { return (x - mean) * (x - mean); });
  const float scale = 1.f / std::sqrt(variance + float(norm.epsilon));
  if (norm.bias)
    for (int64_t i = 0; i < count; ++i) to[i] = (row[i] - mean) * scale * norm.weight[i] + norm.bias[i];
  else
    for (int64_t i = 0; i < count; ++i) to[i] = row[i] * scale * norm.weight[i];
}

inline void normalize_row(float* row, int64_t count, const Norm norm) { normalize_row(row, row, count, norm); }

// Keeps a NaN.
VITPACK_INLINE Floats clipped(Floats x, const float* bounds) { return smaller(splat(bounds[1]), larger(splat(bounds[0]), x)); }
