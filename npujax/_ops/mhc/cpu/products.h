// The two products of which the mHC kernels are made. Each keeps a tile of sums in registers.
//
// A `Rows` argument is any function from a row's number to its address.
#pragma once

#include "npujax/_cpu/vector.h"

namespace npujax {

// The tiles' widths, which leave a few registers for the operands.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kMixWidth = 4, kProductsWidth = 4;
#else
constexpr int kMixWidth = 2, kProductsWidth = 3;
#endif

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

struct Range {
  int64_t begin, end;
};

template <class T>
auto RowsOf(T* first, int64_t stride) {
  return [=](int64_t i) { return first + i * stride; };
}

// Covers `range` with calls of `f(first, size)`, where `size` is a constant: `kMost`, then halves.
template <int kMost, class F>
INLINE void ForBlocks(Range range, F f) {
  for (; range.begin + kMost <= range.end; range.begin += kMost) f(range.begin, Constant<kMost>());
  if constexpr (kMost > 1) ForBlocks<(kMost + 1) / 2>(range, f);
}

// For each `j` of `outputs`, the sum over `inputs` of `weight(i, j)` times row `i`. It is handed to
// `emit(j, column, count, sum)` a vector at a time. A tile is at most `kMostHeight` outputs high.
template <int kMostHeight, class Rows, class Weight, class Emit>
__attribute__((flatten)) void Mix(Rows rows, Range inputs, Range outputs, Range columns,
                                  Weight weight, Emit emit) {
  const auto strip = [&](int64_t column, auto width, int64_t count) {
    ForBlocks<kMostHeight>(outputs, [&](int64_t first, auto height) {
      constexpr int kHeight = decltype(height)::value, kWidth = decltype(width)::value;
      Vec sums[kHeight][kWidth] = {};
      for (int64_t i = inputs.begin; i < inputs.end; ++i) {
        Vec values[kWidth];
        UNROLL for (int v = 0; v < kWidth; ++v) {
          values[v] = Load(rows(i) + column + v * kLanes, count);
        }
        UNROLL for (int j = 0; j < kHeight; ++j) {
          UNROLL for (int v = 0; v < kWidth; ++v) sums[j][v] += weight(i, first + j) * values[v];
        }
      }
      UNROLL for (int j = 0; j < kHeight; ++j) {
        UNROLL for (int v = 0; v < kWidth; ++v) {
          emit(first + j, column + v * kLanes, count, sums[j][v]);
        }
      }
    });
  };
  int64_t column = columns.begin;
  for (; column + kMixWidth * kLanes <= columns.end; column += kMixWidth * kLanes) {
    strip(column, Constant<kMixWidth>(), kLanes);
  }
  for (; column < columns.end; column += kLanes) {
    strip(column, Constant<1>(), std::min(kLanes, columns.end - column));
  }
}

// Calls `emit(i, j, sum)` with the sum over `columns` of left row `i` times right row `j`.
template <class LeftRows, class RightRows, class Emit>
__attribute__((flatten)) void InnerProducts(LeftRows left, Range lefts, RightRows right,
                                            Range rights, Range columns, Emit emit) {
  ForBlocks<4>(lefts, [&](int64_t first_left, auto height) {
    ForBlocks<kProductsWidth>(rights, [&](int64_t first_right, auto width) {
      constexpr int kHeight = decltype(height)::value, kWidth = decltype(width)::value;
      Vec sums[kHeight][kWidth] = {};
      ForVectors(columns.begin, columns.end, [&](int64_t column, int64_t count) {
        Vec values[kWidth];
        UNROLL for (int j = 0; j < kWidth; ++j) {
          values[j] = Load(right(first_right + j) + column, count);
        }
        UNROLL for (int i = 0; i < kHeight; ++i) {
          const Vec value = Load(left(first_left + i) + column, count);
          UNROLL for (int j = 0; j < kWidth; ++j) sums[i][j] += value * values[j];
        }
      });
      UNROLL for (int i = 0; i < kHeight; ++i) {
        UNROLL for (int j = 0; j < kWidth; ++j) {
          emit(first_left + i, first_right + j, Sum(sums[i][j]));
        }
      }
    });
  });
}

}  // namespace npujax
