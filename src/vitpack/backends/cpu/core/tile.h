// The register tile that all matmuls share, and the layout of its operands.
//
// Whatever the format, an operand is a run of 32-bit words along the inner dimension, and a word
// holds kPerWord values. The inner dimension is padded to 64 values, and cut into lines of 16 words.
//
// Weights:  [panel of kTileColumns columns][line][word][column]
// Inputs:   [tile of kTileRows rows][line][row][word]
// So the inner loop reads both from start to end, and a row is written a cache line at a time.
// A format's kernel gives the tile its shape, and may reorder the words within a line.
#pragma once
#include "abi.h"
#include "kernel.h"

constexpr int kDepthUnit = 64;

inline int64_t padded_depth(int64_t depth) { return round_up(depth, kDepthUnit); }

// A quantized row stands for scale * quantized + offset. Int16 has no offsets, and keeps the excess
// of winograd.h in place of `offset` and `sum`.
struct InputScale {
  float scale = 1, offset = 0;
};

struct WeightScale {
  float scale = 1, sum = 0;  // the sum of the quantized values, which multiplies an input's offset
};

// What turns the sums of one vector of columns into results.
struct ColumnTerms {
  Floats scale, sum, bias;

  static ColumnTerms of(const Weights& weights, int64_t column) {
    return {load<Floats>(weights.scales + column), load<Floats>(weights.sums + column),
            load<Floats>(weights.bias + column)};
  }
};

inline float inverse_or_zero(float scale) { return scale > 1e-30f ? 1.f / scale : 0.f; }

// Squares below this have lost digits, and a length from them could not rule out an overflow.
constexpr float kLeastSquare = 1e-30f;

// What a format has unless it says otherwise: lines of nothing but values.
template <class Format, class Kernel, int PerWord>
struct WordFormat : Kernel {
  using Kernel::kTileRows, Kernel::kTileVectors;
  static constexpr int kPerWord = PerWord;
  static constexpr int kLineValues = kLineWords * kPerWord;
  static constexpr int kInputLineWords = kTileRows * kLineWords;  // of a whole tile
  static constexpr int kWeightLineWords = kLineWords;             // of one column
  static constexpr bool kWidensWeights = false;

  // Writes convert(row) as lines that start `line_stride` words apart. It may overwrite the row.
  template <class Convert>
  static VITPACK_INLINE void write_lines(const float* row, int64_t depth, Word* to, int64_t line_stride,
                                         Convert convert) {
    for (const float* end = row + depth; row < end; to += line_stride)
#pragma GCC unroll 4
      for (int word = 0; word < kLineWords; word += kLanes, row += kLanes * kPerWord) {
        Floats values[kPerWord];
#pragma GCC unroll 4
        for (int v = 0; v < kPerWord; ++v) values[v] = load<Floats>(row + v * kLanes);
        store(to + word, convert(values));
      }
  }
};

// For 16-bit numbers that no instruction multiplies faster than float32. Weights are kept two to a
// word, and widened a panel at a time by Format::low_half and Format::high_half.
template <class Format>
struct WidenedFormat : WordFormat<Format, Float32Kernel, 1> {
  static constexpr int kWeightLineWords = kLineWords / 2;
  static constexpr bool kWidensWeights = true;

  static void widen(const Ints* from, int64_t lines, Ints* to) {
    constexpr int vectors = Float32Kernel::kTileVectors;
    for (int64_t word = 0; word < lines * kWeightLineWords; ++word, from += vectors, to += 2 * vectors)
      for (int v = 0; v < vectors; ++v) {
        to[v] = Ints(Format::low_half(from[v]));
        to[v + vectors] = Ints(Format::high_half(from[v]));
      }
  }
};
