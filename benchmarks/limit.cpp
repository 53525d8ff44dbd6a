// The cores' limit: a build's own multiply-add instructions in a loop, with nothing else to do.
#include <chrono>
#include CORE_SOURCE

template <class Format>
double operations_per_second(int threads) {
  constexpr int64_t rounds = 20'000'000;
  const auto start = std::chrono::steady_clock::now();
  for_each_task(threads, threads, [](int64_t, int) {
    Tile<Format> tile;
    tile.clear();
    Ints a = Ints(splat(1.2345678f)), b[kTileVectors];
    std::fill_n(b, kTileVectors, Ints(splat(1.3579e-9f)));
    for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 6
      for (auto& row : tile.sums) Format::dot(row, a, b);
      tile.for_each([](auto& sum, int, int) { asm volatile("" : "+v"(sum)); });
    }
  });
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return 2.0 * Format::kPerWord * kTileRows * kTileColumns * rounds * threads / seconds;
}

VITPACK_EXPORT int64_t vitpack_limit(Precision precision, int64_t threads) {
  return with_format(precision, [=](auto format) { return int64_t(operations_per_second<decltype(format)>(threads)); });
}
