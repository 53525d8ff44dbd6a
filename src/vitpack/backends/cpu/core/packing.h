// The layouts in which a product reads its two operands. Both pad the inner dimension to 64.
//
// Weights:  [panel of kTileColumns columns][word][column]
// Inputs:   [tile of kTileRows rows][line][row][word of the line]
// So the inner loop reads both from start to end, and a row is written a cache line at a time.
#pragma once
#include "formats.h"
#include "parallel.h"
#include "quantize.h"

constexpr int kLineWords = 16;
constexpr int kBlockColumns = 64;

inline int64_t padded_depth(int64_t depth) { return round_up(depth, kRotationBlock); }

// Turns a row of floats into Format::Weight values, in place.
template <class Format>
void encode_weights(float* row, int64_t depth, const Weights& weights, int64_t column) {
  if constexpr (kIsInt8<Format>) {
    const Range range = rotate_row(row, depth);
    const float step = std::max(-range.low, range.high) / 127.f;
    const float inverse = inverse_or_zero(step);
    Ints sums = {};
    for (int64_t i = 0; i < depth; i += kLanes) {
      using Bytes = int8_t __attribute__((vector_size(kLanes)));
      const Ints levels = round_to_ints(load<Floats>(row + i) * inverse);
      sums = Ints(Bits(sums) + Bits(levels));
      store(reinterpret_cast<int8_t*>(row) + i, __builtin_convertvector(levels, Bytes));
    }
    weights.scales[column] = step / kRotationBlock;
    weights.sums[column] = sum_lanes(__builtin_convertvector(sums, Floats));
  } else if constexpr (std::is_same_v<Format, Bfloat16>) {
    for (int64_t i = 0; i < depth; i += kLanes)
      store_bf16(reinterpret_cast<uint16_t*>(row) + i, load<Floats>(row + i));
  }
}

template <class Format>
int64_t pack_weights(const Matrix& source, const Weights& weights, const Workspace& workspace) {
  constexpr int64_t word_bytes = Format::kPerWord * sizeof(typename Format::Weight);
  const int64_t depth = padded_depth(source.columns), words = depth / Format::kPerWord;
  const int64_t needed = workspace.threads * depth * sizeof(float);
  if (workspace.bytes < needed) return needed;

  for_each_task(weights.columns / kTileColumns, workspace.threads, [&](int64_t panel, int thread) {
    float* row = reinterpret_cast<float*>(workspace.data) + thread * depth;
    for (int64_t offset = 0; offset < kTileColumns; ++offset) {
      const int64_t column = panel * kTileColumns + offset;
      if (column < source.rows)
        read_row(source, column, 0, source.columns, row, depth);
      else
        std::fill_n(row, depth, 0.f);
      encode_weights<Format>(row, depth, weights, column);
      char* to = static_cast<char*>(weights.panels) + (panel * words * kTileColumns + offset) * word_bytes;
      for (int64_t word = 0, end = words; word < end; ++word)
        std::memcpy(to + word * kTileColumns * word_bytes,
                    reinterpret_cast<char*>(row) + word * word_bytes, word_bytes);
    }
  });
  return 0;
}

// A quantized token stands for step * level + offset.
struct TokenScale {
  float step, offset;
};

// Normalises, quantizes and lays out one tile of input rows. Rows past the end are zeros.
template <class Format>
void pack_tile(const Matrix& input, const Norm& norm, int64_t first_row, float* row, Word* tile,
               TokenScale* scales) {
  constexpr int line_values = kLineWords * Format::kPerWord;
  const int64_t depth = padded_depth(input.columns);
  for (int64_t r = 0; r < kTileRows; ++r) {
    if (first_row + r < input.rows) {
      read_row(input, first_row + r, 0, input.columns, row, depth);
      if (norm.weight) normalize_row(row, input.columns, norm);
    } else {
      std::fill_n(row, depth, 0.f);
    }
    float low = 0, inverse = 0;
    if constexpr (kIsInt8<Format>) {
      const Range range = rotate_row(row, depth);
      scales[r] = {(range.high - range.low) / 255.f, range.low};
      low = range.low;
      inverse = inverse_or_zero(scales[r].step);
    }
    Word* line = tile + r * kLineWords;
    for (const float* from = row; from < row + depth; from += line_values, line += kTileRows * kLineWords)
      for (int i = 0; i < line_values; i += kLanes) {
        const Floats values = load<Floats>(from + i);
        Format::put(line + i / Format::kPerWord, kIsInt8<Format> ? (values - low) * inverse : values);
      }
  }
}
