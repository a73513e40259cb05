// The formula's `dense_product`, for a `[K, N]` weight of int8. With a few rows its time is that
// of reading the weight once. Then a task is a slab of the weight's rows within a panel of its
// columns. It reads four parts of the slab side by side, each a long run of memory that the CPU's
// prefetcher follows. The slabs follow from the shape alone, and their sums are added in order.
#include "npujax/_ops/matmul/cpu/thin.h"

namespace npujax {
namespace {

constexpr int64_t kPanelColumns = 8192, kSlabBytes = 1 << 20, kLeastSplit = 1 << 16,
                  kMostTasks = 16;
constexpr int64_t kRuns = 4, kTileRows = 4, kFewRows = 24, kFewInt8Rows = 8;
constexpr int64_t kExactRows =
    1024;  // float32 holds every sum of so many products of int8 by int8.

// A row of the weight from each run, and what each row of `left` multiplies it by.
template <int64_t kRows>
struct Step {
  const int8_t* weights[kRuns];
  float factors[kRows][kRuns];
};

// Adds a step's products to `kRows` by `kVectors` vectors of sums, from column `c`.
template <int64_t kRows, int64_t kVectors>
INLINE void Tile(const Step<kRows>& step, int64_t c, int64_t count, Matrix out) {
  Vec sums[kRows][kVectors];
  UNROLL for (int64_t r = 0; r < kRows; ++r) {
    UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      sums[r][v] = Load(out[r] + c + v * kLanes, kLanes);
    }
  }
  UNROLL for (int64_t run = 0; run < kRuns; ++run) {
    thin::FetchAhead(step.weights[run] + c);
    UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      const Vec values = Load(step.weights[run] + c + v * kLanes, count);
      UNROLL for (int64_t r = 0; r < kRows; ++r) sums[r][v] += step.factors[r][run] * values;
    }
  }
  UNROLL for (int64_t r = 0; r < kRows; ++r) {
    UNROLL for (int64_t v = 0; v < kVectors; ++v) {
      Store(out[r] + c + v * kLanes, kLanes, sums[r][v]);
    }
  }
}

// Adds the products of row `k` of each run. One that has ended repeats a row, with factors of 0.
template <int64_t kRows>
void AddStep(Matrix left, const int8_t* weight, int64_t stride, Shape slab, int64_t k,
             Matrix sums) {
  Step<kRows> step;
  for (int64_t run = 0; run < kRuns; ++run) {
    const int64_t row = k + run * CeilDiv(slab.rows, kRuns);
    step.weights[run] = weight + (row < slab.rows ? row : k) * stride;
    for (int64_t r = 0; r < kRows; ++r) step.factors[r][run] = row < slab.rows ? left[r][row] : 0;
  }
  constexpr int64_t kVectors = kRows <= 2 || kLanes == 16 ? 4 : 2;
  int64_t c = 0;
  for (; c + kVectors * kLanes <= slab.columns; c += kVectors * kLanes) {
    Tile<kRows, kVectors>(step, c, kLanes, sums);
  }
  for (; c < slab.columns; c += kLanes) {
    Tile<kRows, 1>(step, c, std::min(kLanes, slab.columns - c), sums);
  }
}

// Sets `rows` rows of sums from a slab of the weight.
void SumSlab(Matrix left, int64_t rows, const int8_t* weight, int64_t stride, Shape slab,
             Matrix sums) {
  Fill(sums, {rows, slab.columns}, 0);
  for (int64_t k = 0; k < CeilDiv(slab.rows, kRuns); ++k) {
    for (int64_t r = 0; r < rows; r += kTileRows) {
      WithCount<kTileRows>(rows - r, [&](auto count) {
        AddStep<count()>(left.From(r, 0), weight, stride, slab, k, sums.From(r, 0));
      });
    }
  }
}

// The same with `scales`, for a slab that starts at the weight's `first_row`.
void SumScaledSlab(Matrix left, int64_t rows, const int8_t* weight, int64_t stride, Shape slab,
                   GroupScales scales, int64_t first_row, Matrix sums) {
  const Block unscaled(rows, slab.columns);
  Fill(sums, {rows, slab.columns}, 0);
  for (int64_t k = 0, end = 0; k < slab.rows; k = end) {
    end = scales.GroupEnd(first_row + k, first_row + slab.rows) - first_row;
    SumSlab(left.From(0, k), rows, weight + k * stride, stride, {end - k, slab.columns}, unscaled);
    const float* factors = scales.OfRow(first_row + k);
    for (int64_t r = 0; r < rows; ++r) {
      ForVectors(0, slab.columns, [&](int64_t c, int64_t count) {
        const Vec terms = Load(unscaled[r] + c, kLanes), before = Load(sums[r] + c, kLanes);
        Store(sums[r] + c, kLanes, MultiplyAdd(Load(factors + c, count), terms, before));
      });
    }
  }
}

// How many of the weight's rows go into one slab.
int64_t SlabRows(int64_t inner, int64_t columns, bool is_exact) {
  const int64_t bytes = inner * columns;
  // An even number keeps two threads equally busy.
  const int64_t by_size = bytes < kLeastSplit ? 1 : 2 * CeilDiv(bytes, 2 * kSlabBytes);
  const int64_t slabs = std::min(CeilDiv(kMostTasks, CeilDiv(columns, kPanelColumns)), by_size);
  return std::min(kRuns * CeilDiv(inner, kRuns * slabs), is_exact ? kExactRows : inner);
}

// Sets each slab's rows of sums, one slab after another.
void SumSlabs(const Threads& threads, const Gemm& product, int64_t slab_rows, Matrix sums) {
  const int64_t rows = product.shape.rows, columns = product.shape.columns, inner = product.inner;
  const Block left(rows, inner);
  Read(product.left.slice, {rows, inner}, left);
  const int8_t* weight = product.right.slice.array.As<int8_t>();
  const int64_t panels = CeilDiv(columns, kPanelColumns);
  const int64_t panel_columns = 64 * CeilDiv(columns, 64 * panels);
  threads.ForChunks(CeilDiv(inner, slab_rows) * panels, 1, [&](int64_t task, int64_t) {
    const int64_t slab = task / panels, k = slab * slab_rows, c = task % panels * panel_columns;
    const Shape own{std::min(slab_rows, inner - k), std::min(panel_columns, columns - c)};
    const Matrix own_left = left.From(0, k), own_sums = sums.From(slab * rows, c);
    const int8_t* corner = weight + k * columns + c;
    GroupScales scales = product.scales;
    if (!scales.data) return SumSlab(own_left, rows, corner, columns, own, own_sums);
    scales.data += c;
    SumScaledSlab(own_left, rows, corner, columns, own, scales, k, own_sums);
  });
}

// An int32 result is their exact sum.
void AddUpSlabs(const Threads& threads, const Gemm& product, int64_t slabs, Matrix sums) {
  const Array out = product.out.array;
  const Shape shape = product.shape;
  const auto add_up = [&](int64_t r, int64_t c, int64_t count) {
    const auto of_slab = [&](int64_t slab) { return Load(sums[slab * shape.rows + r] + c, count); };
    if (out.dtype == Dtype::kInt32) {
      Bits sum{};  // It wraps, as XLA's does.
      for (int64_t slab = 0; slab < slabs; ++slab) {
        sum += (Bits) __builtin_convertvector(of_slab(slab), Ints);
      }
      std::memcpy(out.As<int32_t>() + r * shape.columns + c, &sum, count * sizeof(int32_t));
      return;
    }
    Vec sum{};
    for (int64_t slab = 0; slab < slabs; ++slab) sum += of_slab(slab);
    if (product.bias) sum += Load(product.bias + c, count);
    Store(out, r * shape.columns + c, count, sum);
  };
  threads.ForChunks(
      shape.rows, ItemsPerChunk(slabs * shape.columns), [&](int64_t begin, int64_t end) {
        for (int64_t r = begin; r < end; ++r) {
          ForVectors(0, shape.columns, [&](int64_t c, int64_t count) { add_up(r, c, count); });
        }
      });
}

void Int8WeightProduct(const Call& call) {
  const Array lhs = call["lhs"], rhs = call["rhs"];
  const int64_t columns = call.Size("columns"), inner = rhs.size / columns, rows = lhs.size / inner;
  const Operand left{{lhs, 0, inner}}, right{{rhs, 0, columns}};
  Gemm product{{call["out"], 0, columns}, {rows, columns}, left, right, inner};
  product.bias = call.Optional("bias").As<float>();
  product.scales = {call.Optional("scale").As<float>(), columns, call.Size("group_size")};

  const bool is_exact = lhs.dtype == Dtype::kInt8;
  const bool are_many = is_exact ? rows > kFewInt8Rows && MultipliesInt8() : rows > kFewRows;
  if (are_many) return Multiply(call.threads, {product});
  const int64_t slab_rows = SlabRows(inner, columns, is_exact), slabs = CeilDiv(inner, slab_rows);
  const Block sums(slabs * rows, columns);
  SumSlabs(call.threads, product, slab_rows, sums);
  AddUpSlabs(call.threads, product, slabs, sums);
}

const Kernel kProduct("int8_weight_product", Int8WeightProduct);

}  // namespace
}  // namespace npujax
