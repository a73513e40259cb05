// `linear` for a few rows, whose time is that of reading the weight once.
#pragma once

#include "npujax/_cpu/gemm.h"

namespace npujax {

// `passes.py` repeats this rule.
inline bool IsThin(const Gemm& product) {
  return product.shape.rows < 32 && !product.left.transposed && product.right.transposed;
}

// A row's sums do not depend on how many other rows there are.
void MultiplyThin(const Threads& threads, const Gemm& product);

}  // namespace npujax
