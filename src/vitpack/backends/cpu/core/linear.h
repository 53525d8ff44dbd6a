// A linear layer: norm, matmul, scales, bias, activation, gate and residual in one call.
//
// Each output is summed in the order of the inner dimension by one thread, so its bits depend
// neither on the other rows nor on the number of threads.
#pragma once
#include "functions.h"
#include "packing.h"

constexpr int kBlockColumns = 64;  // a task is a block of outputs

template <class Format>
class Linear {
  using Sums = typename Format::Sums;
  static constexpr int kTileRows = Format::kTileRows, kTileVectors = Format::kTileVectors;
  static constexpr int kTileColumns = Format::kTileColumns;
  static constexpr int kBlockTiles = Format::kBlockTiles, kDepthLines = Format::kDepthLines;
  static constexpr int kPanels = kBlockColumns / kTileColumns;
  static constexpr int kTileSums = kTileRows * kTileVectors;
  static constexpr int kPanelSums = kBlockTiles * kTileSums;
  static constexpr int kPanelLineBytes = Format::kWeightLineWords * kTileColumns * sizeof(Word);
  static constexpr int kRowsAhead = std::max(kTileRows, 8);
  // Enough that the tiles of half a block fetch a whole panel between them.
  static constexpr int kFetchesPerLine = divide_up(kPanelLineBytes / 64, kBlockTiles / 2);
  // A short text has only a few tiles, and two of those fetch a panel.
  static constexpr int kFewTiles = 4, kFetchesOfFew = divide_up(kPanelLineBytes / 64, 2);

  struct Block {
    Sums sums[kPanels * kPanelSums];
    Ints widened[Format::kWidensWeights ? kDepthLines * kLineWords * kTileVectors : 1];
  };

 public:
  static Scratch scratch_for(const LinearCall& call) {
    const int64_t depth = padded_depth(call.input.columns), tiles = divide_up(call.input.rows, kTileRows);
    return {std::max<int64_t>(sizeof(Block), row_buffer_floats(depth) * 4),
            tiles * int64_t(depth / Format::kLineValues * Format::kInputLineWords * 4 + kTileRows * sizeof(InputScale))};
  }

  static void run(const LinearCall& call, const Team& team) {
    const int64_t lines = padded_depth(call.input.columns) / Format::kLineValues, tiles = divide_up(call.input.rows, kTileRows);
    Word* const inputs = reinterpret_cast<Word*>(team.shared);
    const Linear self{call, lines, inputs, reinterpret_cast<InputScale*>(inputs + tiles * lines * Format::kInputLineWords)};

    for_each_task(tiles, team, [&](int64_t tile, Seat& seat) {
      pack_tile<Format>(call, tile * kTileRows, reinterpret_cast<float*>(team.own(seat.thread)), self.tile_at(tile, 0),
                        self.scales + tile * kTileRows);
    });

    // Blocks are as tall as the caches allow, unless that leaves a thread without a few tasks.
    const int64_t across = call.weights.columns / kBlockColumns;
    const int64_t down = std::min(tiles, std::max(divide_up(tiles, kBlockTiles), divide_up(4 * team.size, across)));
    for_each_task(down * across, team, [&](int64_t task, Seat& seat) {
      const int64_t first = tiles * (task / across) / down, end = tiles * (task / across + 1) / down;
      Block& block = *reinterpret_cast<Block*>(team.own(seat.thread));
      self.multiply_block(first, end - first, task % across, (task + 1) % across, block);
    });
  }

  const LinearCall& call;
  const int64_t lines;
  Word* const inputs;
  InputScale* const scales;

 private:
  Word* tile_at(int64_t tile, int64_t line) const { return inputs + (tile * lines + line) * Format::kInputLineWords; }

  const char* panel_at(int64_t panel, int64_t line) const {
    return static_cast<const char*>(call.weights.panels) + (panel * lines + line) * kPanelLineBytes;
  }

  template <int Fetches>
  __attribute__((noinline)) static void multiply_tile(const Word* a, const Ints* b, int64_t lines, Sums* sums,
                                                      bool first, const char* upcoming) {
    Format::multiply(a, b, lines, sums, first, [&]() VITPACK_INLINE_LAMBDA {
#pragma GCC unroll 32
      for (int fetch = 0; fetch < Fetches; ++fetch) __builtin_prefetch(upcoming + 64 * fetch, 0, 2);
      upcoming += 64 * Fetches;
    });
  }

  void multiply_block(int64_t first_tile, int64_t tiles, int64_t block, int64_t next_block, Block& scratch) const {
    [[maybe_unused]] const typename Format::Claim claim;
    const int64_t even_depth = divide_up(lines, divide_up(lines, kDepthLines));
    const auto multiply = tiles <= kFewTiles ? multiply_tile<kFetchesOfFew> : multiply_tile<kFetchesPerLine>;
    const int64_t fetches = tiles <= kFewTiles ? kFetchesOfFew : kFetchesPerLine;
    for (int64_t line = 0; line < lines; line += even_depth) {
      const int64_t depth = std::min(even_depth, lines - line);
      for (int panel = 0; panel < kPanels; ++panel) {
        const Ints* b = reinterpret_cast<const Ints*>(panel_at(block * kPanels + panel, line));
        if constexpr (Format::kWidensWeights) {
          Format::widen(b, depth, scratch.widened);
          b = scratch.widened;
        }
        // The weights come from main memory, so the next panel is fetched during this one.
        const char* upcoming = panel + 1 < kPanels    ? panel_at(block * kPanels + panel + 1, line)
                               : line + depth < lines ? panel_at(block * kPanels, line + depth)
                                                      : panel_at(next_block * kPanels, 0);
        const int64_t share = depth * fetches * 64, last_share = (depth * kPanelLineBytes - 1) / share;
        for (int64_t tile = 0; tile < tiles; ++tile) {
          Sums* const sums = scratch.sums + tile * kTileSums;
          multiply(tile_at(first_tile + tile, line), b, depth, sums + panel * kPanelSums, line == 0,
                   upcoming + std::min(tile, last_share) * share);
          // At once, so that the outputs travel to memory while the next tile is multiplied.
          if (line + depth == lines && panel == kPanels - 1) finish_tile(first_tile + tile, block, sums);
        }
      }
    }
  }

  void finish_tile(int64_t tile, int64_t block, const Sums* sums) const {
    const int64_t first = tile * kTileRows, rows = std::min<int64_t>(kTileRows, call.input.rows - first);
    switch (call.weights.activation) {
      case kIdentity: return finish_block<kIdentity>(first, rows, block, sums);
      case kGelu: return finish_block<kGelu>(first, rows, block, sums);
      case kGeluTanh: return finish_block<kGeluTanh>(first, rows, block, sums);
      case kQuickGelu: return finish_block<kQuickGelu>(first, rows, block, sums);
      case kSilu: return finish_block<kSilu>(first, rows, block, sums);
    }
  }

  // Nearly all blocks are plain: whole, and with no bounds or factors. Their values stay in registers.
  template <Activation kind>
  void finish_block(int64_t first, int64_t rows, int64_t block, const Sums* sums) const {
    const bool is_whole = (block + 1) * outputs_of_block(call.weights.gated) <= call.output.columns;
    if (!is_whole || call.weights.clipping || call.times.columns)
      finish_rows<kind, false>(first, rows, block, sums);
    else if (call.weights.gated)
      finish_rows<kind, true, true>(first, rows, block, sums);
    else
      finish_rows<kind, true>(first, rows, block, sums);
  }

  static constexpr int64_t outputs_of_block(bool gated) { return gated ? kBlockColumns / 2 : kBlockColumns; }

  template <Activation kind, bool IsPlain, bool IsGatedIfPlain = false>
  __attribute__((noinline)) void finish_rows(int64_t first, int64_t rows, int64_t block, const Sums* sums) const {
    constexpr int vectors = kBlockColumns / kLanes;
    // Copies, which the compiler knows that no store changes.
    const Weights weights = call.weights;
    const Matrix output = call.output, times = call.times;
    const bool accumulate = call.accumulate, gated = IsPlain ? IsGatedIfPlain : weights.gated;
    const InputScale* const row_scales = scales + first;
    ColumnTerms terms[vectors];
    for (int v = 0; v < vectors; ++v) terms[v] = ColumnTerms::of(weights, block * kBlockColumns + v * kLanes);

    const int64_t width = outputs_of_block(gated);
    const int64_t column = block * width, count = IsPlain ? width : std::min(width, output.columns - column);
    const int64_t element_bytes = output.is_bf16 ? 2 : 4;
    // Rows of the output are too far apart for the processor to fetch ahead by itself.
    const char* ahead = static_cast<char*>(output.data) + ((first + kRowsAhead) * output.stride + column) * element_bytes;
    for (int64_t row = 0; row < rows; ++row, ahead += output.stride * element_bytes) {
      Floats values[vectors];
#pragma GCC unroll 16
      for (int v = 0; v < vectors; ++v) {
        Sums sum = sums[v / kTileVectors * kPanelSums + row * kTileVectors + v % kTileVectors];
        if (Format::is_folded(row, v % kTileVectors))
          sum = Sums(Bits(sum) - Bits(terms[v].sum) - load<uint32_t>(&row_scales[row].offset));
        values[v] = Format::decode(sum, row_scales[row], terms[v]);
      }
      if (!IsPlain && weights.clipping) {
#pragma GCC unroll 16
        for (int v = 0; v < vectors; ++v) values[v] = clipped(values[v], weights.clipping + 2);
      }
      if (gated) {
#pragma GCC unroll 8
        for (int v = 0; v < vectors / 2; ++v) values[v] = activate<kind>(values[v]) * values[v + vectors / 2];
      } else {
#pragma GCC unroll 16
        for (int v = 0; v < vectors; ++v) values[v] = activate<kind>(values[v]);
      }
      if (!IsPlain && times.columns) {
        Floats factors[vectors];
        read_row(times, first + row, column, count, reinterpret_cast<float*>(factors), kBlockColumns);
#pragma GCC unroll 16
        for (int v = 0; v < vectors; ++v) values[v] *= factors[v];
      }
      const auto write = [&](int64_t count) VITPACK_INLINE_LAMBDA {
        const float* results = reinterpret_cast<const float*>(values);
        fetch_bytes(ahead, count * (output.is_bf16 ? 2 : 4));
        if (accumulate)
          add_to_row(output, first + row, column, count, results);
        else
          write_row(output, first + row, column, count, results);
      };
      count == kBlockColumns ? write(kBlockColumns) : write(count);  // the first is unrolled
    }
  }
};
