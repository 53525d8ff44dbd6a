// Lays out the two operands of a matmul, as tile.h describes.
#pragma once
#include "parallel.h"
#include "rows.h"
#include "tile.h"

// A row's floats, and room after them for the scales of its groups.
inline int64_t row_buffer_floats(int64_t depth) { return depth + depth / kDepthUnit * kLineWords; }

template <class Format>
int64_t words_of_column(int64_t inputs) {
  return padded_depth(inputs) / Format::kLineValues * Format::kWeightLineWords;
}

template <class Format>
int64_t pack_weights(const Matrix& source, const Weights& weights, const Workspace& workspace) {
  constexpr int kTileColumns = Format::kTileColumns;
  const int64_t depth = padded_depth(source.columns), words = words_of_column<Format>(depth);
  const int64_t stride = row_buffer_floats(depth);
  const int64_t needed = workspace.threads * kLanes * stride * sizeof(float);
  if (workspace.bytes < needed) return needed;

  for_each_task(weights.columns / kTileColumns, workspace.threads, [&](int64_t panel, int thread) {
    float* const rows = reinterpret_cast<float*>(workspace.data) + thread * kLanes * stride;
    Word* const packed = static_cast<Word*>(weights.panels) + panel * words * kTileColumns;
    for (int64_t first = 0; first < kTileColumns; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t column = panel * kTileColumns + first + lane;
        float* const row = rows + lane * stride;
        read_row_or_zeros(source, column, row, depth);
        const WeightScale found = Format::encode_weights(row, depth);
        weights.scales[column] = found.scale;
        weights.sums[column] = found.sum;
      }
      Word* const to = packed + first;
      int64_t word = 0;
      for (; word + kLanes <= words; word += kLanes)
        copy_transposed(rows + word, stride, to + word * kTileColumns, kTileColumns);
      for (; word < words; ++word)
        for (int lane = 0; lane < kLanes; ++lane) to[word * kTileColumns + lane] = load<Word>(rows + lane * stride + word);
    }
    Format::arrange_weights(packed, words);
  });
  return 0;
}

// Normalises, quantizes and lays out one tile of input rows. Rows past the end are zeros.
template <class Format>
void pack_tile(const Matrix& input, const Norm& norm, int64_t first_row, float* row, Word* tile,
               InputScale* scales) {
  const int64_t depth = padded_depth(input.columns);
  for (int place = 0; place < Format::kTileRows; ++place) {
    read_row_or_zeros(input, first_row + place, row, depth);
    if (norm.weight) normalize_row(row, input.columns, norm);
    scales[place] = Format::encode_input(row, depth, tile, place);
  }
  Format::arrange_inputs(tile, depth / Format::kLineValues);
}
