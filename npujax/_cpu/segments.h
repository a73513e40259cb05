// Consecutive runs of rows, given by lengths that were traced and so may be bad.
#pragma once

#include <vector>

#include "npujax/_cpu/vector.h"

namespace npujax {

// The segments before the first bad one, as `segments.py` defines that.
struct Segments {
  std::vector<int64_t> starts{0};  // Each one's first row, and then the row after the last.
  bool are_all_good = true;

  Segments(const Array& lengths, int64_t rows) {
    for (int64_t segment = 0; segment < lengths.size && are_all_good; ++segment) {
      const int64_t length = lengths.As<int32_t>()[segment], end = starts.back() + length;
      are_all_good = length >= 0 && end <= rows;
      if (are_all_good) starts.push_back(end);
    }
    while (!are_all_good && starts.back() == rows) starts.pop_back();
  }

  int64_t Count() const { return static_cast<int64_t>(starts.size()) - 1; }
  int64_t Length(int64_t segment) const { return starts[segment + 1] - starts[segment]; }
  int64_t Total() const { return starts.back(); }
  // What the rows from `Total()` on are to hold.
  float Remainder() const { return are_all_good ? 0 : kNan; }
};

inline void FillFrom(const Array& array, int64_t first, float value) {
  ForVectors(first, array.size,
             [&](int64_t i, int64_t count) { Store(array, i, count, Splat(value)); });
}

}  // namespace npujax
