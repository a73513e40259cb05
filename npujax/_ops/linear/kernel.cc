// `formula.py`'s products. Each operand is a whole array, which may lie transposed.
#include "npujax/_core/gemm.h"

namespace npujax {
namespace {

void Product(const Call& call) {
  const int64_t inner = call.Size("inner");
  const auto operand = [&](const char* name, const char* flag, Shape shape) {
    const bool transposed = call.Value(flag) != 0;
    return Operand{{call[name], 0, transposed ? shape.rows : shape.columns}, transposed};
  };
  const Shape shape{call["left"].size / inner, call["right"].size / inner};
  const Operand left = operand("left", "left_transposed", {shape.rows, inner});
  const Operand right = operand("right", "right_transposed", {inner, shape.columns});
  const Slice out{call["out"], 0, shape.columns};
  Multiply(call.threads, {{out, shape, left, right, inner, call["bias"].As<float>()}});
}

const Kernel kProduct("linear_product", Product);

}  // namespace
}  // namespace npujax
