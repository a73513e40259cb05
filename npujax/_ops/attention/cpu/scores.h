// What both passes share: the logits of a strip of queries against a block of keys.
//
// The queries of all the heads that read one key head are its "columns", in order of position. The
// logits are held key by key, so that a vector is several columns and no sum crosses its lanes.
#pragma once

#include <cfloat>
#include <string>

#include "npujax/_cpu/matrix.h"

namespace npujax::attention {

constexpr int64_t kStripColumns = 64, kStripVectors = kStripColumns / kLanes;
// Blocks start at multiples of this, so a query's sums do not depend on how the work is shared out.
constexpr int64_t kBlockKeys = 96;

struct Span {
  int64_t begin = 0, end = 0;

  int64_t Size() const { return std::max<int64_t>(end - begin, 0); }
  Span Within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Span Joined(Span other) const {
    if (Size() == 0 || other.Size() == 0) return Size() == 0 ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

// One query of one head.
struct Column {
  int64_t batch, head, position;
  int64_t row;                 // In the arrays that are `[B, Sq, N, ...]`.
  Span seen;                   // Empty if the mask or the bias hides all of it.
  int64_t bias_row, mask_row;  // Where key 0 would be in those arrays.
  bool is_bad;                 // Then it sees no key, and its results are NaN.
};

// Neighbouring columns of a strip, and the keys that any of them sees.
struct Run {
  Span columns, keys;
};

// A bias or a mask: `[B or 1, N or 1, Sq or 1, columns]`. A single column serves every key.
struct Broadcast {
  Broadcast(const Call& call, const std::string& name);
  int64_t RowStart(const Column& column) const;
  bool HasOneColumn() const { return shape[3] == 1; }

  Array array;
  int64_t shape[4];
};

// The `Pages` of `passes.py`. Without a `table` the keys and values are plain arrays.
struct Pages {
  explicit Pages(const Call& call);
  // The slots of the `wanted` keys from the first to the end of its page or of its sequence. They
  // begin below 0 if the cache lacks that page.
  Span SlotsOf(Span wanted) const;

  const int32_t *table, *first_keys;
  int64_t sequences = 0, table_width = 0, page_size = 0, count = 0;
};

// The arrays of `Inputs` and `KeySpans`, and their sizes.
struct Problem {
  explicit Problem(const Call& call);

  // A "pair" is one key head of one batch element.
  int64_t Pairs() const { return batch * key_heads; }
  int64_t Strips() const { return CeilDiv(queries * (heads / key_heads), kStripColumns); }
  Column ColumnOf(int64_t pair, int64_t index) const;
  // The rows of a pair in an array that is `[B, Sk, K, row_width]`.
  Slice KeyRows(const Array& array, int64_t pair, int64_t row_width) const;

  int64_t batch, queries, heads, width, keys, key_heads, value_width;
  Array query, key, value;
  Broadcast bias, mask;
  Pages pages;
  const uint8_t* bad_queries;
  const int32_t *begin, *end, *mask_shift;
  int64_t span_stride;  // From one batch element's `begin` and `end` to the next one's.
  const uint32_t *stream_key, *head_stride, *place;
  const float* sink;
  float scale, soft_cap, keep_factor = 1;  // A `soft_cap` of 0 is none.
  int32_t threshold = 0;
};

// Consecutive columns of one pair.
struct Strip {
  explicit Strip(const Problem& problem);
  void Locate(const Problem& problem, int64_t pair, int64_t index);
  void FindRuns();
  // Each column's row of an array that is `[B, Sq, N, row_width]`. It is zero for a column that
  // sees no key, which may be padding that holds NaN.
  void ReadRows(const Array& array, int64_t row_width, Matrix to) const;
  // Those rows lie too far apart for the CPU to fetch them ahead by itself.
  void PrefetchRows(const Array& array, int64_t row_width) const;
  int64_t Vectors() const { return CeilDiv(size, kLanes); }

  // Calls `f(columns, part)` for each run that sees a `part` of `keys`. A product that keeps to
  // these never multiplies one sequence's infinity by another's weight of 0.
  template <class F>
  void ForRuns(Span keys, F f) const {
    for (int64_t i = 0; i < run_count; ++i) {
      const Span part = runs[i].keys.Within(keys);
      if (part.Size() > 0) f(runs[i].columns, part);
    }
  }

  int64_t size = 0, run_count = 0;
  Column columns[kStripColumns];
  Run runs[kStripColumns];  // A column starts one if it shares no key with the run before.
  Span seen_by_any, seen_by_all;
  Ints begin[kStripVectors], end[kStripVectors];
  Bits place[kStripVectors];
  Block queries_transposed;
};

// The keys and values of one block of one pair.
struct KeyBlock {
  explicit KeyBlock(const Problem& problem);
  void Load(const Problem& problem, int64_t pair, Span wanted);
  Matrix KeysOf(Span part) const { return keys.From(part.begin - span.begin, 0); }
  Matrix ValuesOf(Span part) const { return values.From(part.begin - span.begin, 0); }

  Span span;
  Block keys, values;
};

class Logits {
 public:
  explicit Logits(const Problem& problem);
  // The result has a row for each of `keys`, and -inf for what is hidden.
  Matrix Of(const Strip& strip, const KeyBlock& block, Span keys);
  // Turns gradients of the last `Of`'s logits into those before the soft cap.
  void ThroughCap(const Strip& strip, Span keys, Matrix gradients) const;

 private:
  void Cap(const Strip& strip, Span keys);
  void ReadBiasAndMask(const Strip& strip, Span keys);

  const Problem& problem_;
  Block logits_, cap_slopes_, added_by_column_, added_;
};

// `dropout.py`'s hash.
INLINE Bits Mix(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x7feb352d;
  bits = (bits ^ (bits >> 15)) * 0x846ca68b;
  return bits ^ (bits >> 16);
}

// What dropout multiplies the weights of `key` by, for the columns that start at `places`.
INLINE Vec DropoutFactor(const Problem& problem, Bits places, int64_t key) {
  const uint32_t first = static_cast<uint32_t>(key) + problem.stream_key[0];
  const Bits random = Mix(Mix(places + first) ^ problem.stream_key[1]);
  return (Ints)(random >> 8) < problem.threshold ? Splat(problem.keep_factor) : Vec{};
}

// Calls `f(block)` for the part within `seen` of each block of keys.
template <class F>
void ForKeyBlocks(Span seen, F f) {
  if (seen.Size() == 0) return;
  for (int64_t first = seen.begin / kBlockKeys * kBlockKeys; first < seen.end;
       first += kBlockKeys) {
    f(seen.Within({first, first + kBlockKeys}));
  }
}

inline void Scale(float* row, int64_t size, float factor) {
  for (int64_t i = 0; i < size; i += kLanes) Store(row + i, kLanes, factor * Load(row + i, kLanes));
}

}  // namespace npujax::attention
