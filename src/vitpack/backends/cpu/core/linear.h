// A linear layer: norm, matmul, scales, bias, activation, gate and residual in one call.
//
// Each output is summed in the order of the inner dimension by one thread, so its bits depend
// neither on the other rows nor on the number of threads.
#pragma once
#include "functions.h"
#include "packing.h"

struct LinearCall {
  Matrix input, output;
  Norm norm;
  Weights weights;
  Activation activation;
  bool accumulate;
};

// A task is a block of outputs. A panel of this many lines, 24 KB on x86, stays in the first-level
// cache while the block's tiles pass.
constexpr int kBlockColumns = 64;
constexpr int kBlockTiles = kLanes == 16 ? 33 : 22;
constexpr int kDepthLines = kLanes == 16 ? 6 : 24;

template <class Format>
class Linear {
  using Sums = typename Format::Sums;
  static constexpr int kTileRows = Format::kTileRows, kTileVectors = Format::kTileVectors;
  static constexpr int kTileColumns = Format::kTileColumns;
  static constexpr int kPanels = kBlockColumns / kTileColumns;
  static constexpr int kTileSums = kTileRows * kTileVectors;
  static constexpr int kPanelSums = kBlockTiles * kTileSums;
  static constexpr int kPanelLineBytes = Format::kWeightLineWords * kTileColumns * sizeof(Word);
  static constexpr int kRowsAhead = 8;
  // Enough that the tiles of half a block fetch a whole panel between them.
  static constexpr int kFetchesPerLine = divide_up(kPanelLineBytes / 64, kBlockTiles / 2);

  struct Scratch {
    Sums sums[kPanels * kPanelSums];
    Ints widened[Format::kWidensWeights ? kDepthLines * kLineWords * kTileVectors : 1];
  };

 public:
  static int64_t run(const LinearCall& call, const Workspace& workspace) {
    const int64_t threads = workspace.threads, depth = padded_depth(call.input.columns);
    const int64_t lines = depth / Format::kLineValues, tiles = divide_up(call.input.rows, kTileRows);
    const int64_t thread_bytes = round_up(std::max<int64_t>(sizeof(Scratch), row_buffer_floats(depth) * sizeof(float)), 64);
    const int64_t input_bytes = tiles * lines * Format::kInputLineWords * sizeof(Word);
    const int64_t needed = threads * thread_bytes + input_bytes + tiles * kTileRows * sizeof(InputScale);
    if (workspace.bytes < needed) return needed;
    char* shared = workspace.data + threads * thread_bytes;
    const Linear self{call, lines, reinterpret_cast<Word*>(shared), reinterpret_cast<InputScale*>(shared + input_bytes)};

    for_each_task(tiles, threads, [&](int64_t tile, int thread) {
      pack_tile<Format>(call.input, call.norm, tile * kTileRows,
                        reinterpret_cast<float*>(workspace.data + thread * thread_bytes), self.tile_at(tile, 0),
                        self.scales + tile * kTileRows);
    });

    // Blocks are as tall as the caches allow, unless that leaves a thread without a few tasks.
    const int64_t across = call.weights.columns / kBlockColumns;
    const int64_t down = std::min(tiles, std::max(divide_up(tiles, kBlockTiles), divide_up(4 * threads, across)));
    for_each_task(down * across, threads, [&](int64_t task, int thread) {
      const int64_t first = tiles * (task / across) / down, end = tiles * (task / across + 1) / down;
      Scratch& scratch = *reinterpret_cast<Scratch*>(workspace.data + thread * thread_bytes);
      self.multiply_block(first, end - first, task % across, (task + 1) % across, scratch);
      self.finish_block(first, end - first, task % across, scratch);
    });
    return 0;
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

  __attribute__((noinline)) static void multiply_tile(const Word* a, const Ints* b, int64_t lines, Sums* sums,
                                                      bool first, const char* upcoming) {
    Format::multiply(a, b, lines, sums, first, [&]() VITPACK_INLINE_LAMBDA {
#pragma GCC unroll 16
      for (int fetch = 0; fetch < kFetchesPerLine; ++fetch) __builtin_prefetch(upcoming + 64 * fetch, 0, 2);
      upcoming += 64 * kFetchesPerLine;
    });
  }

  void multiply_block(int64_t first_tile, int64_t tiles, int64_t block, int64_t next_block, Scratch& scratch) const {
    const int64_t even_depth = divide_up(lines, divide_up(lines, kDepthLines));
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
        const int64_t share = depth * kFetchesPerLine * 64, last_share = (depth * kPanelLineBytes - 1) / share;
        for (int64_t tile = 0; tile < tiles; ++tile)
          multiply_tile(tile_at(first_tile + tile, line), b, depth, scratch.sums + panel * kPanelSums + tile * kTileSums,
                        line == 0, upcoming + std::min(tile, last_share) * share);
      }
    }
  }

  void finish_block(int64_t first_tile, int64_t tiles, int64_t block, const Scratch& scratch) const {
    const int64_t first = first_tile * kTileRows;
    const int64_t rows = std::min(tiles * kTileRows, call.input.rows - first);
    switch (call.activation) {
      case kIdentity: return finish_rows<kIdentity>(first, rows, block, scratch.sums);
      case kGelu: return finish_rows<kGelu>(first, rows, block, scratch.sums);
      case kGeluTanh: return finish_rows<kGeluTanh>(first, rows, block, scratch.sums);
      case kQuickGelu: return finish_rows<kQuickGelu>(first, rows, block, scratch.sums);
      case kSilu: return finish_rows<kSilu>(first, rows, block, scratch.sums);
    }
  }

  template <Activation kind>
  __attribute__((noinline)) void finish_rows(int64_t first, int64_t rows, int64_t block, const Sums* sums) const {
    constexpr int vectors = kBlockColumns / kLanes;
    // Copies, which the compiler knows that no store changes.
    const Weights weights = call.weights;
    const Matrix output = call.output;
    const bool accumulate = call.accumulate;
    const InputScale* const row_scales = scales + first;
    ColumnTerms terms[vectors];
    for (int v = 0; v < vectors; ++v) terms[v] = ColumnTerms::of(weights, block * kBlockColumns + v * kLanes);

    const int64_t width = weights.gated ? kBlockColumns / 2 : kBlockColumns;
    const int64_t column = block * width, count = std::min(width, output.columns - column);
    const int64_t element_bytes = output.is_bf16 ? 2 : 4;
    // Rows of the output are too far apart for the processor to fetch ahead by itself.
    const char* ahead = static_cast<char*>(output.data) + ((first + kRowsAhead) * output.stride + column) * element_bytes;
    for (int64_t row = 0; row < rows; ++row, ahead += output.stride * element_bytes) {
      Floats values[vectors];
#pragma GCC unroll 16
      for (int v = 0; v < vectors; ++v) {
        const Sums sum = sums[v / kTileVectors * kPanelSums + row * kTileVectors + v % kTileVectors];
        values[v] = Format::decode(sum, row_scales[row], terms[v]);
      }
      if (weights.gated) {
#pragma GCC unroll 8
        for (int v = 0; v < vectors / 2; ++v) values[v] = activate<kind>(values[v]) * values[v + vectors / 2];
      } else {
#pragma GCC unroll 16
        for (int v = 0; v < vectors; ++v) values[v] = activate<kind>(values[v]);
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
