// `linear` for a few rows, whose time is that of reading the weight once.
//
// Each result is the dot product of a row of `left` and a row of the weight, which is read where it
// lies. A tile of several of each stays in registers. A tile's rows of the weight lie far apart, so
// that each is the next piece of one long run of memory, which the CPU's prefetcher follows.
#pragma once

#include "npujax/_cpu/gemm.h"

namespace npujax {

// `passes.py` repeats this rule.
inline bool IsThin(const Gemm& product) {
  return product.shape.rows < 32 && !product.left.transposed && product.right.transposed;
}

// A row's sums do not depend on how many other rows there are.
void MultiplyThin(const Threads& threads, const Gemm& product);

// For a quantized `right`. It returns false, and does nothing, unless all of `left` is finite.
bool MultiplyThinQuantized(const Threads& threads, const Gemm& product);

namespace thin {

constexpr int64_t kTileRows = 4;
// Each run starts slowly, so a thread's share is cut up only if it is large.
constexpr int64_t kLeastChunkBytes = 1 << 15, kMostChunkBytes = 1 << 21;

// The CPU's own prefetcher stops at the end of each page of memory.
INLINE void FetchAhead(const void* place, int64_t bytes = 2048) {
  __builtin_prefetch(static_cast<const char*>(place) + bytes);
}

// Sets the sums of the columns from `first` to `end`, in `kRuns` runs. The last may be short.
template <int64_t kRuns, int64_t kMostRows, class Dots>
void SumInRuns(const Dots& dots, int64_t first, int64_t end, Matrix sums) {
  const int64_t run = CeilDiv(end - first, kRuns), rows = dots.Rows();
  for (int64_t i = 0; i < run; ++i) {
    int64_t columns[kRuns];
    for (int64_t c = 0; c < kRuns; ++c) columns[c] = std::min(first + c * run + i, end - 1);
    for (int64_t row = 0; row < rows; row += kMostRows) {
      WithCount<kMostRows>(rows - row, [&](auto count) {
        constexpr int64_t kRows = count();
        Vec tile[kRows][kRuns];
        UNROLL for (int64_t i = 0; i < kRows * kRuns; ++i) tile[i / kRuns][i % kRuns] = Vec{};
        dots.AddProducts(row, columns, tile);
        UNROLL for (int64_t r = 0; r < kRows; ++r) {
          Vec of_row[4] = {tile[r][0], tile[r][1], tile[r][2], tile[r][kRuns - 1]};
          const Vec totals = Sums(of_row);
          UNROLL for (int64_t c = 0; c < kRuns; ++c) sums[row + r][columns[c] - first] = totals[c];
        }
      });
    }
  }
}

template <class Dots>
void Columns(const Gemm& product, const Dots& dots, int64_t first, int64_t end) {
  const Block sums(dots.Rows(), end - first);
  // Sixteen registers hold only three columns of four rows.
  if (kLanes < 16 && dots.Rows() > 2) {
    SumInRuns<3, kTileRows>(dots, first, end, sums);
  } else {
    SumInRuns<4, (kLanes < 16 ? 2 : kTileRows)>(dots, first, end, sums);
  }
  for (int64_t r = 0; r < product.shape.rows; ++r) {
    const Slice out = product.out.From(r, first);
    ForVectors(0, end - first, [&](int64_t c, int64_t count) {
      Vec total = product.bias ? Load(product.bias + first + c, count) : Vec{};
      for (int64_t part = dots.FirstPart(r); part < dots.FirstPart(r + 1); ++part) {
        total += Load(sums[part] + c, count);
      }
      Store(out.array, out.offset + c, count, total);
    });
  }
}

// `dots` has `Rows()` rows. Those from `FirstPart(r)` to `FirstPart(r + 1)` add up to row `r` of
// `left`. Its `AddProducts` fills a tile with vectors whose lanes add up to the dot products.
template <class Dots>
void Multiply(const Threads& threads, const Gemm& product, const Dots& dots, int64_t row_bytes) {
  const int64_t columns = product.shape.columns, bytes = columns * row_bytes;
  const int64_t evenly = threads.count * CeilDiv(bytes, threads.count * kMostChunkBytes);
  const int64_t chunks = std::min(evenly, CeilDiv(bytes, kLeastChunkBytes));
  threads.ForChunks(columns, 12 * CeilDiv(columns, 12 * chunks),
                    [&](int64_t begin, int64_t end) { Columns(product, dots, begin, end); });
}

}  // namespace thin
}  // namespace npujax
