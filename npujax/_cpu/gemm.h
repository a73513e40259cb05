// Whole matrix products of arrays, shared out among the threads.
#pragma once

#include <vector>

#include "npujax/_cpu/quantized_matrix.h"

namespace npujax {

// A matrix as it lies in its array or, if `transposed`, the transpose of that.
struct Operand {
  Slice slice;
  bool transposed = false;
  // If it is given, it holds the values. `slice` then has no data, and says where they would lie
  // in an array of floats.
  const QuantizedMatrix* quantized = nullptr;
};

// For a `right` of int8: a row of factors for each `group_size` of its rows, a multiple of 16.
struct GroupScales {
  const float* data = nullptr;
  int64_t stride = 0, group_size = 0;

  const float* OfRow(int64_t row) const { return data + row / group_size * stride; }
  // The end of that row's group, or `end` if that comes first.
  int64_t GroupEnd(int64_t row, int64_t end) const {
    return data ? std::min((row / group_size + 1) * group_size, end) : end;
  }
};

// `out = left @ right + bias`, summed in float32 and rounded once. Any size may be 0. If
// `MultipliesInt8()`, both operands may be int8 as they lie, and `out` int32.
struct Gemm {
  Slice out;
  Shape shape;
  Operand left, right;
  int64_t inner;
  const float* bias = nullptr;  // One row, or none.
  GroupScales scales{};
};

inline bool MultipliesInt8() { return kLanes == 16 && HasVnni(); }

void Multiply(const Threads& threads, const std::vector<Gemm>& products);

}  // namespace npujax
