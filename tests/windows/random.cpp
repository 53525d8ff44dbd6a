// bcryptprimitives.dll, which Rust's standard library needs and Wine 8 lacks.

// This is RtlGenRandom.
extern "C" __declspec(dllimport) unsigned char SystemFunction036(void *bytes, unsigned long count);

extern "C" __declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) {
  return SystemFunction036(bytes, count);
}
