// `formula.py`'s pass, which here reads only the named rows and writes only those that change.
#include <cmath>
#include <vector>

#include "npujax/_cpu/vector.h"

namespace npujax {
namespace {

constexpr float kEpsilon = 1e-7f;

// Each row that is named, once and in order. An index out of range names none.
template <class Index>
std::vector<int64_t> NamedRows(const Index* ids, int64_t count, int64_t rows) {
  std::vector<uint64_t> flags(CeilDiv(rows, 64));  // One bit for each row.
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = ids[i] < 0 ? ids[i] + rows : ids[i];
    if (0 <= row && row < rows) flags[row / 64] |= uint64_t{1} << row % 64;
  }
  std::vector<int64_t> named;
  named.reserve(std::min(count, rows));
  for (int64_t first = 0; first < rows; first += 64) {
    for (uint64_t left = flags[first / 64]; left != 0; left &= left - 1) {
      named.push_back(first + __builtin_ctzll(left));
    }
  }
  return named;
}

// The size of the element that dominates the norm: the largest, or the smallest if `p` is negative.
// It is NaN if any element is.
template <class T>
float Anchor(const T* row, int64_t dim, float p) {
  // The bits of sizes are ordered as the sizes are, with NaN above them all.
  Ints largest{}, smallest = (Ints)Splat(INFINITY), lane{};
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  ForVectors(0, dim, [&](int64_t i, int64_t count) {
    const Ints size = (Ints)Abs(Load(row + i, count));
    largest = size > largest ? size : largest;
    const Ints loaded = lane < static_cast<int32_t>(count);
    smallest = (loaded & (size < smallest)) ? size : smallest;
  });
  const Vec candidates = (Vec)(p < 0 ? smallest : largest);
  float anchor = candidates[0];
  for (int i = 0; i < kLanes; ++i) {
    if (std::isnan(((Vec)largest)[i])) return kNan;
    anchor = p < 0 ? std::min(anchor, candidates[i]) : std::max(anchor, candidates[i]);
  }
  return anchor;
}

// The `p`-norm of `scale * row`, whose anchor is given.
template <class T>
float Norm(const T* row, int64_t dim, float p, float scale, float anchor) {
  if (std::isinf(p)) return anchor;
  if (p == 2) return std::sqrt(SumOfSquares(row, dim, scale));
  Vec total{};
  ForVectors(0, dim, [&](int64_t i, int64_t count) {
    const Vec size = Abs(scale * Load(row + i, count));
    if (p == 0) {
      total += size != 0 ? Splat(1) : Vec{};
    } else if (p == 1) {
      total += size;
    } else {  // With the anchor at exactly 1, no term exceeds 1 whatever the power.
      const Vec ratio = size == anchor ? Splat(1) : size / anchor;
      for (int lane = 0; lane < count; ++lane) total[lane] += std::pow(ratio[lane], p);
    }
  });
  return p == 0 || p == 1 ? Sum(total) : anchor * std::pow(Sum(total), 1 / p);
}

template <class T>
void RenormRow(T* row, int64_t dim, float max_norm, float p) {
  // `scale` is a power of two that brings the row near 1, where its norm cannot overflow nor
  // `factor` underflow. An ordinary 2-norm and limit need none, which saves a reading of the row.
  float scale = 1;
  float norm = p == 2 ? std::sqrt(SumOfSquares(row, dim)) : 0;
  if (!(norm > 1e-9f && norm < 1e9f && max_norm > 1e-9f)) {
    const float anchor = Anchor(row, dim, p);
    if (std::isnan(anchor)) return;
    if (p != 0) scale = std::ldexp(1.0f, -std::clamp(std::ilogb(anchor), -126, 126));
    norm = Norm(row, dim, p, scale, scale * anchor);
  }
  if (!(norm > max_norm * scale)) return;
  const float factor = max_norm / (norm + kEpsilon * scale);
  ForVectors(0, dim, [=](int64_t i, int64_t count) {
    Store(row + i, count, Load(row + i, count) * scale * factor);
  });
}

template <class T>
void Renorm(const Call& call, const T* weight) {
  const int64_t rows = call.Size("rows"), dim = call.Size("dim");
  const float max_norm = *call["max_norm"].As<float>();
  const auto p = static_cast<float>(call.Value("norm_type"));
  const Array ids = call["ids"];
  const std::vector<int64_t> named = ids.dtype == Dtype::kInt32
                                         ? NamedRows(ids.As<int32_t>(), ids.size, rows)
                                         : NamedRows(ids.As<int64_t>(), ids.size, rows);
  T* table = call["new_weight"].As<T>();
  if (table != weight) {
    call.threads.ForChunks(rows * dim, 16 * ItemsPerChunk(1), [&](int64_t begin, int64_t end) {
      std::memcpy(table + begin, weight + begin, (end - begin) * sizeof(T));
    });
  }
  const auto count = static_cast<int64_t>(named.size());
  call.threads.ForChunks(count, ItemsPerChunk(dim), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      // The rows are scattered, so the processor cannot guess the next one.
      const T* later = table + named[std::min(i + 2, end - 1)] * dim;
      for (int64_t j = 0; j < dim; j += 64 / sizeof(T)) Prefetch(later + j);
      RenormRow(table + named[i] * dim, dim, max_norm, p);
    }
  });
}

const Kernel kRenorm("renorm", [](const Call& call) {
  WithData(call["weight"], [&](auto* weight) { Renorm(call, weight); });
});

}  // namespace
}  // namespace npujax
