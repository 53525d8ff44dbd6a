// Built for the plainest processor, so that any can be asked what it has. builds.py has the questions.
#include "system.h"

#ifdef __aarch64__
VITPACK_EXPORT int vitpack_arm_has(uint32_t hwcap, uint32_t bit, const char* sysctl, uint32_t windows) {
  return system_reports({hwcap, bit, sysctl, windows});
}

VITPACK_EXPORT int vitpack_is_apple_silicon() { return is_apple_silicon(); }
#else
#include <cpuid.h>

// One of the four registers that CPUID fills, or 0 if the processor has no such leaf.
VITPACK_EXPORT uint32_t vitpack_cpuid(uint32_t leaf, uint32_t subleaf, uint32_t index) {
  uint32_t r[4] = {};
  return __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3) ? r[index] : 0;
}

// XCR0: the registers that the operating system saves.
VITPACK_EXPORT uint32_t vitpack_saved_state() {
  if (!(vitpack_cpuid(1, 0, 2) & bit_OSXSAVE)) return 0;
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

VITPACK_EXPORT int vitpack_ask_for_tiles() { return system_grants_tiles(); }
#endif
