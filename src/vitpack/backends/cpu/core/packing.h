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
  const auto pack_panel = [&](int64_t panel, float* rows) {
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
  };
  return with_scratch({kLanes * stride * 4}, workspace, [&](const Team& team) {
    for_each_task(weights.columns / kTileColumns, team,
                  [&](int64_t panel, Seat& seat) { pack_panel(panel, reinterpret_cast<float*>(team.own(seat.thread))); });
  });
}

// Normalises, quantizes and lays out one tile of input rows. Rows past the end are zeros.
template <class Format>
void pack_tile(const LinearCall& call, int64_t first_row, float* row, Word* tile, InputScale* scales) {
  const int64_t width = call.input.columns, depth = padded_depth(width);
  for (int place = 0; place < Format::kTileRows; ++place) {
    read_row_or_zeros(call.input, first_row + place, row, depth);
    fetch_row(call.input, first_row + place + 1, 0, width);
    if (call.norm.weight) normalize_row(row, width, call.norm);
    if (const float* bounds = call.weights.clipping) {
      for (int64_t i = 0; i < width; i += kLanes) store(row + i, clipped(load<Floats>(row + i), bounds));
      std::fill(row + width, row + depth, 0.f);
    }
    scales[place] = Format::encode_input(row, depth, tile, place);
  }
  Format::arrange_inputs(tile, depth / Format::kLineValues);
}
