#include "npujax/_core/gemm.h"

#include <cstdlib>

namespace npujax {
namespace {

int64_t Env(const char* n, int64_t d) { const char* v = getenv(n); return v ? atoi(v) : d; }
// A task is a piece of one result. A block of `right` stays in the second-level cache while the
// task's rows of `left` pass by it, a few at a time.
int64_t kMostRows, kMostColumns, kMostInner, kPassingRows, kDirect;

// The size of the fewest equal pieces of at most `most`, rounded up to a multiple of `unit`.
int64_t PieceSize(int64_t size, int64_t most, int64_t unit) {
  if (size == 0) return unit;
  return CeilDiv(CeilDiv(size, CeilDiv(size, most)), unit) * unit;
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

class Worker {
 public:
  Worker(Shape most, int64_t most_inner)
      : sums_(most.rows, most.columns),
        right_(most_inner, most.columns),
        left_(kPassingRows, most_inner),
        left_transposed_(most_inner, kPassingRows) {}

  void Run(const Gemm& task) {
    const int64_t columns = task.shape.columns, step = PieceSize(task.inner, kMostInner, 16);
    for (int64_t k = 0; k == 0 || k < task.inner; k += step) {
      const int64_t inner = std::min(step, task.inner - k);
      ReadRight(From(task.right, k, 0), {inner, columns});
      for (int64_t row = 0; row < task.shape.rows; row += kPassingRows) {
        const Shape shape{std::min(kPassingRows, task.shape.rows - row), columns};
        const Strided left = Left(From(task.left, row, k), {shape.rows, inner});
        // Sums that are finished in one step can all use the same memory.
        const Matrix sums = sums_.From(inner < task.inner ? row : 0, 0);
        (k == 0 ? SetProduct : AddProduct)(sums, shape, left, right_, inner);
        if (k + inner < task.inner) continue;
        if (task.bias) AddBias(sums, shape, task.bias);
        Write(sums, shape, task.out.From(row, 0));
      }
    }
  }

 private:
  void ReadRight(Operand right, Shape shape) {
    if (right.transposed) {
      ReadTransposed(right.slice, {shape.columns, shape.rows}, right_);
    } else {
      Read(right.slice, shape, right_);
    }
  }

  Strided Left(Operand left, Shape shape) {
    if (left.transposed) {
      Read(left.slice, {shape.columns, shape.rows}, left_transposed_);
      return left_transposed_.AsLeft().Transposed();
    }
    if (kDirect && left.slice.array.dtype == Dtype::kFloat32) {
      return {left.slice.array.As<float>() + left.slice.offset, left.slice.stride, 1};
    }
    Read(left.slice, shape, left_);
    return left_.AsLeft();
  }

  static void AddBias(Matrix sums, Shape shape, const float* bias) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      ForVectors(0, shape.columns, [=](int64_t i, int64_t count) {
        Store(sums[row] + i, kLanes, Load(sums[row] + i, kLanes) + Load(bias + i, count));
      });
    }
  }

  Block sums_, right_, left_, left_transposed_;
};

}  // namespace

void Multiply(const Threads& threads, const std::vector<Gemm>& products) {
  kMostRows = Env("GR", 768); kMostColumns = Env("GC", 256); kMostInner = Env("GK", 512); kPassingRows = Env("GP", 48); kDirect = Env("GD", 1);
  std::vector<Gemm> tasks;
  Shape largest{0, 0};
  int64_t longest = 0;
  for (const Gemm& product : products) {
    const Shape piece{PieceSize(product.shape.rows, kMostRows, kPassingRows),
                      PieceSize(product.shape.columns, kMostColumns, 64)};
    for (int64_t row = 0; row < product.shape.rows; row += piece.rows) {
      for (int64_t column = 0; column < product.shape.columns; column += piece.columns) {
        tasks.push_back(PieceOf(product, row, column, piece));
      }
    }
    largest = {std::max(largest.rows, piece.rows), std::max(largest.columns, piece.columns)};
    longest = std::max(longest, PieceSize(product.inner, kMostInner, 16));
  }
  threads.ForTasks(
      static_cast<int64_t>(tasks.size()), [&] { return Worker(largest, longest); },
      [&](Worker& worker, int64_t task) { worker.Run(tasks[task]); });
}

}  // namespace npujax
