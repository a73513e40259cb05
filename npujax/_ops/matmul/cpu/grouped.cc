// `formula.py`'s grouped passes, as one product for each group. The rows may also meet a stack of
// quantized matrices, and `linear` with such a weight is one group.
#include <optional>

#include "npujax/_cpu/segments.h"
#include "npujax/_ops/matmul/cpu/thin.h"

namespace npujax {
namespace {

std::optional<QuantizedMatrix> QuantizedRhs(const Call& call, Shape stack) {
  const BFloat16* scales = call.Optional("scales").As<BFloat16>();
  if (!scales) return std::nullopt;
  return {{stack, call.Size("bits"), call.Size("group_size"), call["rhs"].As<int8_t>(), scales}};
}

void Rows(const Call& call) {
  const Array lhs = call["lhs"], out = call["out"];
  const int64_t rows = call.Size("rows"), inner = lhs.size / rows, columns = out.size / rows;
  const bool transposed = call.Value("transposed") != 0;
  const float* bias = call.Optional("bias").As<float>();
  const Segments groups(call["sizes"], rows);
  const Shape matrix = transposed ? Shape{columns, inner} : Shape{inner, columns};
  const auto quantized = QuantizedRhs(call, {call["sizes"].size * matrix.rows, matrix.columns});
  const Array rhs = quantized ? Array{"rhs", nullptr, 0, lhs.dtype} : call["rhs"];
  std::vector<Gemm> products;
  for (int64_t group = 0; group < groups.Count(); ++group) {
    const int64_t first = groups.starts[group], count = groups.Length(group);
    if (count == 0) continue;
    const Operand left{{lhs, first * inner, inner}};
    const Slice own_matrix{rhs, group * inner * columns, matrix.columns};
    const Operand right{own_matrix, transposed, quantized ? &*quantized : nullptr};
    const Slice own_out{out, first * columns, columns};
    const float* own_bias = bias ? bias + group * columns : nullptr;
    const Gemm product{own_out, {count, columns}, left, right, inner, own_bias};
    const bool is_done =
        quantized && IsThin(product) && MultiplyThinQuantized(call.threads, product);
    if (!is_done) products.push_back(product);
  }
  if (!products.empty()) Multiply(call.threads, products);
  FillFrom(out, groups.Total() * columns, groups.Remainder());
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
