// One head's queries, keys and values, with rotary positions applied, in a format's words.
//
// In int16, a query or key is scaled to a length of 2^15. Attention weights go up to 2^14 within a
// block of keys, and each channel of that block's values is scaled to the length that then keeps
// their product within 32 bits.
#pragma once
#include "int16.h"

constexpr int kKeyBlock = 102;  // whole tiles, and two hold the tokens of a 14 x 14 grid
constexpr float kLog2TopWeight = 14;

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
  static_assert(kKeyBlock % kTileRows == 0);
  static constexpr int kRowsAhead = 12;  // rows lie too far apart for the processor to foresee

 public:
  static constexpr bool kScaled = std::is_same_v<Format, Int16>;

  HeadOperands(const Attention& call, int64_t most_keys, BumpAllocator& scratch)
      : call(call),
        width(call.queries.columns / call.heads),
        row_width(round_up(round_up(width, kTileRows), kLanes)),
        key_words(round_up(divide_up(width, kPerWord), kLanes)),
        row(scratch.take<float>(kPerWord * std::max(key_words, row_width))),
        lanes(scratch.take<Word>(kLanes * row_width)),
        keys(scratch.take<Word>(round_up(most_keys, kTileRows) * key_words)),
        values(scratch.take<Word>(round_up(most_keys, kTileRows) / kPerWord * row_width)),
        key_scales(scratch.take<float>(round_up(most_keys, kTileRows))),
        value_scales(scratch.take<float>(divide_up(most_keys, kKeyBlock) * row_width)) {}

  void pack_keys_and_values(const Span& span, int64_t column) const {
    for (int64_t key = 0; key < round_up(span.keys, kTileRows); ++key) {
      fetch(call.keys, span.first_key + key + kRowsAhead, column);
      fetch(call.values, span.first_key + key, column);
      const int64_t source = span.first_key + std::min(key, span.keys - 1);  // padding repeats the last key, and is masked
      key_scales[key] = encode(call.keys, source, column, keys + key * key_words);
    }
    for (int64_t key = 0; key < span.keys; key += kKeyBlock)
      pack_values(span.first_key + key, std::min<int64_t>(kKeyBlock, span.keys - key), column,
                  values + key / kPerWord * row_width, value_scales + key / kKeyBlock * row_width);
  }

  // As [word of channels][query], with each query's scale.
  void pack_queries(int64_t first_row, int64_t column, int64_t count, Word* to, float* scales) const {
    for (int64_t first = 0; first < count; first += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        fetch(call.queries, first_row + first + lane + kRowsAhead, column);
        fetch(call.output, first_row + first + lane, column);
        const int64_t source = first_row + std::min(first + lane, count - 1);
        scales[first + lane] = encode(call.queries, source, column, lanes + lane * row_width);
      }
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
      for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, count - first); ++lane)
        write_row(call.output, first_row + first + lane, column, width, block + lane * row_width);
    }
  }

  const Attention& call;
  const int64_t width, row_width, key_words;
  float* const row;          // scratch space for one row
  Word* const lanes;         // scratch space, as [lane][channel]
  Word* const keys;          // [key][word of channels]
  Word* const values;        // [word of keys][channel]
  float* const key_scales;    // [key]
  float* const value_scales;  // [block of keys][channel]

 private:
  VITPACK_INLINE void fetch(const Matrix& from, int64_t index, int64_t column) const {
    const int64_t element_bytes = from.is_bf16 ? 2 : 4;
    const char* start =
        static_cast<const char*>(from.data) + (std::min(index, from.rows - 1) * from.stride + column) * element_bytes;
    fetch_bytes(start, width * element_bytes);
  }

  // One head of a query or key. Returns its scale.
  VITPACK_INLINE float encode(const Matrix& from, int64_t index, int64_t column, Word* to) const {
    float* __restrict const x = row;
    const int64_t padded = key_words * kPerWord, half = width / 2;
    read_row(from, index, column, width, x, padded);
    if (call.cosines) {
      const float *cosines = call.cosines + index * half, *sines = call.sines + index * half;
      for (int64_t i = 0; i < half; ++i) {
        const float a = x[i], b = x[i + half];
        x[i] = a * cosines[i] - b * sines[i];
        x[i + half] = b * cosines[i] + a * sines[i];
      }
    }
    float scale = 1;
    if constexpr (kScaled) {
      Floats squares[2] = {};
      for (int64_t i = 0; i < padded; i += 2 * kLanes)
        for (int v = 0; v < 2; ++v) {
          const Floats part = load<Floats>(x + i + v * kLanes);
          squares[v] = multiply_add(part, part, squares[v]);
        }
      scale = std::sqrt(sum_lanes(squares[0] + squares[1]) + kLeastSquare) * (1 / 32766.f);
    }
    const float inverse = 1.f / scale;
    for (int64_t i = 0; i < padded; i += kLanes * kPerWord) {
      Floats parts[kPerWord];
      for (int v = 0; v < kPerWord; ++v) parts[v] = load<Floats>(x + i + v * kLanes) * inverse;
      store(to + i / kPerWord, Format::pack(parts));
    }
    return scale;
  }

  void pack_values(int64_t first_row, int64_t count, int64_t column, Word* to, float* scales) const {
    const int64_t padded = round_up(count, kTileRows);
    const auto read = [&](int64_t key, float* into) {  // padding repeats the last value, and gets no weight
      read_row(call.values, first_row + std::min(key, count - 1), column, width, into, row_width);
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
      const float weights_length = (std::exp2(kLog2TopWeight) + 2) * std::sqrt(float(kKeyBlock));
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
