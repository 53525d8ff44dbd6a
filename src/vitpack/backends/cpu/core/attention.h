// Attention over packed items, with a running softmax over blocks of keys.
//
// Scores and results are held transposed, one query to a lane. The softmax then needs no sums
// across lanes, head widths need no padding to a vector, and no query affects another's bits.
#pragma once
#include <limits>

#include "attention_operands.h"
#include "parallel.h"

constexpr int kValuesUnroll = kLanes == 8 ? 1 : 5;  // with AVX2's 16 registers, unrolling spills the sums

template <class Format>
class HeadAttention {
  using Sums = typename Format::Sums;
  static constexpr int kPerWord = Format::kPerWord;
  static constexpr int kTileRows = Format::kTileRows, kTileVectors = Format::kTileVectors;
  static constexpr int kTileColumns = Format::kTileColumns;
  static constexpr bool kScaled = HeadOperands<Format>::kScaled, kFolded = HeadOperands<Format>::kFolded;
  static constexpr int kKeyBlock = HeadOperands<Format>::kKeyBlock;
  // A task's panels of queries share each block of keys and values while it is in cache.
  static constexpr int kTaskPanels = 256 / kTileColumns;
  static constexpr float kMasked = -std::numeric_limits<float>::infinity();
  static constexpr float kLowest = std::numeric_limits<float>::lowest();  // the peak of a query that sees no key
  static constexpr float kMostRise = 12;  // of an exponent of two, above its base's

  struct Panel {
    int64_t first, count;
    Word* queries;    // [word of channels][query]
    Floats* results;  // [channel][query]
    Floats scales[kTileVectors], totals[kTileVectors];
    Floats bases[kTileVectors];  // the scores whose exponentials count as 1 in the results and totals
    Bits excess[kTileVectors];
  };

 public:
  static Scratch scratch_for(const AttentionCall& call) { return {HeadAttention(call, longest(call, &Span::keys), nullptr).scratch.used}; }

  static void run(const AttentionCall& call, const Team& team) {
    const Packing& packing = *call.packing;
    const int64_t most_keys = longest(call, &Span::keys), panels = divide_up(longest(call, &Span::queries), kTileColumns);
    const int64_t heads = call.queries.columns / call.head_dim, group = call.queries.columns / call.keys.columns;
    const int64_t task_panels = std::clamp<int64_t>(packing.count * heads * panels / (2 * team.size), 1, kTaskPanels);
    const int64_t per_head = divide_up(panels, task_panels), task_queries = task_panels * kTileColumns;
    for_each_task(packing.count * heads * per_head, team, [&](int64_t task, Seat& seat) {
      const int64_t head = task / per_head, first = task % per_head * task_queries;
      Span span = packing.spans[head / heads];
      if (first >= span.queries) return;
      span.first_query -= packing.origin;
      span.first_key -= packing.origin;
      HeadAttention self(call, most_keys, team.own(seat.thread));
      // A thread keeps the keys and values that it has packed until it reaches another head's.
      if (std::exchange(seat.held, head / group) != head / group) self.head.forget_keys(span);
      if (call.distance_bias) self.distance_bias = call.distance_bias + head % heads * (2 * call.reach + 1);
      self.attend(span, head % heads * call.head_dim, head % heads / group * call.head_dim, first,
                  std::min(first + task_queries, span.queries));
    });
  }

 private:
  static int64_t longest(const AttentionCall& call, int64_t Span::*length) {
    int64_t most = 0;
    for (int64_t i = 0; i < call.packing->count; ++i) most = std::max(most, call.packing->spans[i].*length);
    return most;
  }

  HeadAttention(const AttentionCall& call, int64_t most_keys, char* memory)
      : call(call), scratch{memory}, head(call, most_keys, scratch) {
    scores = scratch.take<Floats>(kKeyBlock * kTileVectors);
    for (Panel& panel : panels) {
      panel.queries = scratch.take<Word>(head.key_words * kTileColumns);
      panel.results = scratch.take<Floats>(head.row_width * kTileVectors);
    }
  }

  void attend(const Span& span, int64_t column, int64_t key_column, int64_t first, int64_t end) {
    Panel* const last = panels + divide_up(end - first, kTileColumns);
    for (Panel* panel = panels; panel < last; ++panel, first += kTileColumns) {
      panel->first = first;
      panel->count = std::min<int64_t>(kTileColumns, end - first);
      head.pack_queries(span.first_query + first, column, panel->count, panel->queries,
                        reinterpret_cast<float*>(panel->scales));
      find_excess(reinterpret_cast<const Ints*>(panel->queries), head.key_words, divide_up(panel->count, kLanes), panel->excess);
      std::fill_n(panel->bases, kTileVectors, splat(kLowest));
      std::fill_n(panel->totals, kTileVectors, Floats{});
      std::fill_n(panel->results, head.row_width * kTileVectors, Floats{});
    }
    const int64_t before = call.packing->window ? call.packing->window : span.keys + span.queries;
    const int64_t after = call.packing->causal ? 0 : before;
    const int64_t nearest = std::max<int64_t>(0, panels->first - before) / kKeyBlock * kKeyBlock;
    for (int64_t key = nearest; key < std::min(span.keys, end + after); key += kKeyBlock) {
      head.pack_keys_once(span, key_column, key);
      const int64_t whole = std::min<int64_t>(kKeyBlock, span.keys - key);
      for (Panel* panel = panels; panel < last; ++panel) {
        const int64_t seen = std::min(whole, panel->first + panel->count + after - key);
        // The values' excess is that of the whole block.
        if (seen > 0 && key + seen > panel->first - before) add_block(*panel, key, kFolded ? whole : seen, before, after);
      }
    }
    for (Panel* panel = panels; panel < last; ++panel)
      head.write_results(span.first_query + panel->first, column, panel->count, panel->results, panel->totals);
  }

  // A query sees the keys from `before` places before it to `after` places after it.
  // The usual head is compiled for its Width, since the multiply loops are quicker with constant strides.
  template <int Vectors = kTileVectors, int Width = 0>
  void add_block(Panel& panel, int64_t first_key, int64_t count, int64_t before, int64_t after) const {
    if constexpr (Vectors > 1 && !Width)
      if (panel.count <= (Vectors - 1) * kLanes) return add_block<Vectors - 1>(panel, first_key, count, before, after);
    if constexpr (Vectors == kTileVectors && !Width)
      if (head.width == 64) return add_block<Vectors, 64>(panel, first_key, count, before, after);
    const int64_t padded = round_up(count, kTileRows);
    Floats peaks[Vectors];
    score<Width>(panel, first_key, padded, peaks);
    std::fill(scores + count * kTileVectors, scores + padded * kTileVectors, splat(kMasked));
    const int64_t ahead = first_key - panel.first;
    if (distance_bias) add_distance_bias<Vectors>(panel, ahead, count);
    const bool has_far_keys = ahead + count - 1 > after || panel.count - 1 - ahead > before;
    if (has_far_keys) hide_far_keys<Vectors>(ahead, count, before, after);
    if (count < padded || distance_bias || has_far_keys) find_peaks(padded, peaks);
    Floats totals[Vectors], shares[Vectors];
    exponentiate(panel, padded, peaks, totals);
    weigh_block(panel, peaks, totals, shares);
    add_values<Width>(panel, first_key, padded, shares);
  }

  static VITPACK_INLINE void find_excess([[maybe_unused]] const Ints* words, [[maybe_unused]] int64_t count,
                                         [[maybe_unused]] int vectors, [[maybe_unused]] Bits* excess) {
    if constexpr (kFolded)
      for (int v = 0; v < vectors; ++v) excess[v] = -Format::excess_of_lanes(words + v, count, kTileVectors);
  }

  // Sums start at zero, less any excess.
  template <int Vectors>
  static VITPACK_INLINE void start(Tile<Format, Vectors>& tile, const uint32_t* of_rows, const Bits* of_columns) {
    tile.for_each([=](Sums& sum, int row, int v) { sum = Format::is_folded(row, v) ? Sums(of_columns[v] - of_rows[row]) : Sums{}; });
  }

  static VITPACK_INLINE Floats scaled(Sums sums, const float& scale) {
    if constexpr (kScaled)
      return to_floats(sums) * scale;
    else
      return sums;
  }

  template <int Width, int Vectors>
  __attribute__((noinline)) void score(const Panel& panel, int64_t first_key, int64_t count, Floats (&peaks)[Vectors]) const {
    constexpr int at_once = 4;  // the words past a head's width are zeros
    const int64_t stride = Width ? head.key_words_of(Width) : head.key_words;
    const int64_t words = round_up(divide_up(head.width, kPerWord), at_once);
    std::fill_n(peaks, Vectors, splat(kLowest));
    for (int64_t key = 0; key < count; key += kTileRows) {
      Tile<Format, Vectors> tile;
      start(tile, head.key_excess + first_key + key, panel.excess);
      const Word* a = head.keys + (first_key + key) * stride;
      const Ints* b = reinterpret_cast<const Ints*>(panel.queries);
      const Word* const end = a + words;
      // Keys and values are read across their rows, which the processor does not foresee.
      const Word* next_keys = a + 2 * kTileRows * stride;
      const Word* values = head.values + (first_key + key) / kPerWord * head.row_width;
      do {
        for (int word = 0; word < at_once * kTileRows; word += kLineWords) {
          __builtin_prefetch(next_keys + word);
          __builtin_prefetch(values + word, 0, 2);
        }
        next_keys += at_once * kTileRows, values += at_once * kTileRows;
        Format::template add_along<at_once>(tile.sums, a, stride, b);
        b += at_once * kTileVectors;
      } while ((a += at_once) != end);
      Floats* to = scores + key * kTileVectors;
      const float* scales = head.key_scales + first_key + key;
      float own_scales[kTileRows];
      std::copy_n(scales, kTileRows, own_scales);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        Floats peak = peaks[v];
#pragma GCC unroll 6
        for (int row = 0; row < kTileRows; ++row) {
          const Floats score = scaled(tile.sums[row][v], own_scales[row]);
          to[row * kTileVectors + v] = score;
          peak = larger(score, peak);
        }
        peaks[v] = peak;
      }
    }
  }

  // For scores that have changed since `score` found their peaks.
  template <int Vectors>
  void find_peaks(int64_t count, Floats (&peaks)[Vectors]) const {
    for (int v = 0; v < Vectors; ++v) {
      Floats peak = splat(kLowest);
      for (int64_t key = 0; key < count; key += 2)
        peak = larger(larger(scores[key * kTileVectors + v], scores[(key + 1) * kTileVectors + v]), peak);
      peaks[v] = peak;
    }
  }

  // The softmax multiplies the scores by their queries' scales, so the bias is divided by those.
  template <int Vectors>
  __attribute__((noinline)) void add_distance_bias(const Panel& panel, int64_t first_ahead, int64_t count) const {
    const int64_t last_start = 2 * call.reach + 1 - kLanes;
    for (int v = 0; v < Vectors; ++v) {
      const Floats inverse = 1.f / (panel.scales[v] * float(call.scale));
      for (int64_t key = 0; key < count; ++key) {
        const int64_t start = std::clamp<int64_t>(call.reach + v * kLanes - first_ahead - key, 0, last_start);
        Floats& score = scores[key * kTileVectors + v];
        score = multiply_add(load<Floats>(distance_bias + start), inverse, score);
      }
    }
  }

  template <int Vectors>
  void hide_far_keys(int32_t first_ahead, int32_t count, int32_t before, int32_t after) const {
    for (int32_t key = 0; key < count; ++key)
      for (int v = 0; v < Vectors; ++v) {
        Floats& score = scores[key * kTileVectors + v];
        const Ints ahead = first_ahead + key - v * kLanes - lane_numbers();
        score = Bits(ahead + before) > uint32_t(before + after) ? splat(kMasked) : score;
      }
  }

  // From a score to its exponent of two.
  VITPACK_INLINE Floats factor_of(const Panel& panel, int v) const { return panel.scales[v] * (float(call.scale) * kLog2E); }

  // Replaces the scores by their exponentials, encoded as words, and sums those.
  // They are taken from the block's own peak, so that integers keep their digits in every block.
  template <int Vectors>
  __attribute__((noinline)) void exponentiate(const Panel& panel, int64_t count, const Floats (&peaks)[Vectors],
                                              Floats (&totals)[Vectors]) const {
    Floats* const end = scores + count / kPerWord * kTileVectors;
    Floats peak[Vectors], factor[Vectors], floor[Vectors];
    Sums total[Vectors] = {};
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      peak[v] = peaks[v];
      factor[v] = factor_of(panel, v);
      if constexpr (kScaled) {
        factor[v] *= -Format::kHalving;
        floor[v] = Format::kLastExponent / factor[v];
      }
    }
    for (Floats *to = scores, *from = scores; to < end; to += kTileVectors, from += kPerWord * kTileVectors)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        Floats parts[kPerWord];
        for (int k = 0; k < kPerWord; ++k) {
          const Floats below = from[k * kTileVectors + v] - peak[v];
          if constexpr (kScaled)
            parts[k] = multiply_add(larger(below, floor[v]), factor[v], splat(kRounder));
          else
            total[v] += parts[k] = power_of_two(below * factor[v]);
        }
        if constexpr (kScaled)
          to[v] = Floats(Format::join_exponents(parts[0], parts[1]));
        else
          to[v] = Floats(Format::join(parts));
      }
    // In one loop with the above, each chain of instructions would be too long to overlap the next.
    if constexpr (kScaled)
      for (Floats* to = scores; to < end; to += kTileVectors) {
        Ints weights[Vectors];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) to[v] = Floats(weights[v] = Format::weights_of(Ints(to[v])));
        Format::dot(total, Ints{} + 0x10001, weights);
      }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) totals[v] = scaled(total[v], 1);
  }

  // Adds a block's totals to the running ones, and finds what its results are to be multiplied by.
  // A base moves only for a peak far above it, so the results so far seldom need scaling.
  template <int Vectors>
  void weigh_block(Panel& panel, const Floats (&peaks)[Vectors], const Floats* totals, Floats* shares) const {
    for (int v = 0; v < Vectors; ++v) {
      const Floats factor = factor_of(panel, v), old = panel.bases[v];
      const Floats base = (peaks[v] - old) * factor > kMostRise ? peaks[v] : old;
      const auto share = [&](Floats own) { return power_of_two((own - base) * factor); };
      if (sum_lanes(base == old ? Floats{} : splat(1.f)) > 0) {
        const Floats kept = base == old ? splat(1.f) : share(old);
        for (int64_t channel = 0; channel < head.width; ++channel) panel.results[channel * kTileVectors + v] *= kept;
        panel.totals[v] *= kept;
        panel.bases[v] = base;
      }
      shares[v] = share(peaks[v]);
      panel.totals[v] = multiply_add(totals[v], shares[v], panel.totals[v]);
    }
  }

  template <int Width, int Vectors>
  __attribute__((noinline)) void add_values(const Panel& panel, int64_t first_key, int64_t count,
                                            const Floats (&shares)[Vectors]) const {
    constexpr int at_once = kTileRows / kPerWord;
    const int64_t stride = Width ? head.row_width_of(Width) : head.row_width;
    Bits excess[Vectors];
    find_excess(reinterpret_cast<const Ints*>(scores), count / kPerWord, Vectors, excess);
    for (int64_t channel = 0; channel < head.width; channel += kTileRows) {
      Tile<Format, Vectors> tile;
      start(tile, head.value_excess + first_key / kKeyBlock * stride + channel, excess);
      const Word* a = head.values + first_key / kPerWord * stride + channel;
      const Ints* b = reinterpret_cast<const Ints*>(scores);
      const Ints* const end = b + count / kPerWord * kTileVectors;
#pragma GCC unroll kValuesUnroll
      for (; b != end; b += at_once * kTileVectors, a += at_once * stride)
        Format::template add_across<at_once>(tile.sums, a, stride, b);
      Floats* results = panel.results + channel * kTileVectors;
      const float* scales = head.value_scales + first_key / kKeyBlock * stride + channel;
      float own_scales[kTileRows];
      std::copy_n(scales, kTileRows, own_scales);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Floats share = shares[v];
#pragma GCC unroll 6
        for (int row = 0; row < kTileRows; ++row) {
          Floats& result = results[row * kTileVectors + v];
          result = multiply_add(scaled(tile.sums[row][v], own_scales[row]), share, result);
        }
      }
    }
  }

  const AttentionCall& call;
  BumpAllocator scratch;
  const HeadOperands<Format> head;
  Floats* scores;  // [key][query], then [word of keys][query]
  Panel panels[kTaskPanels];
  const float* distance_bias = nullptr;  // this head's
};
