// A task is a piece of one result. A block of `right` stays in the second-level cache while the
// task's rows of `left` pass by it, a few at a time. A sum's order follows from `inner` alone.
#include "npujax/_cpu/gemm.h"

namespace npujax {
namespace {

constexpr int64_t kMostRows = 768, kPassingRows = 48;
constexpr int64_t kBlockFloats = 768 * int64_t{192};  // The most in a block of `right`.
constexpr bool kCanPack = kLanes == 16;
constexpr int64_t kBandRows = 16;        // Of a quantized matrix, which are widened together.
constexpr int64_t kLeastWork = 1 << 20;  // The multiplications that are worth another thread.

int64_t WorkOf(const Gemm& product) {
  return product.shape.rows * product.shape.columns * product.inner;
}

// `left` is read again for each piece across, which costs more if it has to be transposed, or if
// the products are as quick as those of int8.
int64_t MostColumns(const Gemm& product) {
  return product.left.transposed || product.left.slice.array.dtype == Dtype::kInt8 ? 576 : 192;
}

// The size of each of `count` equal pieces, rounded up to a positive multiple of `unit`.
int64_t PieceSize(int64_t size, int64_t count, int64_t unit) {
  return size == 0 ? unit : CeilDiv(CeilDiv(size, count), unit) * unit;
}

Packing PackingOf(const Gemm& product) {
  const Dtype left = product.left.slice.array.dtype, right = product.right.slice.array.dtype;
  if (left == Dtype::kInt8) return Packing::kQuads;
  const bool fit = left == Dtype::kBFloat16 && (right == left || right == Dtype::kInt8);
  return kCanPack && fit && IsAmdWithBFloat16() ? Packing::kPairs : Packing::kSingle;
}

// How many floats of scratch hold so many values along `inner`.
int64_t FloatsFor(int64_t values, Packing packing) {
  return CeilDiv(values, static_cast<int64_t>(packing));
}

// The rows of `right` in a block.
int64_t StepOf(const Gemm& product) {
  const int64_t floats = FloatsFor(product.inner, PackingOf(product));
  return PieceSize(product.inner, CeilDiv(floats, kBlockFloats / MostColumns(product)), 16);
}

// The shape of a product's pieces. If they are few, their number is a multiple of `threads`.
Shape PieceShape(const Gemm& product, int64_t threads) {
  const auto [rows, columns] = product.shape;
  int64_t down = CeilDiv(rows, kMostRows), across = CeilDiv(columns, MostColumns(product));
  const int64_t most_pieces = std::min(8 * threads, WorkOf(product) / kLeastWork);
  while (down * across < most_pieces && down * across % threads != 0) {
    ++(rows / down > 2 * columns / across ? down : across);
  }
  return {PieceSize(rows, down, 6), PieceSize(columns, across, kLanes)};
}

Operand From(Operand operand, int64_t row, int64_t column) {
  if (operand.transposed) std::swap(row, column);
  operand.slice = operand.slice.From(row, column);
  return operand;
}

Gemm PieceOf(const Gemm& whole, int64_t row, int64_t column, Shape most) {
  Gemm piece = whole;
  piece.shape = {std::min(most.rows, whole.shape.rows - row),
                 std::min(most.columns, whole.shape.columns - column)};
  piece.out = whole.out.From(row, column);
  piece.left = From(whole.left, row, 0);
  piece.right = From(whole.right, 0, column);
  if (whole.bias) piece.bias += column;
  if (whole.scales.data) piece.scales.data += column;
  return piece;
}

// `shape` is that of the slice, and `inner` the way in which the summed axis runs there.
void ReadSlice(Slice slice, Shape shape, bool transposes, [[maybe_unused]] Neighbours inner,
               [[maybe_unused]] Packing packing, Matrix to) {
  if constexpr (kCanPack) {
    if (packing == Packing::kPairs) return ReadPairs(slice, shape, inner, transposes, to);
    if (packing == Packing::kQuads) return ReadQuads(slice, shape, inner, to);
  }
  (transposes ? ReadTransposed : Read)(slice, shape, to);
}

void AddBias(Matrix sums, Shape shape, const float* bias) {
  for (int64_t row = 0; row < shape.rows; ++row) {
    ForVectors(0, shape.columns, [=](int64_t i, int64_t count) {
      Store(sums[row] + i, kLanes, Load(sums[row] + i, kLanes) + Load(bias + i, count));
    });
  }
}

class Worker {
 public:
  // `most_step` counts floats.
  Worker(Shape most, int64_t most_step)
      : sums_(most.rows, most.columns),
        right_(most_step, most.columns),
        left_(kPassingRows, most_step),
        band_(kBandRows, std::max(most_step, most.columns)),
        factors_(1, most.columns) {}

  void Run(const Gemm& task) {
    const int64_t columns = task.shape.columns, step = StepOf(task);
    Slice whole_out = task.out;
    // The sums of int8 are only ever copied as floats, which keeps their bits.
    if (whole_out.array.dtype == Dtype::kInt32) whole_out.array.dtype = Dtype::kFloat32;
    const bool is_in_place = whole_out.array.dtype == Dtype::kFloat32 && columns % kLanes == 0;
    packing_ = PackingOf(task);
    for (int64_t k = 0; k == 0 || k < task.inner; k += step) {
      const int64_t inner = std::min(step, task.inner - k);
      ReadOperand(From(task.right, k, 0), {inner, columns}, Neighbours::kInColumn, right_);
      for (int64_t row = 0; row < task.shape.rows; row += kPassingRows) {
        const Shape shape{std::min(kPassingRows, task.shape.rows - row), columns};
        const Strided left = Left(From(task.left, row, k), {shape.rows, inner});
        const Slice out = whole_out.From(row, 0);
        // Sums that are finished in one step can all use the same scratch.
        const Matrix sums = is_in_place ? Matrix{out.array.As<float>() + out.offset, out.stride}
                                        : sums_.From(inner < task.inner ? row : 0, 0);
        AddStep(sums, shape, left, task.scales, k, k + inner);
        if (k + inner < task.inner) continue;
        if (task.bias) AddBias(sums, shape, task.bias);
        if (!is_in_place) Write(sums, shape, out);
      }
    }
  }

 private:
  // The terms from `begin` to `end`. Each group's are summed before they are scaled.
  void AddStep(Matrix sums, Shape shape, Strided left, GroupScales scales, int64_t begin,
               int64_t end) const {
    int64_t k = begin;
    do {
      const int64_t group_end = scales.GroupEnd(k, end), first = FloatsFor(k - begin, packing_);
      if (scales.data) std::copy_n(scales.OfRow(k), shape.columns, factors_.data);
      const Finish finish{k > 0, scales.data ? factors_.data : nullptr};
      PackedProduct(packing_, sums, shape, left.From(0, first), right_.From(first, 0),
                    FloatsFor(group_end - k, packing_), finish);
      k = group_end;
    } while (k < end);
  }

  Strided Left(Operand left, Shape shape) const {
    if (!left.transposed && left.slice.array.dtype == Dtype::kFloat32) {
      return {left.slice.array.As<float>() + left.slice.offset, left.slice.stride, 1};
    }
    ReadOperand(left, shape, Neighbours::kInRow, left_);
    return left_.AsLeft();
  }

  // `inner` is the way in which the operand's summed axis runs.
  void ReadOperand(Operand operand, Shape shape, Neighbours inner, Matrix to) const {
    if (operand.transposed) {
      shape = {shape.columns, shape.rows};
      inner = inner == Neighbours::kInRow ? Neighbours::kInColumn : Neighbours::kInRow;
    }
    if (operand.quantized) return ReadQuantized(operand, shape, inner, to);
    ReadSlice(operand.slice, shape, operand.transposed, inner, packing_, to);
  }

  // For a right operand, as it lies.
  void ReadQuantized(Operand right, Shape shape, Neighbours inner, Matrix to) const {
    const Dtype dtype = packing_ == Packing::kPairs ? Dtype::kBFloat16 : Dtype::kFloat32;
    const Slice band{{"band", band_.data, 0, dtype}, 0, band_.stride * static_cast<int>(packing_)};
    const int64_t top = right.slice.offset / right.slice.stride;
    const int64_t column = right.slice.offset % right.slice.stride;
    for (int64_t row = 0; row < shape.rows; row += kBandRows) {
      const Shape own{std::min(kBandRows, shape.rows - row), shape.columns};
      Dequantize(*right.quantized, top + row, column, own, band);
      const Matrix place =
          right.transposed ? to.From(0, row) : to.From(FloatsFor(row, packing_), 0);
      ReadSlice(band, own, right.transposed, inner, packing_, place);
    }
  }

  Block sums_, right_, left_, band_, factors_;
  Packing packing_ = Packing::kSingle;
};

}  // namespace

void Multiply(const Threads& threads, const std::vector<Gemm>& products) {
  int64_t total_work = 1;
  for (const Gemm& product : products) total_work += WorkOf(product);
  std::vector<Gemm> tasks;
  Shape largest{0, 0};
  int64_t most_step = 0;
  for (const Gemm& product : products) {
    // A product that is only a small part of the work need not be spread over every thread.
    const int64_t spread = CeilDiv(4 * threads.count * WorkOf(product), total_work);
    const Shape piece = PieceShape(product, std::clamp<int64_t>(spread, 1, threads.count));
    for (int64_t row = 0; row < product.shape.rows; row += piece.rows) {
      for (int64_t column = 0; column < product.shape.columns; column += piece.columns) {
        tasks.push_back(PieceOf(product, row, column, piece));
      }
    }
    largest = {std::max(largest.rows, piece.rows), std::max(largest.columns, piece.columns)};
    most_step = std::max(most_step, FloatsFor(StepOf(product), PackingOf(product)));
  }
  // The small tasks come last, so that the threads end together.
  std::sort(tasks.begin(), tasks.end(),
            [](const Gemm& a, const Gemm& b) { return WorkOf(a) > WorkOf(b); });
  threads.ForTasks(
      static_cast<int64_t>(tasks.size()), [&] { return Worker(largest, most_step); },
      [&](Worker& worker, int64_t task) { worker.Run(tasks[task]); });
}

}  // namespace npujax
