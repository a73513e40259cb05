// Whole matrix products of arrays, shared out among the threads.
#pragma once

#include <vector>

#include "npujax/_cpu/matrix.h"

namespace npujax {

// A matrix as it lies in its array or, if `transposed`, the transpose of that.
struct Operand {
  Slice slice;
  bool transposed = false;
};

// `out = left @ right + bias`, summed in float32 and rounded once. Any size may be 0.
struct Gemm {
  Slice out;
  Shape shape;
  Operand left, right;
  int64_t inner;
  const float* bias = nullptr;  // One row, or none.
};

void Multiply(const Threads& threads, const std::vector<Gemm>& products);

}  // namespace npujax
