#include "npujax/_cpu/matrix.h"

#include <utility>

namespace npujax {
namespace {

// A tile of sums stays in registers, and leaves a few for the operands. Its width counts vectors.
constexpr int kTileHeight = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileWidth = 4;
#else
constexpr int kTileWidth = 2;
#endif

template <bool kPairs>
INLINE void MultiplyAdd(Vec& sum, float factor, Vec values) {
#if defined(__AVX512F__)
  if constexpr (kPairs) {  // In assembly, so that the library is not built for this extension.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_ps(factor)), "v"(values));
    return;
  }
#endif
  sum += factor * values;
}

template <bool kPairs, int kHeight, int kWidth>
__attribute__((noinline)) void Tile(Matrix out, Strided left, Matrix right, int64_t inner,
                                    bool adds) {
  Vec sums[kHeight][kWidth];
  UNROLL for (int i = 0; i < kHeight; ++i) {
    UNROLL for (int v = 0; v < kWidth; ++v) {
      sums[i][v] = Vec{};
      __builtin_prefetch(out[i] + v * kLanes);
    }
  }
#pragma GCC unroll 4  // The loop's own instructions would compete with the products.
  for (int64_t k = 0; k < inner; ++k) {
    Vec values[kWidth];
    UNROLL for (int v = 0; v < kWidth; ++v) values[v] = Load(right[k] + v * kLanes, kLanes);
    UNROLL for (int i = 0; i < kHeight; ++i) {
      const float factor = left.data[i * left.row_stride + k * left.column_stride];
      UNROLL for (int v = 0; v < kWidth; ++v) MultiplyAdd<kPairs>(sums[i][v], factor, values[v]);
    }
  }
  UNROLL for (int i = 0; i < kHeight; ++i) {
    UNROLL for (int v = 0; v < kWidth; ++v) {
      float* total = out[i] + v * kLanes;
      Store(total, kLanes, adds ? sums[i][v] + Load(total, kLanes) : sums[i][v]);
    }
  }
}

// The tile of that height and width, which are at most these.
template <bool kPairs, int kHeight = kTileHeight, int kWidth = kTileWidth>
INLINE auto TileOf(int64_t height, int64_t width) {
  if constexpr (kHeight > 1) {
    if (height < kHeight) return TileOf<kPairs, kHeight - 1, kWidth>(height, width);
  }
  if constexpr (kWidth > 1) {
    if (height >= kHeight && width < kWidth) {
      return TileOf<kPairs, kHeight, kWidth - 1>(kHeight, width);
    }
  }
  return &Tile<kPairs, kHeight, kWidth>;
}

template <bool kPairs>
void Product(Matrix out, Shape shape, Strided left, Matrix right, int64_t inner, bool adds) {
  const int64_t vectors = CeilDiv(shape.columns, kLanes);
  for (int64_t v = 0, tiles = CeilDiv(vectors, kTileWidth); tiles > 0; --tiles) {
    const int64_t width = CeilDiv(vectors - v, tiles);  // Evenly, since a narrow tile is slow.
    for (int64_t row = 0; row < shape.rows; row += kTileHeight) {
      const Strided rows{left.data + row * left.row_stride, left.row_stride, left.column_stride};
      const auto tile = TileOf<kPairs>(shape.rows - row, width);
      tile(out.From(row, v * kLanes), rows, right.From(0, v * kLanes), inner, adds);
    }
    v += width;
  }
}

// The lanes of `a` and `b` in turn, from lane `kFirst` of each.
template <int kFirst, int... kLane>
INLINE Vec Zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return SHUFFLE(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

// Zipping the upper rows with the lower, log2(kLanes) times over, transposes a square.
INLINE void TransposeSquare(Vec (&rows)[kLanes]) {
  UNROLL for (int64_t round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    UNROLL for (int64_t i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = Zip<0>(rows[i], rows[i + kLanes / 2], LaneNumbers());
      zipped[2 * i + 1] = Zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], LaneNumbers());
    }
    UNROLL for (int64_t i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// The three sources of a copy. Each gives a matrix of `Size()` floats, a vector at a time.
template <class T>
struct Values {
  const T* data;
  int64_t stride;
  Shape shape;

  Shape Size() const { return shape; }
  const T* At(int64_t row, int64_t column) const { return data + row * stride + column; }
  INLINE Vec Get(int64_t row, int64_t column, int64_t count) const {
    return Load(At(row, column), count);
  }
};

struct PairsInRows {
  Values<BFloat16> values;

  Shape Size() const { return {values.shape.rows, CeilDiv(values.shape.columns, 2)}; }
  const BFloat16* At(int64_t row, int64_t column) const { return values.At(row, 2 * column); }
  INLINE Vec Get(int64_t row, int64_t column, int64_t count) const {
    if (2 * (column + count) <= values.shape.columns) return ReadLanes<Vec>(At(row, column), count);
    Vec pairs{};
    std::memcpy(&pairs, At(row, column), (2 * count - 1) * sizeof(BFloat16));
    return pairs;
  }
};

struct PairsInColumns {
  Values<BFloat16> values;

  Shape Size() const { return {CeilDiv(values.shape.rows, 2), values.shape.columns}; }
  const BFloat16* At(int64_t row, int64_t column) const { return values.At(2 * row, column); }
  INLINE Vec Get(int64_t row, int64_t column, int64_t count) const {
    const Bits first = (Bits)values.Get(2 * row, column, count) >> 16;
    if (2 * row + 1 == values.shape.rows) return (Vec)first;
    return (Vec)(first | (Bits)values.Get(2 * row + 1, column, count));
  }
};

template <class T>
Values<T> ValuesOf(const T* data, Slice slice, Shape shape) {
  return {data + slice.offset, slice.stride, shape};
}

template <class Source>
void CopyRows(Source from, Matrix to) {
  const Shape shape = from.Size();
  for (int64_t row = 0; row < shape.rows; ++row) {
    const int64_t later = std::min(row + 4, shape.rows - 1);
    ForVectors(0, shape.columns, [=](int64_t column, int64_t count) {
      Prefetch(from.At(later, column));
      Store(to[row] + column, kLanes, from.Get(row, column, count));
    });
  }
}

template <class Source>
void TransposeRows(Source from, Matrix to) {
  const Shape shape = from.Size();
  for (int64_t top = 0; top < shape.rows; top += kLanes) {
    const int64_t last = shape.rows - 1;  // It stands in for the rows after it.
    ForVectors(0, shape.columns, [=](int64_t column, int64_t count) {
      Vec square[kLanes];
      UNROLL for (int64_t i = 0; i < kLanes; ++i) {
        Prefetch(from.At(std::min(top + kLanes + i, last), column));
        square[i] = from.Get(std::min(top + i, last), column, count);
      }
      TransposeSquare(square);
      UNROLL for (int64_t i = 0; i < kLanes; ++i) Store(to[column + i] + top, kLanes, square[i]);
    });
  }
}

}  // namespace

Block::Block(int64_t rows, int64_t columns) : Matrix{nullptr, CeilDiv(columns, 32) * 32 + 16} {
  // Aligned by hand: glibc's aligned allocations leave splinters, between which its heap grows.
  const size_t size = CeilDiv(rows, kLanes) * kLanes * stride, line = 64;
  size_t space = size * sizeof(float) + line;
  memory_.reset(new float[space / sizeof(float)]);
  void* start = memory_.get();
  data = static_cast<float*>(std::align(line, size * sizeof(float), start, space));
}

void SetProduct(Matrix out, Shape shape, Strided left, Matrix right, int64_t inner) {
  Product<false>(out, shape, left, right, inner, false);
}

void AddProduct(Matrix out, Shape shape, Strided left, Matrix right, int64_t inner) {
  Product<false>(out, shape, left, right, inner, true);
}

void Read(Slice from, Shape shape, Matrix to) {
  if (from.array.dtype == Dtype::kInt8) {
    return CopyRows(ValuesOf(from.array.As<int8_t>(), from, shape), to);
  }
  WithData(from.array, [=](auto* data) { CopyRows(ValuesOf(data, from, shape), to); });
}

void ReadTransposed(Slice from, Shape shape, Matrix to) {
  WithData(from.array, [=](auto* data) { TransposeRows(ValuesOf(data, from, shape), to); });
}

void Transpose(Matrix from, Shape shape, Matrix to) {
  TransposeRows(Values<float>{from.data, from.stride, shape}, to);
}

void Write(Matrix from, Shape shape, Slice to) {
  WithData(to.array, [=](auto* data) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      auto* values = data + to.From(row, 0).offset;
      ForVectors(0, shape.columns, [=](int64_t i, int64_t count) {
        Store(values + i, count, Load(from[row] + i, kLanes));
      });
    }
  });
}

void Fill(Matrix matrix, Shape shape, float value) {
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t i = 0; i < shape.columns; i += kLanes) {
      Store(matrix[row] + i, kLanes, Splat(value));
    }
  }
}

#if defined(__AVX512F__)
void ReadPairs(Slice from, Shape shape, Neighbours neighbours, bool transposes, Matrix to) {
  const auto copy = [=](auto pairs) {
    transposes ? TransposeRows(pairs, to) : CopyRows(pairs, to);
  };
  const Values<BFloat16> values = ValuesOf(from.array.As<BFloat16>(), from, shape);
  neighbours == Neighbours::kInRow ? copy(PairsInRows{values}) : copy(PairsInColumns{values});
}

void ProductOfPairs(Matrix out, Shape shape, Strided left, Matrix right, int64_t pairs, bool adds) {
  Product<true>(out, shape, left, right, pairs, adds);
}
#endif

}  // namespace npujax
