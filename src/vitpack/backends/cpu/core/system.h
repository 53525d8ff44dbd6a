// All that differs between Linux, macOS and Windows.
#pragma once
#include <cstdint>

#ifdef _WIN32
#define VITPACK_EXPORT extern "C" __declspec(dllexport)
inline int after_fork_in_child(void (*)()) { return 0; }
#else
#include <pthread.h>
#define VITPACK_EXPORT extern "C" __attribute__((visibility("default")))
inline int after_fork_in_child(void (*run)()) { return pthread_atfork(nullptr, nullptr, run); }
#endif

#if defined(__x86_64__) && defined(__linux__)
// Linux ends a process that uses AMX without asking: arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA).
inline bool system_grants_tiles() {
  int64_t result = 158;
  asm volatile("syscall" : "+a"(result) : "D"(0x1023), "S"(18) : "rcx", "r11", "memory");
  return result == 0;
}
#else
inline bool system_grants_tiles() { return true; }
#endif

#ifdef __aarch64__
// Each system's name for a feature of an Arm processor, which a program cannot ask itself.
struct ArmFeature {
  uint32_t hwcap, bit;
  const char* sysctl;
  uint32_t windows;
};

#if defined(_WIN32)
extern "C" __declspec(dllimport) int IsProcessorFeaturePresent(unsigned long feature);

inline bool system_reports(ArmFeature feature) { return IsProcessorFeaturePresent(feature.windows); }
inline bool is_apple_silicon() { return false; }
#elif defined(__APPLE__)
#include <sys/sysctl.h>

inline bool system_reports(ArmFeature feature) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(feature.sysctl, &present, &size, nullptr, 0) == 0 && present;
}
inline bool is_apple_silicon() { return true; }
#else
#include <sys/auxv.h>

inline bool system_reports(ArmFeature feature) { return getauxval(feature.hwcap) >> feature.bit & 1; }

// As in a container on a Mac.
inline bool is_apple_silicon() {
  constexpr uint64_t readable_ids = 1 << 11, apple = 0x61;
  uint64_t id = 0;
  if (getauxval(AT_HWCAP) & readable_ids) asm volatile("mrs %0, midr_el1" : "=r"(id));
  return (id >> 24 & 0xff) == apple;
}
#endif
#endif
