// `formula.py`'s passes, as one product for each group.
#include "npujax/_core/gemm.h"

namespace npujax {
namespace {

// Calls `f(group, first, count)` for each group's rows, and returns the row after the last group.
template <class F>
int64_t ForGroups(const Call& call, F f) {
  const Array sizes = call["sizes"];
  const int64_t rows = call.Size("rows");
  int64_t first = 0;
  for (int64_t group = 0; group < sizes.size; ++group) {
    const int64_t count = std::clamp<int64_t>(sizes.As<int32_t>()[group], 0, rows - first);
    f(group, first, count);
    first += count;
  }
  return first;
}

void Rows(const Call& call) {
  const Array lhs = call["lhs"], rhs = call["rhs"], out = call["out"];
  const int64_t rows = call.Size("rows"), inner = lhs.size / rows, columns = out.size / rows;
  const bool transposed = call.Value("transposed") != 0;
  const float* bias = call.Optional("bias").As<float>();
  std::vector<Gemm> products;
  const int64_t total = ForGroups(call, [&](int64_t group, int64_t first, int64_t count) {
    const Operand left{{lhs, first * inner, inner}};
    const Operand right{{rhs, group * inner * columns, transposed ? inner : columns}, transposed};
    const float* group_bias = bias ? bias + group * columns : nullptr;
    products.push_back(
        {{out, first * columns, columns}, {count, columns}, left, right, inner, group_bias});
  });
  const Operand nothing{{lhs, 0, 0}};  // The remaining rows are sums of no terms.
  products.push_back(
      {{out, total * columns, columns}, {rows - total, columns}, nothing, nothing, 0});
  Multiply(call.threads, products);
}

void Outer(const Call& call) {
  const Array lhs = call["lhs"], rhs = call["rhs"], out = call["out"];
  const Shape shape{lhs.size / call.Size("rows"), rhs.size / call.Size("rows")};
  std::vector<Gemm> products;
  ForGroups(call, [&](int64_t group, int64_t first, int64_t count) {
    const Operand left{{lhs, first * shape.rows, shape.rows}, true};
    const Operand right{{rhs, first * shape.columns, shape.columns}};
    const Slice result{out, group * shape.rows * shape.columns, shape.columns};
    products.push_back({result, shape, left, right, count});
  });
  Multiply(call.threads, products);
}

const Kernel kRows("grouped_rows", Rows);
const Kernel kOuter("grouped_outer", Outer);

}  // namespace
}  // namespace npujax
