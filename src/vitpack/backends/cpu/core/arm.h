// The operations that need an Arm instruction, on NEON's 128 bits.
#pragma once
#include <arm_neon.h>

#define VITPACK_LANES 4
#include "vectors.h"

VITPACK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

VITPACK_INLINE Floats square_root(Floats x) { return Floats(vsqrtq_f32(float32x4_t(x))); }
VITPACK_INLINE Ints round_to_ints(Floats x) { return Ints(vcvtnq_s32_f32(float32x4_t(x))); }

VITPACK_INLINE Ints load_halves(const uint16_t* from) { return Ints(vmovl_u16(load<uint16x4_t>(from))); }
VITPACK_INLINE void store_halves(uint16_t* to, Ints values) { store(to, vmovn_u32(uint32x4_t(values))); }

// Two vectors as int16, and four as int8: end to end, and saturated.
VITPACK_INLINE Ints pack_int16(const Ints* values) {
  return Ints(vqmovn_high_s32(vqmovn_s32(int32x4_t(values[0])), int32x4_t(values[1])));
}

VITPACK_INLINE Ints pack_int8(const Ints* values) {
  return Ints(vqmovn_high_s16(vqmovn_s16(int16x8_t(pack_int16(values))), int16x8_t(pack_int16(values + 2))));
}

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define VITPACK_HAS_BF16
VITPACK_INLINE uint16x4_t round_to_bf16(Floats values) {
  uint16x4_t halves;
  asm("bfcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(values));
  return halves;
}

VITPACK_INLINE void store_bf16(uint16_t* to, Floats values) { store(to, round_to_bf16(values)); }

VITPACK_INLINE Ints pair_bf16(Floats low, Floats high) {
  const uint16x4_t a = round_to_bf16(low), b = round_to_bf16(high);
  return Ints(vzip1q_u16(vcombine_u16(a, a), vcombine_u16(b, b)));
}
#endif

#include "arm_kernels.h"
