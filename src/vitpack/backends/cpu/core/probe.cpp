// Built for plain x86-64, so that any processor can ask which of the other builds it may load.
// The compiler's checks include the operating system's support for the wider registers.

extern "C" __attribute__((visibility("default"))) int vitpack_instruction_level() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512vnni"))
    return 1;
  return __builtin_cpu_supports("avx512bf16") ? 3 : 2;
}
