// What the cases need on a machine with no system. On one thread, the core asks for no more.
#include <cstddef>
#include <initializer_list>

#include "probe.cpp"

void run_cases();
void report(const char* name, const uint64_t* numbers, int count);

extern "C" {
int putchar(int letter) {
  asm volatile("outb %b0, $0xe9" : : "a"(letter));
  return letter;
}

void* memset(void* to, int value, size_t count) {
  void* at = to;
  asm volatile("rep stosb" : "+D"(at), "+c"(count) : "a"(value) : "memory");
  return to;
}

void* memcpy(void* to, const void* from, size_t count) {
  void* at = to;
  asm volatile("rep movsb" : "+D"(at), "+S"(from), "+c"(count) : : "memory");
  return to;
}

__attribute__((section(".entry"))) void start() {
  const uint64_t state = vitpack_saved_state();
  report("xcr0", &state, 1);
  for (uint32_t leaf : {1u, 7u, 0x80000001u})
    for (uint32_t subleaf = 0; subleaf < 2; ++subleaf)
      for (uint32_t index = 0; index < 4; ++index) {
        const uint64_t line[] = {leaf, subleaf, index, vitpack_cpuid(leaf, subleaf, index)};
        report("cpuid", line, 4);
      }
#ifndef PROBE_ONLY
  run_cases();
#endif
  report("end", nullptr, 0);
}
}
