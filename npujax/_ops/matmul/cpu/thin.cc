// thin.h for a weight of floats.
#include "npujax/_ops/matmul/cpu/thin.h"

namespace npujax {
namespace {

template <class T>
class FloatDots {
 public:
  // `left` is kept in float32, with the values of each step in the order in which a load gives the
  // weight's.
  FloatDots(const Gemm& product, const T* weight)
      : rows_(product.shape.rows), inner_(product.inner), weight_(weight), left_(rows_, inner_) {
    const Slice left = product.left.slice;
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t start = left.From(row, 0).offset;
      int64_t k = 0;
      for (; kStep > kLanes && k + kStep <= inner_; k += kStep) {
        const Pairs pairs = LoadPairs(left.array, start + k);
        Store(left_[row] + k, kLanes, pairs.even);
        Store(left_[row] + k + kLanes, kLanes, pairs.odd);
      }
      ForVectors(k, inner_, [&](int64_t i, int64_t count) {
        Store(left_[row] + i, kLanes, Load(left.array, start + i, count));
      });
    }
  }

  int64_t Rows() const { return rows_; }
  int64_t FirstPart(int64_t row) const { return row; }

  template <int64_t kRows, int64_t kColumns>
  INLINE void AddProducts(int64_t row, const int64_t* columns, Vec (&sums)[kRows][kColumns]) const {
    const Matrix left = left_.From(row, 0);
    const int64_t inner = inner_;
    const T* of_column[kColumns];
    UNROLL for (int64_t c = 0; c < kColumns; ++c) of_column[c] = weight_ + columns[c] * inner;
    const auto add = [&](int64_t k, auto load) __attribute__((always_inline)) {
      UNROLL for (int64_t r = 0; r < kRows; ++r) {
        const Vec values = Load(left[r] + k, kLanes);
        UNROLL for (int64_t c = 0; c < kColumns; ++c) {
          sums[r][c] = MultiplyAdd(values, load(of_column[c]), sums[r][c]);
        }
      }
    };
    int64_t k = 0;
    for (; k + kStep <= inner; k += kStep) {
      UNROLL for (int64_t c = 0; c < kColumns; ++c) thin::FetchAhead(of_column[c] + k);
      if constexpr (kStep == kLanes) {
        add(k, [k](const T* values) { return Load(values + k, kLanes); });
      } else {
        add(k, [k](const T* values) { return LoadPairs(values + k).even; });
        // The odd values load again, since no register can keep them.
        UNROLL for (int64_t c = 0; c < kColumns; ++c) asm("" : "+r"(of_column[c]));
        add(k + kLanes, [k](const T* values) { return LoadPairs(values + k).odd; });
      }
    }
    for (; k < inner; k += kLanes) {
      add(k, [=](const T* values) { return Load(values + k, std::min(kLanes, inner - k)); });
    }
  }

 private:
  // A load of bfloat16 gives the even values and the odd ones, and so fills two vectors.
  static constexpr int64_t kStep = std::is_same_v<T, BFloat16> ? 2 * kLanes : kLanes;

  int64_t rows_, inner_;
  const T* weight_;
  Block left_;
};

}  // namespace

void MultiplyThin(const Threads& threads, const Gemm& product) {
  WithData(product.right.slice.array, [&](auto* weight) {
    const int64_t row_bytes = product.inner * static_cast<int64_t>(sizeof *weight);
    thin::Multiply(threads, product, FloatDots(product, weight), row_bytes);
  });
}

}  // namespace npujax
