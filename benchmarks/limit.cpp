// The cores' limit: a build's own multiply-add instruction in a loop, with nothing else to do.
#include CORE_SOURCE

template <class Format>
double operations_per_second(int threads) {
  constexpr int chains = kTileRows * kTileVectors;
  constexpr int64_t rounds = 20'000'000;
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
  {
    typename Format::Sums sums[chains] = {};
    Ints a = Ints(splat(1.2345678f)), b = Ints(splat(1.3579e-9f));
    for (int64_t round = 0; round < rounds; ++round)
#pragma GCC unroll 24
      for (int chain = 0; chain < chains; ++chain) {
        sums[chain] = Format::dot(sums[chain], a, b);
        asm volatile("" : "+v"(sums[chain]), "+v"(a), "+v"(b));
      }
  }
  return 2.0 * Format::kPerWord * kLanes * chains * rounds * threads / (omp_get_wtime() - start);
}

VITPACK_EXPORT double vitpack_limit(int precision, int threads) {
  if (precision == kInt8) return operations_per_second<Int8>(threads);
  return precision == kBfloat16 ? operations_per_second<Bfloat16>(threads)
                                : operations_per_second<Float32>(threads);
}
