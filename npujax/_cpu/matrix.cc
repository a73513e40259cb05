#include "npujax/_cpu/matrix.h"

#include <array>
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

template <Packing kPacking>
INLINE Vec AddProducts(float factor, Vec values, Vec sum) {
#if defined(__AVX512F__)
  const Vec bits = _mm512_set1_ps(factor);
  if constexpr (kPacking == Packing::kPairs) return AddProductsOfPairs(bits, values, sum);
  if constexpr (kPacking == Packing::kQuads) return AddProductsOfQuads(bits, values, sum);
#endif
  return sum + factor * values;
}

// Two arguments are references, since a copy on the stack would wait for the last tile's stores.
template <Packing kPacking, int kHeight, int kWidth>
__attribute__((noinline)) void Tile(Matrix out, const Strided& left_rows, Matrix right,
                                    int64_t inner, const Finish& how) {
  const Strided left{left_rows.data, left_rows.row_stride, left_rows.column_stride};
  const Finish finish{how.adds, how.factors};
  Vec sums[kHeight][kWidth];
  UNROLL for (int i = 0; i < kHeight; ++i) {
    UNROLL for (int v = 0; v < kWidth; ++v) {
      // Integers may be added in any order, so theirs start from the total.
      const bool continues = kPacking == Packing::kQuads && finish.adds;
      sums[i][v] = continues ? Load(out[i] + v * kLanes, kLanes) : Vec{};
      __builtin_prefetch(out[i] + v * kLanes);
    }
  }
#pragma GCC unroll 4  // The loop's own instructions would compete with the products.
  for (int64_t k = 0; k < inner; ++k) {
    Vec values[kWidth];
    UNROLL for (int v = 0; v < kWidth; ++v) values[v] = Load(right[k] + v * kLanes, kLanes);
    UNROLL for (int i = 0; i < kHeight; ++i) {
      const float factor = left.data[i * left.row_stride + k * left.column_stride];
      UNROLL for (int v = 0; v < kWidth; ++v) {
        sums[i][v] = AddProducts<kPacking>(factor, values[v], sums[i][v]);
      }
    }
  }
  UNROLL for (int v = 0; v < kWidth; ++v) {
    const Vec factors = finish.factors ? Load(finish.factors + v * kLanes, kLanes) : Splat(1);
    UNROLL for (int i = 0; i < kHeight; ++i) {
      float* total = out[i] + v * kLanes;
      const Vec before = finish.adds ? Load(total, kLanes) : Vec{};
      const Vec sum = sums[i][v];
      Store(total, kLanes, kPacking == Packing::kQuads ? sum : MultiplyAdd(factors, sum, before));
    }
  }
}

// The tile of that height and width, which are at most these.
template <Packing kPacking, int kHeight = kTileHeight, int kWidth = kTileWidth>
INLINE auto TileOf(int64_t height, int64_t width) {
  if constexpr (kHeight > 1) {
    if (height < kHeight) return TileOf<kPacking, kHeight - 1, kWidth>(height, width);
  }
  if constexpr (kWidth > 1) {
    if (height >= kHeight && width < kWidth) {
      return TileOf<kPacking, kHeight, kWidth - 1>(kHeight, width);
    }
  }
  return &Tile<kPacking, kHeight, kWidth>;
}

template <Packing kPacking>
void Product(Matrix out, Shape shape, Strided left, Matrix right, int64_t inner, Finish finish) {
  const int64_t vectors = CeilDiv(shape.columns, kLanes);
  for (int64_t v = 0, tiles = CeilDiv(vectors, kTileWidth); tiles > 0; --tiles) {
    const int64_t width = CeilDiv(vectors - v, tiles);  // Evenly, since a narrow tile is slow.
    const Finish own{finish.adds, finish.factors ? finish.factors + v * kLanes : nullptr};
    for (int64_t row = 0; row < shape.rows; row += kTileHeight) {
      const auto tile = TileOf<kPacking>(shape.rows - row, width);
      tile(out.From(row, v * kLanes), left.From(row, 0), right.From(0, v * kLanes), inner, own);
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

// The sources of a copy. Each gives a matrix of `Size()` floats, a vector at a time.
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

// Neighbours in a row already lie as a float holds them.
template <class T>
struct PackedInRows {
  static constexpr int64_t kCount = sizeof(float) / sizeof(T);
  Values<T> values;

  Shape Size() const { return {values.shape.rows, CeilDiv(values.shape.columns, kCount)}; }
  const T* At(int64_t row, int64_t column) const { return values.At(row, kCount * column); }
  INLINE Vec Get(int64_t row, int64_t column, int64_t count) const {
    const int64_t remaining = values.shape.columns - kCount * column;
    if (kCount * count <= remaining) return ReadLanes<Vec>(At(row, column), count);
    Vec packed{};
    std::memcpy(&packed, At(row, column), remaining * sizeof(T));
    return packed;
  }
};

template <class T>
struct PairsInColumns {
  Values<T> values;

  Shape Size() const { return {CeilDiv(values.shape.rows, 2), values.shape.columns}; }
  const T* At(int64_t row, int64_t column) const { return values.At(2 * row, column); }
  INLINE Vec Get(int64_t row, int64_t column, int64_t count) const {
    const Bits first = (Bits)values.Get(2 * row, column, count) >> 16;
    if (2 * row + 1 == values.shape.rows) return (Vec)first;
    return (Vec)(first | (Bits)values.Get(2 * row + 1, column, count));
  }
};

// Each byte has 128 added, since the dot product takes one of its operands as unsigned.
constexpr uint32_t kOffsets = 0x80808080;

struct QuadsInColumns {
  Values<int8_t> values;

  Shape Size() const { return {CeilDiv(values.shape.rows, 4), values.shape.columns}; }
  const int8_t* At(int64_t row, int64_t column) const { return values.At(4 * row, column); }
  INLINE Vec Get(int64_t row, int64_t column, int64_t count) const {
    Bits quads{};
    UNROLL for (int64_t i = 0; i < 4; ++i) {
      if (4 * row + i >= values.shape.rows) continue;
      const int8_t* bytes = values.At(4 * row + i, column);
      Prefetch(bytes + 16 * values.stride);
      quads |= ((Bits)LoadIntegers(bytes, count) & 0xff) << (8 * i);
    }
    return (Vec)(quads ^ kOffsets);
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

// A thread keeps the memory of its last few small blocks. A model asks for the same sizes again and
// again, and threads that allocate at the same moment put one another to sleep.
class SpareMemory {
 public:
  static SpareMemory& OfThread() {
    thread_local SpareMemory spare;
    return spare;
  }

  float* Take(size_t bytes) {
    for (Entry& entry : entries_) {
      if (entry.memory && entry.bytes == bytes) return entry.memory.release();
    }
    return new float[bytes / sizeof(float)];
  }

  void Keep(std::unique_ptr<float[]> memory, size_t bytes) {
    if (bytes > kMostBytes) return;
    const auto is_free = [](const Entry& entry) { return !entry.memory; };
    auto* place = std::find_if(entries_.begin(), entries_.end(), is_free);
    if (place == entries_.end()) place = &entries_[evictions_++ % entries_.size()];
    *place = {std::move(memory), bytes};
  }

 private:
  static constexpr size_t kMostBytes = 1 << 18;

  struct Entry {
    std::unique_ptr<float[]> memory;
    size_t bytes = 0;
  };

  std::array<Entry, 16> entries_;
  size_t evictions_ = 0;
};

}  // namespace

Block::Block(int64_t rows, int64_t columns) : Matrix{nullptr, CeilDiv(columns, 32) * 32 + 16} {
  // Aligned by hand: glibc's aligned allocations leave splinters, between which its heap grows.
  const size_t size = CeilDiv(rows, kLanes) * kLanes * stride, line = 64;
  size_t space = size * sizeof(float) + line;
  memory_ = {SpareMemory::OfThread().Take(space), GiveBack{space}};
  void* start = memory_.get();
  data = static_cast<float*>(std::align(line, size * sizeof(float), start, space));
}

void Block::GiveBack::operator()(float* memory) const {
  SpareMemory::OfThread().Keep(std::unique_ptr<float[]>(memory), bytes);
}

void SetProduct(Matrix out, Shape shape, Strided left, Matrix right, int64_t inner) {
  Product<Packing::kSingle>(out, shape, left, right, inner, {false});
}

void AddProduct(Matrix out, Shape shape, Strided left, Matrix right, int64_t inner) {
  Product<Packing::kSingle>(out, shape, left, right, inner, {true});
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
  if (from.array.dtype == Dtype::kInt8) {
    return CopyRows(PairsInColumns<int8_t>{ValuesOf(from.array.As<int8_t>(), from, shape)}, to);
  }
  const auto copy = [=](auto pairs) {
    transposes ? TransposeRows(pairs, to) : CopyRows(pairs, to);
  };
  const Values<BFloat16> values = ValuesOf(from.array.As<BFloat16>(), from, shape);
  if (neighbours == Neighbours::kInRow) return copy(PackedInRows<BFloat16>{values});
  copy(PairsInColumns<BFloat16>{values});
}

void ReadQuads(Slice from, Shape shape, Neighbours neighbours, Matrix to) {
  const Values<int8_t> values = ValuesOf(from.array.As<int8_t>(), from, shape);
  if (neighbours == Neighbours::kInRow) return CopyRows(PackedInRows<int8_t>{values}, to);
  CopyRows(QuadsInColumns{values}, to);
}

// Takes from each sum what the offsets of `right` added to it. The rows of `left` are contiguous.
static void RemoveOffsets(Matrix out, Shape shape, Strided left, int64_t inner) {
  for (int64_t row = 0; row < shape.rows; ++row) {
    Bits excess{};
    ForVectors(0, inner, [&](int64_t k, int64_t count) {
      const Vec quads = Load(left.From(row, k).data, count);
      excess += (Bits)AddProductsOfQuads(quads, (Vec)(Bits{} + kOffsets), Vec{});
    });
    UNROLL for (int64_t lanes = 1; lanes < kLanes; lanes *= 2) {  // Each lane gets their sum.
      const Vec bits = (Vec)excess;
      excess = (Bits)EveryOther<0>(bits, bits) + (Bits)EveryOther<1>(bits, bits);
    }
    for (int64_t c = 0; c < shape.columns; c += kLanes) {
      Store(out[row] + c, kLanes, (Vec)((Bits)Load(out[row] + c, kLanes) - excess));
    }
  }
}
#endif

void PackedProduct([[maybe_unused]] Packing packing, Matrix out, Shape shape, Strided left,
                   Matrix right, int64_t inner, Finish finish) {
#if defined(__AVX512F__)
  if (packing == Packing::kPairs) {
    return Product<Packing::kPairs>(out, shape, left, right, inner, finish);
  }
  if (packing == Packing::kQuads) {
    Product<Packing::kQuads>(out, shape, left, right, inner, finish);
    return RemoveOffsets(out, shape, left, inner);
  }
#endif
  Product<Packing::kSingle>(out, shape, left, right, inner, finish);
}

}  // namespace npujax
