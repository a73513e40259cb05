// `formula.py`'s `dense_product`, for a few rows of floats by a `[K, N]` weight of int8. Its time
// is that of reading the weight once. A task is a slab of the weight's rows within a panel of its
// columns. It reads four parts of the slab side by side, each a long run of memory that the CPU's
// prefetcher follows. The slabs follow from the shape alone, and their sums are added in order.
#include "npujax/_core/matrix.h"

namespace npujax {
namespace {

constexpr int64_t kPanelColumns = 8192, kSlabBytes = 1 << 18, kLeastSplit = 1 << 16,
                  kMostTasks = 16;
constexpr int64_t kRuns = 4, kTileRows = 4;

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

void Int8WeightProduct(const Call& call) {
  const Array lhs = call["lhs"], rhs = call["rhs"], out = call["out"];
  const Array scale = call.Optional("scale"), bias = call.Optional("bias");
  const int64_t columns = call.Size("columns"), inner = rhs.size / columns, rows = lhs.size / inner;
  const Block left(rows, inner);
  Read({lhs, 0, inner}, {rows, inner}, left);

  const int64_t panels = CeilDiv(columns, kPanelColumns);
  const int64_t panel_columns = 64 * CeilDiv(columns, 64 * panels);
  // An even number keeps two threads equally busy.
  const int64_t by_size = rhs.size < kLeastSplit ? 1 : 2 * CeilDiv(rhs.size, 2 * kSlabBytes);
  const int64_t wanted = std::min(CeilDiv(kMostTasks, panels), by_size);
  const int64_t slab_rows = kRuns * CeilDiv(inner, kRuns * wanted);
  const int64_t slabs = CeilDiv(inner, slab_rows);
  const Block sums(slabs * rows, columns);
  call.threads.ForChunks(slabs * panels, 1, [&](int64_t task, int64_t) {
    const int64_t slab = task / panels, k = slab * slab_rows, c = task % panels * panel_columns;
    const Shape shape{std::min(slab_rows, inner - k), std::min(panel_columns, columns - c)};
    const int8_t* weight = rhs.As<int8_t>() + k * columns + c;
    SumSlab(left.From(0, k), rows, weight, columns, shape, sums.From(slab * rows, c));
  });

  call.threads.ForChunks(rows, ItemsPerChunk(slabs * columns), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      ForVectors(0, columns, [&](int64_t c, int64_t count) {
        Vec sum{};
        for (int64_t slab = 0; slab < slabs; ++slab) sum += Load(sums[slab * rows + r] + c, kLanes);
        if (scale.data) sum *= Load(scale, c, count);
        if (bias.data) sum += Load(bias, c, count);
        Store(out, r * columns + c, count, sum);
      });
    }
  });
}

const Kernel kProduct("int8_weight_product", Int8WeightProduct);

}  // namespace
}  // namespace npujax
