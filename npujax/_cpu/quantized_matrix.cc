#include "npujax/_cpu/quantized_matrix.h"

namespace npujax {
namespace {

// Each lane takes the 32 bits that hold its value, and shifts that to the top and back.
INLINE Vec LoadNibbles(const int8_t* from, int64_t count) {
  uint32_t words[2] = {};
  count == kLanes ? std::memcpy(words, from, kLanes / 2)
                  : std::memcpy(words, from, (count + 1) / 2);
  const Bits lane = (Bits)Numbered(LaneNumbers());
  const Bits own_word = lane < 8 ? Bits{} + words[0] : Bits{} + words[1];
  return __builtin_convertvector((Ints)(own_word << (28 - 4 * (lane & 7))) >> 28, Vec);
}

template <int64_t kBits, class T>
void DequantizeRow(const QuantizedMatrix& from, int64_t row, int64_t begin, int64_t end, T* to) {
  const int64_t group_size = from.group_size, row_bytes = from.RowBytes();
  const int8_t* values = from.values + row * row_bytes;
  const BFloat16* scale = from.scales + row * from.Groups() + begin / group_size;
  int64_t group_end = (begin / group_size + 1) * group_size;
  ForVectors(begin, end, [&](int64_t column, int64_t count) {
    if (column == group_end) ++scale, group_end += group_size;
    const int8_t* bytes = values + column / (8 / kBits);
    Prefetch(bytes + 16 * row_bytes);
    const Vec integers = kBits == 4 ? LoadNibbles(bytes, count) : Load(bytes, count);
    Store(to + (column - begin), kLanes, integers * Widen(*scale));
  });
}

}  // namespace

void Dequantize(const QuantizedMatrix& from, int64_t row, int64_t column, Shape shape, Slice to) {
  WithData(to.array, [&](auto* data) {
    const int64_t end = column + shape.columns;
    for (int64_t i = 0; i < shape.rows; ++i) {
      auto* floats = data + to.From(i, 0).offset;
      from.bits == 4 ? DequantizeRow<4>(from, row + i, column, end, floats)
                     : DequantizeRow<8>(from, row + i, column, end, floats);
    }
  });
}

}  // namespace npujax
