// `formula.py`'s grouped passes, as one product for each group.
#include "npujax/_cpu/gemm.h"

namespace npujax {
namespace {

// The groups before the first bad one, as `segments.py` defines that.
struct Groups {
  std::vector<int64_t> starts{0};  // Each one's first row, and then the row after the last.
  bool are_all_good = true;

  int64_t Count() const { return static_cast<int64_t>(starts.size()) - 1; }
};

Groups GoodGroups(const Call& call) {
  const Array sizes = call["sizes"];
  const int64_t rows = call.Size("rows");
  Groups groups;
  for (int64_t group = 0; group < sizes.size && groups.are_all_good; ++group) {
    const int64_t size = sizes.As<int32_t>()[group], end = groups.starts.back() + size;
    groups.are_all_good = size >= 0 && end <= rows;
    if (groups.are_all_good) groups.starts.push_back(end);
  }
  while (!groups.are_all_good && groups.starts.back() == rows) groups.starts.pop_back();
  return groups;
}

void SpoilFrom(const Array& array, int64_t first) {
  ForVectors(first, array.size,
             [&](int64_t i, int64_t count) { Store(array, i, count, Splat(kNan)); });
}

void Rows(const Call& call) {
  const Array lhs = call["lhs"], rhs = call["rhs"], out = call["out"];
  const int64_t rows = call.Size("rows"), inner = lhs.size / rows, columns = out.size / rows;
  const bool transposed = call.Value("transposed") != 0;
  const float* bias = call.Optional("bias").As<float>();
  const Groups groups = GoodGroups(call);
  std::vector<Gemm> products;
  for (int64_t group = 0; group < groups.Count(); ++group) {
    const int64_t first = groups.starts[group], count = groups.starts[group + 1] - first;
    const Operand left{{lhs, first * inner, inner}};
    const Operand right{{rhs, group * inner * columns, transposed ? inner : columns}, transposed};
    const float* group_bias = bias ? bias + group * columns : nullptr;
    products.push_back(
        {{out, first * columns, columns}, {count, columns}, left, right, inner, group_bias});
  }
  const int64_t total = groups.starts.back();
  const Operand nothing{{lhs, 0, 0}};  // The remaining rows are sums of no terms.
  products.push_back(
      {{out, total * columns, columns}, {rows - total, columns}, nothing, nothing, 0});
  Multiply(call.threads, products);
  if (!groups.are_all_good) SpoilFrom(out, total * columns);
}

void Outer(const Call& call) {
  const Array lhs = call["lhs"], rhs = call["rhs"], out = call["out"];
  const Shape shape{lhs.size / call.Size("rows"), rhs.size / call.Size("rows")};
  const int64_t matrix_size = shape.rows * shape.columns;
  const Groups groups = GoodGroups(call);
  std::vector<Gemm> products;
  for (int64_t group = 0; group < groups.Count(); ++group) {
    const int64_t first = groups.starts[group], count = groups.starts[group + 1] - first;
    const Operand left{{lhs, first * shape.rows, shape.rows}, true};
    const Operand right{{rhs, first * shape.columns, shape.columns}};
    products.push_back({{out, group * matrix_size, shape.columns}, shape, left, right, count});
  }
  Multiply(call.threads, products);
  SpoilFrom(out, groups.Count() * matrix_size);
}

const Kernel kRows("grouped_rows", Rows);
const Kernel kOuter("grouped_outer", Outer);

}  // namespace
}  // namespace npujax
