// Each result is the dot product of a row of `left` and a row of the weight, which is read where it
// lies. A tile of several of each stays in registers. A tile's rows of the weight lie far apart, so
// that each is the next piece of one long run of memory, which the CPU's prefetcher follows.
#include "npujax/_ops/matmul/cpu/thin.h"

namespace npujax {
namespace {

constexpr int64_t kTileRows = 4, kChunkBytes = 1 << 18;

// A load of bfloat16 gives the even values and the odd ones, and so fills two vectors.
template <class T>
constexpr int64_t kStep = std::is_same_v<T, BFloat16> ? 2 * kLanes : kLanes;

// `left` in float32, with the values of each step in the order in which a load gives the weight's.
template <class T>
void ReadLeft(const Gemm& product, Matrix to) {
  const Slice left = product.left.slice;
  for (int64_t row = 0; row < product.shape.rows; ++row) {
    const int64_t start = left.offset + row * left.stride;
    int64_t k = 0;
    for (; kStep<T> > kLanes && k + kStep<T> <= product.inner; k += kStep<T>) {
      const Pairs pairs = LoadPairs(left.array, start + k);
      Store(to[row] + k, kLanes, pairs.even);
      Store(to[row] + k + kLanes, kLanes, pairs.odd);
    }
    ForVectors(k, product.inner, [&](int64_t i, int64_t count) {
      Store(to[row] + i, kLanes, Load(left.array, start + i, count));
    });
  }
}

// Sets the sums of `kRows` rows in the columns with these `numbers`.
template <int64_t kRows, int64_t kColumns, class T>
void Tile(Matrix left, const T* weight, int64_t inner, const int64_t* numbers, Matrix out) {
  const T* of_column[kColumns];
  UNROLL for (int64_t c = 0; c < kColumns; ++c) of_column[c] = weight + numbers[c] * inner;
  Vec sums[kRows][kColumns] = {};
  const auto add = [&](int64_t k, auto load) __attribute__((always_inline)) {
    UNROLL for (int64_t r = 0; r < kRows; ++r) {
      const Vec values = Load(left[r] + k, kLanes);
      UNROLL for (int64_t c = 0; c < kColumns; ++c) {
        sums[r][c] = MultiplyAdd(values, load(of_column[c]), sums[r][c]);
      }
    }
  };
  int64_t k = 0;
  for (; k + kStep<T> <= inner; k += kStep<T>) {
    if constexpr (kStep<T> == kLanes) {
      add(k, [k](const T* row) { return Load(row + k, kLanes); });
    } else {
      add(k, [k](const T* row) { return LoadPairs(row + k).even; });
      asm volatile("" ::: "memory");  // The odd values load again, since no register can keep them.
      add(k + kLanes, [k](const T* row) { return LoadPairs(row + k).odd; });
    }
  }
  for (; k < inner; k += kLanes) {
    add(k, [=](const T* row) { return Load(row + k, std::min(kLanes, inner - k)); });
  }
  UNROLL for (int64_t r = 0; r < kRows; ++r) {
    UNROLL for (int64_t c = 0; c < kColumns; ++c) out[r][numbers[c]] = Sum(sums[r][c]);
  }
}

// Sets all the sums of `shape`, from `kRuns` runs of the weight's rows. The last may be short.
template <int64_t kRuns, int64_t kMostRows, class T>
void SumInRuns(Matrix left, const T* weight, int64_t inner, Shape shape, Matrix sums) {
  const int64_t run = CeilDiv(shape.columns, kRuns);
  for (int64_t i = 0; i < run; ++i) {
    int64_t numbers[kRuns];
    for (int64_t c = 0; c < kRuns; ++c) numbers[c] = std::min(c * run + i, shape.columns - 1);
    for (int64_t r = 0; r < shape.rows; r += kMostRows) {
      WithCount<kMostRows>(shape.rows - r, [&](auto count) {
        Tile<count(), kRuns>(left.From(r, 0), weight, inner, numbers, sums.From(r, 0));
      });
    }
  }
}

// The results in the columns from `first` to `end`.
template <class T>
void Columns(const Gemm& product, Matrix left, const T* weight, int64_t first, int64_t end) {
  const Shape shape{product.shape.rows, end - first};
  const Block sums(shape.rows, shape.columns);
  weight += first * product.inner;
  // Sixteen registers hold only three columns of four rows.
  if (kLanes < 16 && shape.rows > 2) {
    SumInRuns<3, kTileRows>(left, weight, product.inner, shape, sums);
  } else {
    SumInRuns < 4, kLanes<16 ? 2 : kTileRows>(left, weight, product.inner, shape, sums);
  }
  for (int64_t r = 0; r < shape.rows; ++r) {
    const Slice out = product.out.From(r, first);
    ForVectors(0, shape.columns, [&](int64_t c, int64_t count) {
      const Vec bias = product.bias ? Load(product.bias + first + c, count) : Vec{};
      Store(out.array, out.offset + c, count, Load(sums[r] + c, count) + bias);
    });
  }
}

}  // namespace

void MultiplyThin(const Threads& threads, const Gemm& product) {
  const Block left(product.shape.rows, product.inner);
  WithData(product.right.slice.array, [&](auto* weight) {
    using T = std::remove_pointer_t<decltype(weight)>;
    ReadLeft<T>(product, left);
    const int64_t columns = product.shape.columns;
    const int64_t bytes = columns * product.inner * static_cast<int64_t>(sizeof(T));
    // An even number keeps two threads equally busy.
    const int64_t chunks = bytes < kChunkBytes / 2 ? 1 : 2 * CeilDiv(bytes, 2 * kChunkBytes);
    threads.ForChunks(columns, 12 * CeilDiv(columns, 12 * chunks), [&](int64_t begin, int64_t end) {
      Columns(product, left, weight, begin, end);
    });
  });
}

}  // namespace npujax
