// `formula.py`'s `linear_products`. Each operand is a whole array, which may lie transposed.
#include <string>

#include "npujax/_cpu/gemm.h"
#include "npujax/_ops/matmul/cpu/thin.h"

namespace npujax {
namespace {

// The product whose arrays and numbers have names that start with `prefix`.
Gemm ProductOf(const Call& call, const std::string& prefix) {
  const int64_t inner = call.Size(prefix + "inner");
  const auto operand = [&](const std::string& name, Shape shape) {
    const bool transposed = call.Value(name + "_transposed") != 0;
    return Operand{{call[name], 0, transposed ? shape.rows : shape.columns}, transposed};
  };
  const Shape shape{call[prefix + "left"].size / inner, call[prefix + "right"].size / inner};
  const Operand left = operand(prefix + "left", {shape.rows, inner});
  const Operand right = operand(prefix + "right", {inner, shape.columns});
  const Slice out{call[prefix + "out"], 0, shape.columns};
  return {out, shape, left, right, inner, call.Optional(prefix + "bias").As<float>()};
}

const Kernel kProducts("linear_products", [](const Call& call) {
  std::vector<Gemm> products;
  for (int64_t i = 0; i < call.Size("count"); ++i) {
    const Gemm product = ProductOf(call, std::to_string(i));
    IsThin(product) ? MultiplyThin(call.threads, product) : products.push_back(product);
  }
  if (!products.empty()) Multiply(call.threads, products);
});

}  // namespace
}  // namespace npujax
