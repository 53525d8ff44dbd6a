// The cores' limit: a build's own multiply-add instructions in a loop, with nothing else to do.
#include <chrono>

#include "core.cpp"

template <class Format>
double operations_per_second(int threads) {
  constexpr int64_t rounds = 5'000'000, words = 4;
  const auto start = std::chrono::steady_clock::now();
  for_each_task(threads, threads, [](int64_t, int) {
    Tile<Format> tile;
    tile.clear();
    Ints a[Format::kTileRows], b[words * Format::kTileVectors];
    std::fill(std::begin(a), std::end(a), Ints(splat(1.2345678f)));
    std::fill(std::begin(b), std::end(b), Ints(splat(1.3579e-9f)));
#ifdef __aarch64__  // its kernels load their own operands
    for (int64_t round = 0; round < rounds; ++round)
      Format::template add_along<words>(tile.sums, reinterpret_cast<const Word*>(a), words, b);
#else
    for (int64_t word = 0; word < rounds * words; ++word) {
#pragma GCC unroll 6
      for (auto& row : tile.sums) Format::dot(row, a[0], b);
      tile.for_each([](auto& sum, int, int) { asm volatile("" : "+v"(sum)); });
    }
#endif
  });
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return 2.0 * Format::kPerWord * Format::kTileRows * Format::kTileColumns * rounds * words * threads / seconds;
}

VITPACK_EXPORT int64_t vitpack_limit(Precision precision, int64_t threads) {
  return with_format(precision, [=](auto format) { return int64_t(operations_per_second<decltype(format)>(threads)); });
}
