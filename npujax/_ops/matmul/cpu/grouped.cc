// `formula.py`'s grouped passes, as one product for each group.
#include "npujax/_cpu/gemm.h"
#include "npujax/_cpu/segments.h"

namespace npujax {
namespace {

void Rows(const Call& call) {
  const Array lhs = call["lhs"], rhs = call["rhs"], out = call["out"];
  const int64_t rows = call.Size("rows"), inner = lhs.size / rows, columns = out.size / rows;
  const bool transposed = call.Value("transposed") != 0;
  const float* bias = call.Optional("bias").As<float>();
  const Segments groups(call["sizes"], call.Size("rows"));
  std::vector<Gemm> products;
  for (int64_t group = 0; group < groups.Count(); ++group) {
    const int64_t first = groups.starts[group], count = groups.Length(group);
    const Operand left{{lhs, first * inner, inner}};
    const Operand right{{rhs, group * inner * columns, transposed ? inner : columns}, transposed};
    const float* group_bias = bias ? bias + group * columns : nullptr;
    products.push_back(
        {{out, first * columns, columns}, {count, columns}, left, right, inner, group_bias});
  }
  const int64_t total = groups.Total();
  const Operand nothing{{lhs, 0, 0}};  // The remaining rows are sums of no terms.
  products.push_back(
      {{out, total * columns, columns}, {rows - total, columns}, nothing, nothing, 0});
  Multiply(call.threads, products);
  if (!groups.are_all_good) FillFrom(out, total * columns, kNan);
}

void Outer(const Call& call) {
  const Array lhs = call["lhs"], rhs = call["rhs"], out = call["out"];
  const Shape shape{lhs.size / call.Size("rows"), rhs.size / call.Size("rows")};
  const int64_t matrix_size = shape.rows * shape.columns;
  const Segments groups(call["sizes"], call.Size("rows"));
  std::vector<Gemm> products;
  for (int64_t group = 0; group < groups.Count(); ++group) {
    const int64_t first = groups.starts[group], count = groups.Length(group);
    const Operand left{{lhs, first * shape.rows, shape.rows}, true};
    const Operand right{{rhs, first * shape.columns, shape.columns}};
    products.push_back({{out, group * matrix_size, shape.columns}, shape, left, right, count});
  }
  Multiply(call.threads, products);
  FillFrom(out, groups.Count() * matrix_size, kNan);
}

const Kernel kRows("grouped_rows", Rows);
const Kernel kOuter("grouped_outer", Outer);

}  // namespace
}  // namespace npujax
