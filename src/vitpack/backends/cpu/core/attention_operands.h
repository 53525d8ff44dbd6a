// One head's queries, keys and values, with their norms and rotary positions applied, in a format's words.
//
// In int16, a query or key is scaled to the length of the largest value. Attention weights go up to 2^14 within a
// block of keys, and each channel of that block's values is scaled to the length that then keeps
// their product within 32 bits.
#pragma once
#include "int16.h"

constexpr int kLog2TopWeight = 14;

// Hands out scratch memory. With none, it only counts.
struct BumpAllocator {
  char* memory;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(memory) + used;
    used += round_up(count * sizeof(T), 64);
    return reinterpret_cast<T*>(start);
  }
};

template <class Format>
class HeadOperands {
  static constexpr int kPerWord = Format::kPerWord;
  static constexpr int kTileRows = Format::kTileRows, kTileVectors = Format::kTileVectors;
  static constexpr int kTileColumns = Format::kTileColumns;
  // Rows lie too far apart for the processor to foresee, and would crowd a few sets of the first-level cache.
  static constexpr int kRowsAhead = 24;

 public:
  static constexpr bool kScaled = std::is_same_v<Format, Int16>, kFolded = Format::kFolds;
  static constexpr int kKeyBlock = round_up(100, kTileRows);  // two hold the tokens of a 14 x 14 grid

  HeadOperands(const AttentionCall& call, int64_t most_keys, BumpAllocator& scratch)
      : call(call),
        width(call.head_dim),
        row_width(row_width_of(width)),
        key_words(key_words_of(width)),
        row(scratch.take<float>(kLanes * kPerWord * std::max(key_words, row_width))),
        lanes(scratch.take<Word>(kLanes * row_width)),
        keys(scratch.take<Word>(round_up(most_keys, kTileRows) * key_words)),
        values(scratch.take<Word>(round_up(most_keys, kTileRows) / kPerWord * row_width)),
        key_scales(scratch.take<float>(round_up(most_keys, kTileRows))),
        value_scales(scratch.take<float>(divide_up(most_keys, kKeyBlock) * row_width)),
        key_excess(scratch.take<uint32_t>(kFolded * round_up(most_keys, kTileRows))),
        value_excess(scratch.take<uint32_t>(kFolded * divide_up(most_keys, kKeyBlock) * row_width)),
        is_packed(scratch.take<bool>(divide_up(most_keys, kKeyBlock))) {}

  void forget_keys(const Span& span) const { std::fill_n(is_packed, divide_up(span.keys, kKeyBlock), false); }

  // The block of keys and values that begins at `first`.
  void pack_keys_once(const Span& span, int64_t column, int64_t first) const {
    if (std::exchange(is_packed[first / kKeyBlock], true)) return;
    const int64_t count = std::min<int64_t>(kKeyBlock, span.keys - first);
    with_width([&](int64_t width) VITPACK_INLINE_LAMBDA {
      pack_keys(width, span.first_key + first, count, column, first);
      pack_values(width, span.first_key + first, count, column, values + first / kPerWord * row_width,
                  value_scales + first / kKeyBlock * row_width);
    });
    if constexpr (kScaled) {  // integer weights cannot carry a key's NaN to the results, so this scale does
      float nan_or_zero = 0;
      for (int64_t key = first; key < first + count; ++key) nan_or_zero += key_scales[key] * 0.f;
      for (int64_t channel = 0; channel < width; ++channel) value_scales[first / kKeyBlock * row_width + channel] += nan_or_zero;
    }
    if constexpr (kFolded)
      for (int64_t channel = 0; channel < row_width; channel += kLanes) {
        const Ints* words = reinterpret_cast<const Ints*>(values + first / kPerWord * row_width + channel);
        store(value_excess + first / kKeyBlock * row_width + channel,
              Format::excess_of_lanes(words, round_up(count, kTileRows) / kPerWord, row_width / kLanes));
      }
  }

  // As [word of channels][query], with each query's scale.
  void pack_queries(int64_t first_row, int64_t column, int64_t count, Word* to, float* scales) const {
    for (int64_t first = 0; first < count; first += kLanes) {
      const int64_t rows = std::min<int64_t>(kLanes, count - first);
      with_width([&](int64_t width) VITPACK_INLINE_LAMBDA {
        store(scales + first, encode(width, call.queries, call.query_norm, call.output, first_row + first, rows, column));
        pack_rows(width, rows, kLanes, load<Floats>(scales + first), lanes, row_width);
      });
      for (int64_t word = 0; word < key_words; word += kLanes)
        copy_transposed(lanes + word, row_width, to + word * kTileColumns + first, kTileColumns);
    }
  }

  // From [channel][query], each query's results divided by its total.
  void write_results(int64_t first_row, int64_t column, int64_t count, Floats* results, const Floats* totals) const {
    float* const block = reinterpret_cast<float*>(lanes);
    for (int64_t first = 0; first < count; first += kLanes) {
      const Floats inverse = 1.f / totals[first / kLanes];
      Floats* const sums = results + first / kLanes;
      for (int64_t channel = 0; channel < width; ++channel) sums[channel * kTileVectors] *= inverse;
      for (int64_t channel = 0; channel < width; channel += kLanes)
        copy_transposed(sums + channel * kTileVectors, kTileColumns, block + channel, row_width);
      with_width([&, output = call.output](int64_t width) VITPACK_INLINE_LAMBDA {
        for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, count - first); ++lane)
          write_row(output, first_row + first + lane, column, width, block + lane * row_width_of(width));
      });
    }
  }

  const AttentionCall& call;
  const int64_t width, row_width, key_words;
  float* const row;          // scratch space for kLanes rows
  Word* const lanes;         // scratch space, as [lane][channel]
  Word* const keys;          // [key][word of channels]
  Word* const values;        // [word of keys][channel]
  float* const key_scales;    // [key]
  float* const value_scales;  // [block of keys][channel]
  uint32_t *const key_excess, *const value_excess;  // laid out as the scales; see winograd.h
  bool* const is_packed;      // [block of keys]

  static constexpr int64_t row_width_of(int64_t width) { return round_up(round_up(width, kTileRows), kLanes); }
  static constexpr int64_t key_words_of(int64_t width) { return round_up(divide_up(width, kPerWord), kLanes); }

 private:
  // A head is only a few vectors wide, so a loop along it costs more than its work, unless it is unrolled.
  template <class Use>
  VITPACK_INLINE void with_width(Use use) const {
    width == 32 ? use(32) : width == 64 ? use(64) : use(width);
  }

  VITPACK_INLINE void pack_keys(int64_t width, int64_t first_row, int64_t count, int64_t column, int64_t first_key) const {
    const int64_t words = key_words_of(width), padded = round_up(count, kTileRows);
    for (int64_t first = 0; first < count; first += kLanes) {
      const int64_t rows = std::min<int64_t>(kLanes, count - first), key = first_key + first;
      const Floats scales = encode(width, call.keys, call.key_norm, call.values, first_row + first, rows, column);
      pack_rows(width, rows, rows, scales, keys + key * words, words);
      for (int64_t lane = 0; lane < rows; ++lane) key_scales[key + lane] = scales[lane];
    }
    // The padding is masked.
    std::fill(keys + (first_key + count) * words, keys + (first_key + padded) * words, 0);
    std::fill(key_scales + first_key + count, key_scales + first_key + padded, 0.f);
    if constexpr (kFolded)
      for (int64_t key = first_key; key < first_key + padded; ++key)
        key_excess[key] = Format::excess_of_row(keys + key * words, words, kLineWords);
  }

  // Reads one head of up to kLanes queries or keys into `row`, and returns their scales. It also
  // fetches the same rows of `next`.
  VITPACK_INLINE Floats encode(int64_t width, const Matrix from, const Norm norm, const Matrix next, int64_t first_row,
                               int64_t rows, int64_t column) const {
    const int64_t padded = key_words_of(width) * kPerWord, half = width / 2;
    const bool rotates = call.cosines.columns;
    float* __restrict x = row;
    Floats squares[kLanes];
    for (int64_t lane = 0, index = first_row; lane < rows; ++lane, ++index, x += padded) {
      fetch_row<kSecondLevel>(from, index + kRowsAhead, column, width);
      fetch_row<kSecondLevel>(next, index, column, width);
      read_row(from, index, column, width, x, padded);
      if (norm.weight) normalize_row(x, width, norm);
      if (rotates) {
        const float *cosines = floats_at(call.cosines, index), *sines = floats_at(call.sines, index);
        for (int64_t i = 0; i < half; ++i) {
          const float a = x[i], b = x[i + half];
          x[i] = a * cosines[i] - b * sines[i];
          x[i + half] = b * cosines[i] + a * sines[i];
        }
      }
      if constexpr (kScaled) {
        Floats sums = {};
        for (int64_t i = 0; i < padded; i += kLanes) sums = multiply_add(load<Floats>(x + i), load<Floats>(x + i), sums);
        squares[lane] = sums;
      }
    }
    if constexpr (kScaled) {
      std::fill(squares + rows, squares + kLanes, squares[0]);
      return square_root(sum_each(squares) + kLeastSquare) * (1 / (Format::kLargest - 1));
    }
    return splat(1.f);
  }

  // Writes `count` rows of words from the `rows` that were encoded. Any further ones repeat the first.
  VITPACK_INLINE void pack_rows(int64_t width, int64_t rows, int64_t count, Floats scales, Word* to, int64_t stride) const {
    const int64_t padded = key_words_of(width) * kPerWord;
    const float* const encoded = row;
    const Floats inverses = 1.f / scales;
    for (int64_t lane = 0; lane < count; ++lane, to += stride) {
      const float* const x = encoded + (lane < rows ? lane : 0) * padded;
      for (int64_t i = 0; i < padded; i += kLanes * kPerWord) {
        Floats parts[kPerWord];
        for (int v = 0; v < kPerWord; ++v) parts[v] = load<Floats>(x + i + v * kLanes) * inverses[lane];
        store(to + i / kPerWord, Format::pack(parts));
      }
    }
  }

  VITPACK_INLINE void pack_values(int64_t width, int64_t first_row, int64_t count, int64_t column, Word* to, float* scales) const {
    const int64_t padded = round_up(count, kTileRows), row_width = row_width_of(width);
    const Matrix from = call.values;
    const Norm norm = call.value_norm;
    float* const row = this->row;
    const auto read = [&](int64_t key, float* into) VITPACK_INLINE_LAMBDA {  // padding repeats the last value, and gets no weight
      read_row(from, first_row + std::min(key, count - 1), column, width, into, row_width);
      if (norm.weight) normalize_row(into, width, norm);
    };
    float* const inverses = reinterpret_cast<float*>(lanes);
    if constexpr (kScaled) {
      std::fill_n(scales, row_width, kLeastSquare);
      for (int64_t key = 0; key < count; ++key) {
        read(key, row);
        for (int64_t i = 0; i < row_width; i += kLanes) {
          const Floats x = load<Floats>(row + i);
          store(scales + i, multiply_add(x, x, load<Floats>(scales + i)));
        }
      }
      const float weights_length = ((1 << kLog2TopWeight) + 2) * std::sqrt(float(kKeyBlock));
      const float length = length_before_rounding(0x1p31f / weights_length, kKeyBlock);
      for (int64_t i = 0; i < row_width; i += kLanes) {
        const Floats scale = square_root(load<Floats>(scales + i)) / length;
        store(scales + i, scale);
        store(inverses + i, 1.f / scale);
      }
    }
    for (int64_t key = 0; key < padded; key += kPerWord, to += row_width) {
      for (int k = 0; k < kPerWord; ++k) read(key + k, row + k * row_width);
      for (int64_t i = 0; i < row_width; i += kLanes) {
        Floats group[kPerWord];
        for (int k = 0; k < kPerWord; ++k) {
          group[k] = load<Floats>(row + k * row_width + i);
          if constexpr (kScaled) group[k] *= load<Floats>(inverses + i);
        }
        store(to + i, Format::join(group));
      }
    }
  }
};
