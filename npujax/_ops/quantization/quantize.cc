// `formula.py`'s `quantize`, to int8 with a scale for each row. A row is read twice, from the
// cache.
#include "npujax/_core/vector.h"

namespace npujax {
namespace {

// NaN if any value is. Magnitudes are in the order of their bits, and a NaN's are the largest.
template <class T>
float LargestMagnitude(const T* row, int64_t width) {
  Ints most{};
  ForVectors(0, width, [&](int64_t i, int64_t count) {
    const Ints bits = (Ints)Abs(Load(row + i, count));
    most = bits > most ? bits : most;
  });
  for (int64_t lane = 1; lane < kLanes; ++lane) most[0] = std::max(most[0], most[lane]);
  return ((Vec)most)[0];
}

template <class T>
float QuantizeRow(const T* row, int64_t width, int8_t* q) {
  const float scale = LargestMagnitude(row, width) / 127;
  if (!(scale > 0 && scale < kInfinity)) {
    std::memset(q, 0, width);
    return scale;
  }
  ForVectors(0, width, [=](int64_t i, int64_t count) {
    Prefetch(row + width + i);
    // The ratio is at most 127. This sum holds it in its last bits, rounded with ties to even.
    StoreLowBytes(q + i, count, (Ints)(Load(row + i, count) / scale + 0x1.8p23f));
  });
  return scale;
}

const Kernel kQuantizeRows("quantize_rows", [](const Call& call) {
  const Array x = call["x"], scales = call["scale"];
  const int64_t width = x.size / scales.size;
  int8_t* q = call["q"].As<int8_t>();
  WithData(x, [&](auto* values) {
    call.threads.ForChunks(scales.size, ItemsPerChunk(width), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        scales.As<float>()[row] = QuantizeRow(values + row * width, width, q + row * width);
      }
    });
  });
});

}  // namespace
}  // namespace npujax
