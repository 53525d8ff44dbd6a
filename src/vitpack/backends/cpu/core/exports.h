// The functions that Python calls. Each build includes this after its own primitives.
#pragma once
#include "attention.h"
#include "floats.h"
#include "int16.h"
#include "linear.h"
#include "system.h"
#ifdef VITPACK_HAS_DOT_INT8
#include "int8.h"
#else
#include "int8_grouped.h"
#endif

template <class Run>
int64_t with_format(Precision precision, Run run) {
  if (precision == kInt8) return run(Int8{});
  if (precision == kInt16) return run(Int16{});
  return precision == kBfloat16 ? run(Bfloat16{}) : run(Float32{});
}

VITPACK_EXPORT int64_t vitpack_column_bytes(Precision precision, int64_t inputs) {
  return with_format(precision, [&](auto format) { return words_of_column<decltype(format)>(inputs); }) * sizeof(Word);
}

VITPACK_EXPORT int64_t vitpack_pack(const Matrix* source, const Weights* weights, const Workspace* workspace) {
  return with_format(weights->precision, [&](auto format) {
    return pack_weights<decltype(format)>(*source, *weights, *workspace);
  });
}

VITPACK_EXPORT int64_t vitpack_linear(const Matrix* input, const Norm* norm, const Weights* weights,
                                      Activation activation, int64_t accumulate, const Matrix* output,
                                      const Workspace* workspace) {
  const LinearCall call{*input, *output, *norm, *weights, activation, accumulate != 0};
  return with_format(weights->precision,
                     [&](auto format) { return Linear<decltype(format)>::run(call, *workspace); });
}

VITPACK_EXPORT int64_t vitpack_norm(const Matrix* input, const Norm* norm, const Matrix* output,
                                    const Workspace* workspace) {
  const int64_t width = input->columns, padded = padded_depth(width);
  const int64_t needed = workspace->threads * padded * sizeof(float);
  if (workspace->bytes < needed) return needed;
  for_each_task(input->rows, workspace->threads, [&](int64_t index, int thread) {
    float* row = reinterpret_cast<float*>(workspace->data) + thread * padded;
    read_row(*input, index, 0, width, row, padded);
    normalize_row(row, width, *norm);
    write_row(*output, index, 0, width, row);
  });
  return 0;
}

VITPACK_EXPORT int64_t vitpack_attention(const Attention* call, const Workspace* workspace) {
#ifdef VITPACK_HAS_DOT_INT16
  if (call->precision == kInt16) return HeadAttention<Int16>::run(*call, *workspace);
#endif
#ifdef VITPACK_HAS_BF16
  if (call->precision == kBfloat16) return HeadAttention<Bfloat16On<Bfloat16AttentionKernel>>::run(*call, *workspace);
#endif
  return HeadAttention<Float32>::run(*call, *workspace);
}
