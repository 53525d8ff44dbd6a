// Attention over packed items, with a running softmax over blocks of keys.
//
// Scores and results are held transposed, one query to a lane. The softmax then needs no sums
// across lanes, head widths need no padding to a vector, and no query affects another's bits.
#pragma once
#include <limits>

#include "attention_operands.h"
#include "parallel.h"

template <class Format>
class HeadAttention {
  using Sums = typename Format::Sums;
  static constexpr int kPerWord = Format::kPerWord;
  static constexpr int kTileRows = Format::kTileRows, kTileVectors = Format::kTileVectors;
  static constexpr int kTileColumns = Format::kTileColumns;
  static constexpr bool kScaled = HeadOperands<Format>::kScaled;
  // A task's panels of queries share each block of keys and values while it is in cache.
  static constexpr int kTaskPanels = 128 / kTileColumns;
  static constexpr float kMasked = -std::numeric_limits<float>::infinity();

  struct Panel {
    int64_t first, count;
    Word* queries;    // [word of channels][query]
    Floats* results;  // [channel][query]
    Floats scales[kTileVectors], peaks[kTileVectors], totals[kTileVectors];
  };

  // What the results so far and those of a new block of keys are each multiplied by.
  struct Blend {
    Floats old[kTileVectors], fresh[kTileVectors];
  };

 public:
  static int64_t run(const Attention& call, const Workspace& workspace) {
    int64_t most_keys = 0, most_queries = 0;
    for (int64_t i = 0; i < call.span_count; ++i) {
      most_keys = std::max(most_keys, call.spans[i].keys);
      most_queries = std::max(most_queries, call.spans[i].queries);
    }
    const int64_t thread_bytes = HeadAttention(call, most_keys, nullptr).scratch.used;
    if (workspace.bytes < workspace.threads * thread_bytes) return workspace.threads * thread_bytes;

    // A thread packs keys and values when it reaches a new head.
    constexpr int task_queries = kTaskPanels * kTileColumns;
    const int64_t per_head = divide_up(most_queries, task_queries);
    struct alignas(64) {
      int64_t head = -1;
    } packed[kMostThreads];
    for_each_task(call.span_count * call.heads * per_head, workspace.threads, [&](int64_t task, int thread) {
      const int64_t head = task / per_head, first = task % per_head * task_queries;
      const Span& span = call.spans[head / call.heads];
      if (first >= span.queries) return;
      HeadAttention self(call, most_keys, workspace.data + thread * thread_bytes);
      const int64_t column = head % call.heads * self.head.width;
      if (std::exchange(packed[thread].head, head) != head) self.head.pack_keys_and_values(span, column);
      self.attend(span, column, first, std::min<int64_t>(first + task_queries, span.queries));
    });
    return 0;
  }

 private:
  HeadAttention(const Attention& call, int64_t most_keys, char* memory)
      : call(call), scratch{memory}, head(call, most_keys, scratch) {
    scores = scratch.take<Floats>(kKeyBlock * kTileVectors);
    for (Panel& panel : panels) {
      panel.queries = scratch.take<Word>(head.key_words * kTileColumns);
      panel.results = scratch.take<Floats>(head.row_width * kTileVectors);
    }
  }

  void attend(const Span& span, int64_t column, int64_t first, int64_t end) {
    Panel* const last = panels + divide_up(end - first, kTileColumns);
    for (Panel* panel = panels; panel < last; ++panel, first += kTileColumns) {
      panel->first = first;
      panel->count = std::min<int64_t>(kTileColumns, end - first);
      head.pack_queries(span.first_query + first, column, panel->count, panel->queries,
                        reinterpret_cast<float*>(panel->scales));
      std::fill_n(panel->peaks, kTileVectors, splat(kMasked));
      std::fill_n(panel->totals, kTileVectors, Floats{});
      std::fill_n(panel->results, head.row_width * kTileVectors, Floats{});
    }
    for (int64_t key = 0; key < span.keys; key += kKeyBlock)
      for (Panel* panel = panels; panel < last; ++panel) {
        const int64_t kv_length = call.causal ? std::min(span.keys, panel->first + panel->count) : span.keys;
        if (key < kv_length) add_block(*panel, key, std::min<int64_t>(kKeyBlock, kv_length - key));
      }
    for (Panel* panel = panels; panel < last; ++panel)
      head.write_results(span.first_query + panel->first, column, panel->count, panel->results, panel->totals);
  }

  template <int Vectors = kTileVectors>
  void add_block(Panel& panel, int64_t first_key, int64_t count) const {
    if constexpr (Vectors > 1)
      if (panel.count <= (Vectors - 1) * kLanes) return add_block<Vectors - 1>(panel, first_key, count);
    const int64_t padded = round_up(count, kTileRows);
    score<Vectors>(panel, first_key, padded);
    std::fill(scores + count * kTileVectors, scores + padded * kTileVectors, splat(kMasked));
    if (call.causal) hide_later_keys<Vectors>(first_key, count, panel.first);
    Blend blend;
    softmax<Vectors>(panel, padded, blend);
    add_values<Vectors>(panel, first_key, padded, blend);
  }

  static VITPACK_INLINE Floats scaled(Sums sums, const float& scale) {
    if constexpr (kScaled)
      return to_floats(sums) * scale;
    else
      return sums;
  }

  template <int Vectors>
  __attribute__((noinline)) void score(const Panel& panel, int64_t first_key, int64_t count) const {
    constexpr int at_once = 4;  // the words past a head's width are zeros
    const int64_t stride = head.key_words, words = round_up(divide_up(head.width, kPerWord), at_once);
    for (int64_t key = 0; key < count; key += kTileRows) {
      // The values are read across their rows, which the processor does not foresee.
      const Word* values = head.values + (first_key + key) / kPerWord * head.row_width;
      for (int64_t word = 0; word < kTileRows / kPerWord * head.row_width; word += kLineWords)
        __builtin_prefetch(values + word, 0, 2);
      Tile<Format, Vectors> tile;
      tile.clear();
      const Word* a = head.keys + (first_key + key) * stride;
      const Ints* b = reinterpret_cast<const Ints*>(panel.queries);
      const Word* const end = a + words;
      do {
        Format::template add_along<at_once>(tile.sums, a, stride, b);
        b += at_once * kTileVectors;
      } while ((a += at_once) != end);
      Floats* to = scores + key * kTileVectors;
      const float* scales = head.key_scales + first_key + key;
      tile.for_each([=](Sums& sum, int row, int v) { to[row * kTileVectors + v] = scaled(sum, scales[row]); });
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
  // They are taken from the block's own peak, so that integers keep their digits in every block.
  template <int Vectors>
  __attribute__((noinline)) void softmax(Panel& panel, int64_t count, Blend& blend) const {
    Floats* const block = scores;
    Floats peak[Vectors], factor[Vectors], total[Vectors] = {};
    for (int v = 0; v < Vectors; ++v) {
      peak[v] = splat(std::numeric_limits<float>::lowest());  // finite, for a query that sees no key here
      factor[v] = panel.scales[v] * (float(call.scale) * kLog2E);
    }
    for (int64_t key = 0; key < count; key += 2)
      for (int v = 0; v < Vectors; ++v)
        peak[v] = larger(larger(block[key * kTileVectors + v], block[(key + 1) * kTileVectors + v]), peak[v]);
    for (int64_t key = 0; key < count; key += kPerWord)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        Floats weights[kPerWord];
        for (int k = 0; k < kPerWord; ++k) {
          const Floats below = block[(key + k) * kTileVectors + v] - peak[v];
          weights[k] = kScaled ? rough_power_of_two(multiply_add(below, factor[v], splat(kLog2TopWeight)))
                               : power_of_two(below * factor[v]);
          total[v] += weights[k];
        }
        block[key / kPerWord * kTileVectors + v] = Floats(Format::join(weights));
      }
    for (int v = 0; v < Vectors; ++v) {
      const Floats highest = larger(peak[v], panel.peaks[v]);
      const auto share = [&](Floats own) { return own == highest ? splat(1.f) : power_of_two((own - highest) * factor[v]); };
      blend.old[v] = share(panel.peaks[v]);
      blend.fresh[v] = share(peak[v]);
      panel.totals[v] = multiply_add(panel.totals[v], blend.old[v], total[v] * blend.fresh[v]);
      panel.peaks[v] = highest;
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void add_values(const Panel& panel, int64_t first_key, int64_t count,
                                            const Blend& blend) const {
    constexpr int at_once = kTileRows / kPerWord;
    const int64_t stride = head.row_width;
    for (int64_t channel = 0; channel < head.width; channel += kTileRows) {
      Tile<Format, Vectors> tile;
      tile.clear();
      const Word* a = head.values + first_key / kPerWord * stride + channel;
      const Ints* b = reinterpret_cast<const Ints*>(scores);
      const Ints* const end = b + count / kPerWord * kTileVectors;
      do {
#pragma GCC unroll 6
        for (int word = 0; word < at_once; ++word, a += stride) Format::add_across(tile.sums, a, b + word * kTileVectors);
      } while ((b += at_once * kTileVectors) != end);
      Floats* results = panel.results + channel * kTileVectors;
      const float* scales = head.value_scales + first_key / kKeyBlock * stride + channel;
      tile.for_each([&](Sums& sum, int row, int v) {
        Floats& result = results[row * kTileVectors + v];
        result = multiply_add(result, blend.old[v], scaled(sum, scales[row]) * blend.fresh[v]);
      });
    }
  }

  const Attention& call;
  BumpAllocator scratch;
  const HeadOperands<Format> head;
  Floats* scores;  // [key][query], then [word of keys][query]
  Panel panels[kTaskPanels];
};
