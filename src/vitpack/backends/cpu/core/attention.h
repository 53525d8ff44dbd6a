// Attention over packed items, with a running softmax over blocks of keys.
//
// Scores and results are held transposed, one query to a lane. The softmax then needs no sums
// across lanes, head widths need no padding to a vector, and no query affects another's bits.
#pragma once
#include <limits>

#include "formats.h"
#include "parallel.h"

template <class Format>
class HeadAttention {
  static constexpr int kPerWord = Format::kPerWord;
  static constexpr int kKeyBlock = 16 * kTileRows;
  static constexpr int kRowsAhead = 12;  // rows lie too far apart for the processor to foresee
  static constexpr float kMasked = -std::numeric_limits<float>::infinity();

 public:
  static int64_t run(const Attention& call, const Workspace& workspace) {
    int64_t most_keys = 0, most_queries = 0;
    for (int64_t i = 0; i < call.span_count; ++i) {
      most_keys = std::max(most_keys, call.spans[i].keys);
      most_queries = std::max(most_queries, call.spans[i].queries);
    }
    const int64_t thread_bytes = HeadAttention(call, most_keys, nullptr).used;
    if (workspace.bytes < workspace.threads * thread_bytes) return workspace.threads * thread_bytes;

    // A task is one panel of queries. A thread packs keys and values when it reaches a new head.
    const int64_t panels = divide_up(most_queries, kTileColumns);
    struct alignas(64) {
      int64_t head = -1;
    } packed[kMostThreads];
    for_each_task(call.span_count * call.heads * panels, workspace.threads, [&](int64_t task, int thread) {
      const int64_t head = task / panels, first = task % panels * kTileColumns;
      const Span& span = call.spans[head / call.heads];
      if (first >= span.queries) return;
      HeadAttention self(call, most_keys, workspace.data + thread * thread_bytes);
      const int64_t column = head % call.heads * self.width;
      if (std::exchange(packed[thread].head, head) != head) self.pack_keys_and_values(span, column);
      self.attend(span, column, first, std::min<int64_t>(kTileColumns, span.queries - first));
    });
    return 0;
  }

 private:
  HeadAttention(const Attention& call, int64_t most_keys, char* memory)
      : call(call),
        width(call.queries.columns / call.heads),
        row_width(round_up(round_up(width, kTileRows), kLanes)),
        key_words(round_up(width, kLanes) / kPerWord) {
    const auto take = [&](int64_t words) {
      const uintptr_t start = reinterpret_cast<uintptr_t>(memory) + used;
      used += round_up(words * sizeof(Word), 64);
      return reinterpret_cast<Word*>(start);
    };
    const int64_t key_rows = round_up(most_keys, kTileRows);
    rows = reinterpret_cast<float*>(take((kLanes + 1) * row_width));
    keys = take(key_rows * key_words);
    values = take(key_rows / kPerWord * row_width);
    queries = take(round_up(key_words, kLanes) * kTileColumns);
    scores = reinterpret_cast<Floats*>(take(kKeyBlock * kTileColumns));
    results = reinterpret_cast<Floats*>(take(row_width * kTileColumns));
  }

  // Reads one head of a query or key, applies its rotary position and encodes it as words.
  void encode_rotated(const Matrix& from, int64_t row, int64_t column, Word* to) const {
    if (!call.cosines && kPerWord == 1)
      return read_row(from, row, column, width, reinterpret_cast<float*>(to), key_words);
    float* __restrict x = rows;
    read_row(from, row, column, width, x, key_words * kPerWord);
    if (call.cosines) {
      const int64_t half = width / 2;
      const float *cosines = call.cosines + row * half, *sines = call.sines + row * half;
      for (int64_t i = 0; i < half; ++i) {
        const float a = x[i], b = x[i + half];
        x[i] = a * cosines[i] - b * sines[i];
        x[i + half] = b * cosines[i] + a * sines[i];
      }
    }
    for (int64_t i = 0, end = key_words * kPerWord; i < end; i += kLanes)
      Format::put(to + i / kPerWord, load<Floats>(x + i));
  }

  void fetch(const Matrix& from, int64_t row, int64_t column) const {
    const int64_t element_bytes = from.is_bf16 ? 2 : 4;
    const char* start = static_cast<const char*>(from.data) +
                        (std::min(row, from.rows - 1) * from.stride + column) * element_bytes;
    for (int64_t byte = 0; byte < width * element_bytes; byte += 64) __builtin_prefetch(start + byte);
  }

  void pack_keys_and_values(const Span& span, int64_t column) const {
    for (int64_t key = 0; key < round_up(span.keys, kTileRows); key += kPerWord) {
      for (int64_t k = key; k < key + kPerWord; ++k) {
        fetch(call.keys, span.first_key + k + kRowsAhead, column);
        fetch(call.values, span.first_key + k + kRowsAhead, column);
        if (k < span.keys)
          encode_rotated(call.keys, span.first_key + k, column, keys + k * key_words);
        else
          std::fill_n(keys + k * key_words, key_words, 0);
      }
      for (int k = 0; k < kPerWord; ++k) {
        const int64_t row = std::min(key + k, span.keys - 1);  // a repeat gets no weight
        read_row(call.values, span.first_key + row, column, width, rows + k * row_width, row_width);
      }
      for (int64_t i = 0; i < row_width; i += kLanes) {
        Floats group[kPerWord];
        for (int k = 0; k < kPerWord; ++k) group[k] = load<Floats>(rows + k * row_width + i);
        store(values + key / kPerWord * row_width + i, Format::join(group));
      }
    }
  }

  template <int Vectors = kTileVectors>
  void attend(const Span& span, int64_t column, int64_t first, int64_t count) const {
    if constexpr (Vectors > 1)
      if (count <= (Vectors - 1) * kLanes) return attend<Vectors - 1>(span, column, first, count);

    pack_queries(span.first_query + first, column, count);
    Floats peaks[Vectors], totals[Vectors] = {}, decays[Vectors];
    std::fill_n(peaks, Vectors, splat(kMasked));
    const int64_t visible = call.causal ? std::min(span.keys, first + count) : span.keys;
    for (int64_t key = 0; key < visible; key += kKeyBlock) {
      const int64_t real = std::min<int64_t>(kKeyBlock, visible - key), padded = round_up(real, kTileRows);
      score<Vectors>(key, padded);
      std::fill(scores + real * kTileVectors, scores + padded * kTileVectors, splat(kMasked));
      if (call.causal) hide_later_keys<Vectors>(key, real, first);
      soften<Vectors>(padded, peaks, totals, decays);
      gather<Vectors>(key, padded, decays);
    }
    write_results(span.first_query + first, column, count, totals);
  }

  void pack_queries(int64_t first_row, int64_t column, int64_t count) const {
    Word* const encoded = reinterpret_cast<Word*>(rows + row_width);
    const int64_t step = row_width;
    for (int64_t first = 0; first < count; first += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        fetch(call.queries, first_row + first + lane + kRowsAhead, column);
        fetch(call.output, first_row + first + lane, column);
        const int64_t query = std::min(first + lane, count - 1);
        encode_rotated(call.queries, first_row + query, column, encoded + lane * step);
      }
      for (int64_t word = 0; word < key_words; word += kLanes)
        copy_transposed(encoded + word, step, queries + word * kTileColumns + first, kTileColumns);
    }
  }

  static void copy_transposed(const void* from, int64_t from_step, void* to, int64_t to_step) {
    Floats square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(static_cast<const Word*>(from) + i * from_step);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) store(static_cast<Word*>(to) + i * to_step, square[i]);
  }

  template <int Vectors>
  __attribute__((noinline)) void score(int64_t first_key, int64_t count) const {
    const int64_t step = key_words, words = divide_up(width, kPerWord);
    for (int64_t key = 0; key < count; key += kTileRows) {
      Tile<Format, Vectors> tile;
      tile.for_each([](Floats& sum, int, int) { sum = Floats{}; });
      const Word* a = keys + (first_key + key) * step;
      const Ints* b = reinterpret_cast<const Ints*>(queries);
      for (const Word* end = a + words;; b += kTileVectors) {
        tile.add_products(a, step, b);
        if (++a == end) break;
      }
      Floats* to = scores + key * kTileVectors;
      tile.for_each([=](Floats& sum, int at, int) { to[at] = sum; });
    }
  }

  template <int Vectors>
  void hide_later_keys(int64_t first_key, int64_t count, int64_t first_query) const {
    for (int64_t key = std::max<int64_t>(0, first_query - first_key); key < count; ++key)
      for (int v = 0; v < Vectors; ++v) {
        Floats& score = scores[key * kTileVectors + v];
        const Ints query = lane_numbers() + int32_t(first_query + v * kLanes);
        score = query < int32_t(first_key + key) ? splat(kMasked) : score;
      }
  }

  // Replaces the scores by their exponentials, encoded as words, and updates the running sums.
  template <int Vectors>
  __attribute__((noinline)) void soften(int64_t count, Floats* peaks, Floats* totals, Floats* decays) const {
    const float scale = float(call.scale) * kLog2E;
    Floats* const block = scores;
    Floats peak[Vectors], total[Vectors] = {};
    for (int v = 0; v < Vectors; ++v) peak[v] = peaks[v];
    for (int64_t key = 0; key < count; key += 2)
      for (int v = 0; v < Vectors; ++v)
        peak[v] = larger(larger(block[key * kTileVectors + v], block[(key + 1) * kTileVectors + v]), peak[v]);
    for (int64_t key = 0; key < count; key += kPerWord)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        Floats weights[kPerWord];
        for (int k = 0; k < kPerWord; ++k) {
          weights[k] = power_of_two((block[(key + k) * kTileVectors + v] - peak[v]) * scale);
          total[v] += weights[k];
        }
        block[key / kPerWord * kTileVectors + v] = Floats(Format::join(weights));
      }
    for (int v = 0; v < Vectors; ++v) {
      decays[v] = peaks[v] == peak[v] ? splat(1.f) : power_of_two((peaks[v] - peak[v]) * scale);
      totals[v] = multiply_add(totals[v], decays[v], total[v]);
      peaks[v] = peak[v];
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void gather(int64_t first_key, int64_t count, const Floats* decays) const {
    const int64_t step = row_width, words = count / kPerWord;
    for (int64_t channel = 0; channel < width; channel += kTileRows) {
      Floats* sums = results + channel * kTileVectors;
      Tile<Format, Vectors> tile;
      if (first_key == 0)
        tile.for_each([](Floats& sum, int, int) { sum = Floats{}; });
      else
        tile.for_each([=](Floats& sum, int at, int v) { sum = sums[at] * decays[v]; });
      const Word* a = values + first_key / kPerWord * step + channel;
      const Ints* b = reinterpret_cast<const Ints*>(scores);
      for (const Ints* end = b + words * kTileVectors;; a += step) {
        tile.add_products(a, 1, b);
        if ((b += kTileVectors) == end) break;
      }
      tile.for_each([=](Floats& sum, int at, int) { sums[at] = sum; });
    }
  }

  void write_results(int64_t first_row, int64_t column, int64_t count, const Floats* totals) const {
    float* const block = rows;
    const int64_t step = row_width;
    for (int64_t first = 0; first < count; first += kLanes) {
      const Floats inverse = 1.f / totals[first / kLanes];
      Floats* const sums = results + first / kLanes;
      for (int64_t channel = 0, end = width; channel < end; ++channel) sums[channel * kTileVectors] *= inverse;
      for (int64_t channel = 0; channel < width; channel += kLanes)
        copy_transposed(sums + channel * kTileVectors, kTileColumns, block + channel, step);
      for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, count - first); ++lane)
        write_row(call.output, first_row + first + lane, column, width, block + lane * step);
    }
  }

  const Attention& call;
  const int64_t width, row_width, key_words;
  int64_t used = 0;
  float* rows;      // [lane][channel], for one row or one vector of rows in passing
  Word* keys;       // [key][word of channels]
  Word* values;     // [word of keys][channel]
  Word* queries;    // [word of channels][query]
  Floats* scores;   // [key][query], then [word of keys][query]
  Floats* results;  // [channel][query]
};
