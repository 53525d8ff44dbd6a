// Calls a build of the core on fixed inputs, and prints each case's settings and its output's hash.
#include <cstring>
#include <initializer_list>

#include "abi.h"

extern "C" {
int putchar(int);
int64_t vitpack_column_bytes(Precision, int64_t);
int64_t vitpack_pack(const Matrix*, const Weights*, const Workspace*);
int64_t vitpack_linear(const LinearCall*, const Workspace*);
int64_t vitpack_norm(const NormCall*, const Workspace*);
int64_t vitpack_attention(const AttentionCall*, const Workspace*);
}

void report(const char* name, const uint64_t* numbers, int count) {
  putchar('@');
  while (*name) putchar(*name++);
  for (int i = 0; i < count; ++i) {
    putchar(' ');
    for (int shift = (63 - __builtin_clzll(numbers[i] | 1)) / 4 * 4; shift >= 0; shift -= 4)
      putchar("0123456789abcdef"[numbers[i] >> shift & 15]);
  }
  putchar('\n');
}

namespace {

// kFull has rows that fill the integer sums. kExtreme has rows of zeros, of subnormal numbers, of
// numbers whose products are subnormal or overflow, and with an infinity or a NaN.
enum Values { kRandom, kFull, kExtreme };

alignas(64) char arena[16 << 20];
int64_t used;
uint64_t seed;

float noise() {
  seed = seed * 6364136223846793005 + 1442695040888963407;
  return int32_t(seed >> 32) * 0x1p-31f;
}

template <class T>
T* take(int64_t count) {
  char* start = arena + used;
  used += (count * sizeof(T) + 63) / 64 * 64;
  if (used > int64_t(sizeof arena)) __builtin_trap();
  return static_cast<T*>(std::memset(start, 0xff, arena + used - start));
}

float value_at(Values values, int64_t row, int64_t column) {
  const float x = noise(), sign = row % 2 ? -1 : 1;
  if (values == kFull) {
    if (row % 8 < 2) return sign;
    if (row % 8 < 4) return column % 64 ? 0 : sign;  // constant after the rotation
    if (row % 8 < 6) return column ? 0 : sign;
    return x < 0 ? -1 : 1;
  }
  if (values == kExtreme) {
    const float sizes[] = {1, 0, 0x1p-125f, 0x1p-63f, 0x1p64f, 1, 1};
    if (row % 7 > 4 && column == 3) return row % 7 == 5 ? __builtin_inff() : __builtin_nanf("");
    return x * sizes[row % 7];
  }
  return column % 29 == 7 ? 8 * x : x;
}

Matrix matrix(int64_t rows, int64_t columns, bool is_bf16, Values values = kRandom) {
  const int64_t stride = columns + 3, size = is_bf16 ? 2 : 4;
  char* data = take<char>(rows * stride * size);
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < stride; ++column) {
      const float x = value_at(values, row, column);
      std::memcpy(data + (row * stride + column) * size, reinterpret_cast<const char*>(&x) + 4 - size, size);
    }
  return {data, rows, columns, stride, is_bf16};
}

float* floats(int64_t count, float size = 1) {
  float* data = take<float>(count);
  for (int64_t i = 0; i < count; ++i) data[i] = size * noise();
  return data;
}

// None, RMSNorm or LayerNorm.
Norm norm_of(int kind, int64_t width) { return {kind ? floats(width) : nullptr, kind == 2 ? floats(width) : nullptr, 1e-6}; }

template <class Function, class... Arguments>
void call(Function function, Arguments... arguments) {
  Workspace workspace{nullptr, 0, 1};
  workspace.bytes = function(arguments..., &workspace);
  workspace.data = take<char>(workspace.bytes);
  if (function(arguments..., &workspace)) __builtin_trap();
}

// The gaps between rows count too. All NaNs are alike, as the compiler decides which is passed on.
template <class... Settings>
void finish(const char* name, const Matrix& output, Settings... settings) {
  uint64_t hash = 0;
  for (int64_t i = 0; i < output.rows * output.stride; ++i) {
    uint32_t bits = output.is_bf16 ? uint32_t(static_cast<uint16_t*>(output.data)[i]) << 16 : static_cast<uint32_t*>(output.data)[i];
    if ((bits & 0x7fffffff) > 0x7f800000) bits = 0x7fc00000;
    hash = (hash ^ hash >> 32 ^ bits) * 0x9e3779b97f4a7c15;
  }
  const uint64_t line[] = {uint64_t(settings)..., hash};
  report(name, line, sizeof...(settings) + 1);
  used = 0;
}

void linear(Precision precision, Values values, int64_t rows, int64_t inputs, int64_t outputs, int variant) {
  const bool gated = variant % 2, residual = variant % 7 == 3;
  const int64_t columns = ((gated ? 2 : 1) * outputs + 63) / 64 * 64;
  const Matrix source = matrix(gated ? columns : outputs, inputs, variant / 2 % 2, values);
  const Weights weights{take<char>(columns * vitpack_column_bytes(precision, inputs)), floats(columns, values == kRandom),
                        take<float>(columns), take<float>(columns), columns, gated, precision, Activation(variant % 5)};
  call(vitpack_pack, &source, &weights);
  const Matrix input = matrix(rows, inputs, variant / 3 % 2, values);
  const Matrix output = matrix(rows, outputs, !residual && variant / 4 % 2);
  const LinearCall settings{input, output, {}, norm_of(variant % 3, inputs), weights, residual};
  call(vitpack_linear, &settings);
  finish("linear", output, precision, values, rows, inputs, outputs, variant);
}

void norm(Values values, int64_t width, int variant) {
  const Matrix input = matrix(8, width, variant % 2, values), output = matrix(8, width, variant / 2 % 2);
  const NormCall settings{input, output, norm_of(1 + variant / 4, width)};
  call(vitpack_norm, &settings);
  finish("norm", output, values, width, variant);
}

void attention(Precision precision, Values values, int64_t queries, int64_t keys, int64_t width, int variant) {
  const bool rotary = variant % 2, causal = variant / 2 % 2 && queries == keys, is_bf16 = variant % 3 == 1;
  const int64_t heads = 2, rows = keys + 5, columns = heads * width;
  const Span spans[] = {{0, 5, 0, 5}, {5, queries, 5, keys}};
  const Packing packing{spans, 2, 0, causal};
  const auto table = [=] { return rotary ? matrix(rows, width / 2, false) : Matrix{}; };
  const AttentionCall settings{matrix(queries + 5, columns, is_bf16, values), matrix(rows, columns, is_bf16, values),
                               matrix(rows, columns, is_bf16, values), matrix(queries + 5, columns, is_bf16),
                               table(), table(), &packing, {}, {}, {}, width, 0.125, precision};
  call(vitpack_attention, &settings);
  finish("attention", settings.output, precision, values, queries, keys, width, variant);
}

}  // namespace

void run_cases() {
  for (Precision precision : {kFloat32, kBfloat16, kInt8, kInt16}) {
    for (int variant = 0; variant < 30; ++variant)
      linear(precision, kRandom, 1 + variant * 5 % 14, 1 + variant * 37 % 200, 1 + variant * 23 % 90, variant);
    linear(precision, kRandom, 239, 70, 65, 0);  // more than one block of rows
    for (Values values : {kRandom, kFull}) linear(precision, values, 8, 4099, 17, 0);
    for (Values values : {kFull, kExtreme})
      for (int variant : {0, 15, 60}) linear(precision, values, 14, 128, 33, variant);
  }
  for (Values values : {kRandom, kExtreme})
    for (int variant = 0; variant < 8; ++variant) norm(values, 5 + 27 * variant, variant);
  for (Precision precision : {kFloat32, kBfloat16, kInt16}) {
    for (int variant = 0; variant < 8; ++variant) attention(precision, kRandom, 1 + 9 * variant, 1 + 9 * variant, 80 - 10 * variant, variant);
    for (int variant : {0, 7}) attention(precision, kRandom, 211, 211, 18, variant);  // three blocks of keys
    attention(precision, kRandom, 1, 230, 72, 0);
    for (Values values : {kFull, kExtreme}) attention(precision, values, 20, 110, 64, 0);
  }
}

int main() { run_cases(); }
