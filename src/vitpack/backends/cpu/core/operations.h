// Chooses the code for each operation's precision.
#pragma once
#include "attention.h"
#include "floats.h"
#include "int16.h"
#include "linear.h"
#include "norm.h"
#ifdef VITPACK_HAS_DOT_INT8
#include "int8.h"
#else
#include "int8_grouped.h"
#endif

template <class Use>
auto with_format(Precision precision, Use use) {
  if (precision == kInt8) return use(Int8{});
  if (precision == kInt16) return use(Int16{});
  return precision == kBfloat16 ? use(Bfloat16{}) : use(Float32{});
}

template <class Use>
auto with_attention_format([[maybe_unused]] Precision precision, Use use) {
#ifdef VITPACK_HAS_DOT_INT16
  if (precision == kInt16) return use(Int16{});
#endif
#ifdef VITPACK_HAS_BF16
  if (precision == kBfloat16) return use(Bfloat16On<Bfloat16AttentionKernel>{});
#endif
  return use(Float32{});
}

inline Scratch scratch_for(const LinearCall& call) {
  return with_format(call.weights.precision, [&](auto format) { return Linear<decltype(format)>::scratch_for(call); });
}

inline void run(const LinearCall& call, const Team& team) {
  with_format(call.weights.precision, [&](auto format) { Linear<decltype(format)>::run(call, team); });
}

inline Scratch scratch_for(const AttentionCall& call) {
  return with_attention_format(call.precision, [&](auto format) { return HeadAttention<decltype(format)>::scratch_for(call); });
}

inline void run(const AttentionCall& call, const Team& team) {
  with_attention_format(call.precision, [&](auto format) { HeadAttention<decltype(format)>::run(call, team); });
}
