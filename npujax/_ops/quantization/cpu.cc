// `formula.py`'s `quantize`, to int8 with a scale for each row. A row is read twice, from the
// cache.
#include "npujax/_cpu/vector.h"

namespace npujax {
namespace {

// NaN if any value is. Magnitudes are in the order of their bits, and a NaN's are the largest.
template <class T>
float LargestMagnitude(const T* row, int64_t width) {
  Ints most{};
  const auto include = [&](Vec values) {
    const Ints bits = (Ints)Abs(values);
    most = bits > most ? bits : most;
  };
  int64_t i = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
      const Pairs pairs = LoadPairs(row + i);
      include(pairs.even), include(pairs.odd);
    }
  }
  ForVectors(i, width, [&](int64_t j, int64_t count) { include(Load(row + j, count)); });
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
  // The ratio is at most 127. This sum holds it in its last bits, rounded with ties to even.
  const auto rounded = [=](Vec values) { return (Bits)(values / scale + 0x1.8p23f); };
  int64_t i = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
      Prefetch(row + width + i);
      const Pairs pairs = LoadPairs(row + i);
      StoreLowBytes(q + i, rounded(pairs.even), rounded(pairs.odd));
    }
  }
  ForVectors(i, width, [=](int64_t j, int64_t count) {
    Prefetch(row + width + j);
    StoreLowBytes(q + j, count, (Ints)rounded(Load(row + j, count)));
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
