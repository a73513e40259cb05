// A task is a piece of one result. A block of `right` stays in the second-level cache while the
// task's rows of `left` pass by it, a few at a time. A sum's order follows from `inner` alone.
#include "npujax/_cpu/gemm.h"

namespace npujax {
namespace {

constexpr int64_t kMostRows = 768, kPassingRows = 48;
constexpr int64_t kBlockFloats = 768 * int64_t{192};  // The most in a block of `right`.
constexpr bool kCanPair = kLanes == 16;
constexpr int64_t kLeastWork = 1 << 20;  // The multiplications that are worth another thread.

int64_t WorkOf(const Gemm& product) {
  return product.shape.rows * product.shape.columns * product.inner;
}

// `left` is read again for each piece across, which costs more if it has to be transposed.
int64_t MostColumns(const Gemm& product) { return product.left.transposed ? 576 : 192; }

// The size of each of `count` equal pieces, rounded up to a positive multiple of `unit`.
int64_t PieceSize(int64_t size, int64_t count, int64_t unit) {
  return size == 0 ? unit : CeilDiv(CeilDiv(size, count), unit) * unit;
}

// The values along `inner` that a float of scratch holds: 2 if they are multiplied in pairs.
int64_t PackingOf(const Gemm& product) {
  const bool is_bfloat16 = product.left.slice.array.dtype == Dtype::kBFloat16 &&
                           product.right.slice.array.dtype == Dtype::kBFloat16;
  return kCanPair && is_bfloat16 && IsAmdWithBFloat16() ? 2 : 1;
}

// The rows of `right` in a block.
int64_t StepOf(const Gemm& product) {
  const int64_t most = PackingOf(product) * kBlockFloats / MostColumns(product);
  return PieceSize(product.inner, CeilDiv(product.inner, most), 16);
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
  return {operand.slice.From(row, column), operand.transposed};
}

Gemm PieceOf(const Gemm& whole, int64_t row, int64_t column, Shape most) {
  Gemm piece = whole;
  piece.shape = {std::min(most.rows, whole.shape.rows - row),
                 std::min(most.columns, whole.shape.columns - column)};
  piece.out = whole.out.From(row, column);
  piece.left = From(whole.left, row, 0);
  piece.right = From(whole.right, 0, column);
  if (whole.bias) piece.bias += column;
  return piece;
}

// `inner` is the way in which the operand's summed axis runs.
void ReadOperand(Operand operand, Shape shape, Neighbours inner, bool in_pairs, Matrix to) {
  if (operand.transposed) {
    shape = {shape.columns, shape.rows};
    inner = inner == Neighbours::kInRow ? Neighbours::kInColumn : Neighbours::kInRow;
  }
  if constexpr (kCanPair) {
    if (in_pairs) return ReadPairs(operand.slice, shape, inner, operand.transposed, to);
  }
  (operand.transposed ? ReadTransposed : Read)(operand.slice, shape, to);
}

void Product(Matrix sums, Shape shape, Strided left, Matrix right, int64_t inner, bool in_pairs,
             bool adds) {
  if constexpr (kCanPair) {
    if (in_pairs) return ProductOfPairs(sums, shape, left, right, CeilDiv(inner, 2), adds);
  }
  (adds ? AddProduct : SetProduct)(sums, shape, left, right, inner);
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
  Worker(Shape most, int64_t most_step)
      : sums_(most.rows, most.columns),
        right_(most_step, most.columns),
        left_(kPassingRows, most_step) {}

  void Run(const Gemm& task) {
    const int64_t columns = task.shape.columns, step = StepOf(task);
    const bool is_in_place = task.out.array.dtype == Dtype::kFloat32 && columns % kLanes == 0;
    const bool in_pairs = PackingOf(task) == 2;
    for (int64_t k = 0; k == 0 || k < task.inner; k += step) {
      const int64_t inner = std::min(step, task.inner - k);
      ReadOperand(From(task.right, k, 0), {inner, columns}, Neighbours::kInColumn, in_pairs,
                  right_);
      for (int64_t row = 0; row < task.shape.rows; row += kPassingRows) {
        const Shape shape{std::min(kPassingRows, task.shape.rows - row), columns};
        const Strided left = Left(From(task.left, row, k), {shape.rows, inner}, in_pairs);
        const Slice out = task.out.From(row, 0);
        // Sums that are finished in one step can all use the same scratch.
        const Matrix sums = is_in_place ? Matrix{out.array.As<float>() + out.offset, out.stride}
                                        : sums_.From(inner < task.inner ? row : 0, 0);
        Product(sums, shape, left, right_, inner, in_pairs, k > 0);
        if (k + inner < task.inner) continue;
        if (task.bias) AddBias(sums, shape, task.bias);
        if (!is_in_place) Write(sums, shape, out);
      }
    }
  }

 private:
  Strided Left(Operand left, Shape shape, bool in_pairs) const {
    if (!left.transposed && left.slice.array.dtype == Dtype::kFloat32) {
      return {left.slice.array.As<float>() + left.slice.offset, left.slice.stride, 1};
    }
    ReadOperand(left, shape, Neighbours::kInRow, in_pairs, left_);
    return left_.AsLeft();
  }

  Block sums_, right_, left_;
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
    most_step = std::max(most_step, StepOf(product) / PackingOf(product));
  }
  // The small tasks come last, so that the threads end together.
  std::sort(tasks.begin(), tasks.end(),
            [](const Gemm& a, const Gemm& b) { return WorkOf(a) > WorkOf(b); });
  threads.ForTasks(
      static_cast<int64_t>(tasks.size()), [&] { return Worker(largest, most_step); },
      [&](Worker& worker, int64_t task) { worker.Run(tasks[task]); });
}

}  // namespace npujax
