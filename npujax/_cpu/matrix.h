// Matrix products in float32 scratch memory, and the copies to and from arrays of any dtype.
#pragma once

#include <memory>

#include "npujax/_cpu/vector.h"

namespace npujax {

struct Shape {
  int64_t rows, columns;
};

// A matrix inside an array of floats, whose rows are `stride` values apart.
struct Slice {
  Array array;
  int64_t offset, stride;

  Slice From(int64_t row, int64_t column) const {
    return {array, offset + row * stride + column, stride};
  }
};

// The left operand of a product, which is read one value at a time and so may lie in any way.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;

  Strided From(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Strided Transposed() const { return {data, column_stride, row_stride}; }
};

// Rows of float32 that can be read and written up to the end of their last vector.
struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix From(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
  Strided AsLeft() const { return {data, stride, 1}; }
};

// A `Matrix` that owns its memory, which is padded to whole vectors both ways and not set. Its rows
// lie an odd number of cache lines apart, since rows a power of two apart would evict one another.
class Block : public Matrix {
 public:
  Block(int64_t rows, int64_t columns);

 private:
  struct GiveBack {
    size_t bytes;
    void operator()(float* memory) const;
  };
  std::unique_ptr<float, GiveBack> memory_;
};

// `out = left @ right` and `out += left @ right`, where `out` has `shape`. Each sum runs in the
// order of `inner`.
void SetProduct(Matrix out, Shape shape, Strided left, Matrix right, int64_t inner);
void AddProduct(Matrix out, Shape shape, Strided left, Matrix right, int64_t inner);

// In each copy `shape` is that of `from`. A transposing one writes whole vectors both ways.
// Only `Read` takes int8.
void Read(Slice from, Shape shape, Matrix to);
void ReadTransposed(Slice from, Shape shape, Matrix to);
void Transpose(Matrix from, Shape shape, Matrix to);
void Write(Matrix from, Shape shape, Slice to);

void Fill(Matrix matrix, Shape shape, float value);

// For AVX-512's dot products, each float of an operand holds values that are neighbours along
// `inner`: two of bfloat16, or four of int8, filled up with zeros. Only that library has these.
enum class Packing : uint8_t { kSingle = 1, kPairs = 2, kQuads = 4 };
enum class Neighbours : uint8_t { kInRow, kInColumn };
// Pairs may also be read from int8 that lies in columns. Quads cannot be transposed.
void ReadPairs(Slice from, Shape shape, Neighbours neighbours, bool transposes, Matrix to);
void ReadQuads(Slice from, Shape shape, Neighbours neighbours, Matrix to);

// What becomes of a product's sums.
struct Finish {
  bool adds;                       // To what `out` holds.
  const float* factors = nullptr;  // One for each column, by which they are multiplied first.
};

// The product of operands in any packing, where `inner` counts floats. The sums of quads are
// exact, and `out` holds their bits as int32.
void PackedProduct(Packing packing, Matrix out, Shape shape, Strided left, Matrix right,
                   int64_t inner, Finish finish);

}  // namespace npujax
