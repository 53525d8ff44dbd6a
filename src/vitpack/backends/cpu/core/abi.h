// The structures that Python passes to the core. abi.py mirrors them field by field.
#pragma once
#include <cstdint>

enum Precision : int64_t { kFloat32, kBfloat16, kInt8, kInt16 };
enum Activation : int64_t { kIdentity, kGelu, kGeluTanh, kQuickGelu, kSilu };

struct Matrix {
  void* data;
  int64_t rows, columns;
  int64_t stride;   // elements from one row to the next
  int64_t is_bf16;  // else float32
};

struct Norm {
  const float* weight;  // null: no norm
  const float* bias;    // null: RMSNorm
  double epsilon;
};

// Every per-column array is padded to a multiple of 64.
struct Weights {
  void* panels;
  float* bias;
  float* scales;  // only the integer formats use them
  float* sums;    // the sum of each column's quantized values, where inputs have an offset
  int64_t columns;
  int64_t gated;  // each 64 columns are 32 gates, then the 32 values that they multiply
  Precision precision;
};

struct Span {
  int64_t first_query, queries, first_key, keys;
};

struct Attention {
  Matrix queries, keys, values, output;
  const Span* spans;
  const float* cosines;  // [rows, head_dim / 2], or null
  const float* sines;
  int64_t span_count, heads, causal;
  double scale;
  Precision precision;
};

// Scratch memory, aligned to 64 bytes. The core never allocates: a call that needs more does
// nothing and returns the size that it needs. Otherwise it returns 0.
struct Workspace {
  char* data;
  int64_t bytes;
  int64_t threads;
};
