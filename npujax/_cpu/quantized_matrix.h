// The arrays of a `QuantizedWeight`, whose layout `quantization/weight.py` describes.
#pragma once

#include "npujax/_cpu/matrix.h"

namespace npujax {

// All the rows of a matrix, or of a stack of them.
struct QuantizedMatrix {
  Shape shape;
  int64_t bits, group_size;  // The latter is a multiple of 32.
  const int8_t* values;
  const BFloat16* scales;

  int64_t RowBytes() const { return CeilDiv(shape.columns * bits, 8); }
  int64_t Groups() const { return CeilDiv(shape.columns, group_size); }
};

INLINE float Widen(BFloat16 value) {
  const uint32_t bits = uint32_t{static_cast<uint16_t>(value)} << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof wide);
  return wide;
}

// Writes a part of `from` as floats, in whole vectors. `column` is a multiple of `kLanes`.
void Dequantize(const QuantizedMatrix& from, int64_t row, int64_t column, Shape shape, Slice to);

}  // namespace npujax
