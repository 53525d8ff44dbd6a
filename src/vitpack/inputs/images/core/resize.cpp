// Separable resampling of pixels of four bytes, in AVX2, with the same results as Pillow.
//
// A result is clip((2^21 + sum of byte * weight) >> 22). A weight is too wide for a 16-bit
// product, so it is held as high * 2^11 + low and the two sums are joined at the end.
// Every image buffer must be followed by 32 spare bytes: vectors run past the end of a row.

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "../../../backends/cpu/core/system.h"

namespace {

constexpr int FRACTION_BITS = 22, LOW_BITS = 11, PIXEL_BYTES = 4;
constexpr double PI = 3.14159265358979323846;

// The inputs of one output. Its weights are `taps` high parts, then `taps` low parts.
struct Span {
  int32_t first, count;
};

double sinc(double x) { return x == 0 ? 1 : std::sin(x * PI) / (x * PI); }

// Each filter has a radius of its own: bilinear 1, bicubic 2, Lanczos 3.
double filter(int64_t radius, double x) {
  if (radius == 3) return -3 <= x && x < 3 ? sinc(x) * sinc(x / 3) : 0;
  x = std::abs(x);
  if (x >= radius) return 0;
  if (radius == 1) return 1 - x;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

template <class T>
T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void store(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

struct Sum {
  __v8su high{}, low{};  // as __m256i, GCC copies and spills them in the loops

  void add(__m256i levels, __m256i high_weights, __m256i low_weights) {
    high += (__v8su)_mm256_madd_epi16(levels, high_weights);
    low += (__v8su)_mm256_madd_epi16(levels, low_weights);
  }

  __m256i total() const { return (__m256i)((high << LOW_BITS) + low); }
};

__m256i rounded_words(__m256i first, __m256i second) {
  const __m256i half = _mm256_set1_epi32(1 << (FRACTION_BITS - 1));
  return _mm256_packs_epi32(_mm256_srai_epi32(_mm256_add_epi32(first, half), FRACTION_BITS),
                            _mm256_srai_epi32(_mm256_add_epi32(second, half), FRACTION_BITS));
}

// One output pixel for each of four rows, which share the loads of the weights.
__m128i four_pixels(const uint8_t* const rows[4], Span span, const int16_t* weights, int64_t taps) {
  const __m256i by_channel =
      _mm256_setr_epi8(0, -1, 4, -1, 8, -1, 12, -1, 1, -1, 5, -1, 9, -1, 13, -1,  //
                       2, -1, 6, -1, 10, -1, 14, -1, 3, -1, 7, -1, 11, -1, 15, -1);
  Sum sums[4];
  for (int64_t tap = 0; tap < span.count; tap += 4) {
    const __m256i high = _mm256_set1_epi64x(load<int64_t>(weights + tap));
    const __m256i low = _mm256_set1_epi64x(load<int64_t>(weights + taps + tap));
    for (int row = 0; row < 4; ++row) {
      const __m128i pixels = load<__m128i>(rows[row] + (span.first + tap) * PIXEL_BYTES);
      sums[row].add(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(pixels), by_channel), high, low);
    }
  }
  const __m256i words = rounded_words(_mm256_hadd_epi32(sums[0].total(), sums[1].total()),
                                      _mm256_hadd_epi32(sums[2].total(), sums[3].total()));
  const __m128i red_green = _mm256_castsi256_si128(words), blue = _mm256_extracti128_si256(words, 1);
  return _mm_packus_epi16(_mm_unpacklo_epi32(red_green, blue), _mm_unpackhi_epi32(red_green, blue));
}

// 32 bytes of one output row, from `count` rows that begin at `top`.
__m256i eight_pixels(const uint8_t* top, int64_t stride, int64_t count, const int16_t* weights,
                     int64_t taps) {
  const __m256i zero = _mm256_setzero_si256();
  Sum sums[4];
  for (int64_t tap = 0; tap < count; tap += 2) {
    const __m256i high = _mm256_set1_epi32(load<int32_t>(weights + tap));
    const __m256i low = _mm256_set1_epi32(load<int32_t>(weights + taps + tap));
    const __m256i upper = load<__m256i>(top + tap * stride);
    const __m256i lower = load<__m256i>(top + std::min(tap + 1, count - 1) * stride);
    const __m256i left = _mm256_unpacklo_epi8(upper, lower);
    const __m256i right = _mm256_unpackhi_epi8(upper, lower);
    sums[0].add(_mm256_unpacklo_epi8(left, zero), high, low);
    sums[1].add(_mm256_unpackhi_epi8(left, zero), high, low);
    sums[2].add(_mm256_unpacklo_epi8(right, zero), high, low);
    sums[3].add(_mm256_unpackhi_epi8(right, zero), high, low);
  }
  return _mm256_packus_epi16(rounded_words(sums[0].total(), sums[1].total()),
                             rounded_words(sums[2].total(), sums[3].total()));
}

}  // namespace

// `weights` comes zeroed, and `taps` is a multiple of four that holds the longest span.
// The order of these operations decides the last bit of a weight.
VITPACK_EXPORT void vitpack_plan(int64_t inputs, int64_t radius, int64_t outputs, Span* spans,
                                 int16_t* weights, int64_t taps) {
  const double scale = double(inputs) / outputs, stretch = std::max(scale, 1.0);
  const double reach = radius * stretch, step = 1 / stretch;
  for (int64_t output = 0; output < outputs; ++output, weights += 2 * taps) {
    const double centre = (output + 0.5) * scale;
    const int32_t first = std::max<int64_t>(centre - reach + 0.5, 0);
    const int32_t count = std::min<int64_t>(centre + reach + 0.5, inputs) - first;
    const auto weight = [&](int tap) { return filter(radius, (first + tap - centre + 0.5) * step); };
    double total = 0;
    for (int tap = 0; tap < count; ++tap) total += weight(tap);
    for (int tap = 0; tap < count; ++tap) {
      const double share = weight(tap) / total * (1 << FRACTION_BITS);
      const int32_t fixed = share + std::copysign(0.5, share);
      weights[tap] = fixed >> LOW_BITS;
      weights[taps + tap] = fixed & ((1 << LOW_BITS) - 1);
    }
    spans[output] = {first, count};
  }
}

// From `height` rows of `width` pixels to as many rows of `outputs`.
VITPACK_EXPORT void vitpack_across(const uint8_t* source, uint8_t* target, int64_t width, int64_t height,
                                   int64_t outputs, const Span* spans, const int16_t* weights, int64_t taps) {
  for (int64_t top = 0; top < height; top += 4) {
    const uint8_t* from[4];
    uint8_t* to[4];
    for (int row = 0; row < 4; ++row) {
      const int64_t index = std::min(top + row, height - 1);
      from[row] = source + index * width * PIXEL_BYTES;
      to[row] = target + index * outputs * PIXEL_BYTES;
    }
    for (int64_t x = 0; x < outputs; ++x) {
      const __v4si pixels = (__v4si)four_pixels(from, spans[x], weights + x * 2 * taps, taps);
      for (int row = 0; row < 4; ++row) store<int32_t>(to[row] + x * PIXEL_BYTES, pixels[row]);
    }
  }
}

// To `outputs` rows of `width` pixels. `source` holds the image from row `top` on.
VITPACK_EXPORT void vitpack_down(const uint8_t* source, uint8_t* target, int64_t width, int64_t top,
                                 int64_t outputs, const Span* spans, const int16_t* weights, int64_t taps) {
  const int64_t stride = width * PIXEL_BYTES;
  for (int64_t y = 0; y < outputs; ++y, weights += 2 * taps) {
    const uint8_t* from = source + (spans[y].first - top) * stride;
    for (int64_t x = 0; x < stride; x += 32)
      store(target + y * stride + x, eight_pixels(from + x, stride, spans[y].count, weights, taps));
  }
}
