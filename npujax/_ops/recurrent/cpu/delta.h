// What both passes of the gated delta rule know of a call, and of one head's chunk of tokens.
//
// With the state `S` before a chunk, its tokens' updates `U`, its output and the next state are:
//
//   errors  = V - since_start * (K @ S) - (between * K @ K.T, below the diagonal) @ U
//   U       = beta * errors
//   out     = since_start * (Q @ S) + (between * Q @ K.T) @ U
//   S       = since_start[-1] * S + (until_end * K).T @ U
#pragma once

#include <array>

#include "npujax/_cpu/matrix.h"
#include "npujax/_cpu/segments.h"

namespace npujax::delta {

constexpr int64_t kChunk = 32;

struct Problem {
  explicit Problem(const Call& call);

  // One head's part of an array that is like `key`, `value` or `states`.
  Slice OfKeys(const Array& array, int64_t row, int64_t head) const {
    return {array, (row * key_heads + head / Sharers()) * key_width, key_heads * key_width};
  }
  Slice OfValues(const Array& array, int64_t row, int64_t head) const {
    return {array, (row * heads + head) * value_width, heads * value_width};
  }
  Slice OfStates(const Array& array, int64_t sequence, int64_t head) const {
    return {array, (sequence * heads + head) * key_width * value_width, value_width};
  }
  Shape StateShape() const { return {key_width, value_width}; }
  int64_t Sharers() const { return heads / key_heads; }  // The heads that read one key head.

  // Writes the results that no good sequence has.
  void FillRemainingRows(const Array& array) const;
  void FillRemainingStates(const Array& array) const;

  Array query, key, value, states;
  const float *log_decay, *beta;
  float scale;
  int64_t rows, heads, key_heads, key_width, value_width;
  Segments sequences;
};

// Row `i` of `to` becomes `factors[i]` times that of `from`, which may be the same matrix.
void ScaleRows(Matrix to, Shape shape, const float* factors, Matrix from);
void Scale(Matrix matrix, Shape shape, float factor);

class Chunk {
 public:
  explicit Chunk(const Problem& problem);

  // Reads the tokens from `row`, at most up to `end`, and finds their updates.
  void Solve(int64_t row, int64_t end, int64_t head, Matrix state);
  // Reads their queries too, and finds `weights`.
  void ReadQueries(int64_t row, int64_t head);
  // Turns the state before the chunk into the one after it.
  void Advance(Matrix state);

  Shape KeyShape() const { return {size, problem_.key_width}; }
  Shape ValueShape() const { return {size, problem_.value_width}; }
  Shape Square() const { return {size, size}; }
  const float* UntilEnd() const { return between[size - 1]; }

  // Multiplies by `factor * between`, and sets what is above the `diagonal` to zero: 0 for the
  // main one, and -1 for the one below it.
  void Decay(Matrix square, int64_t diagonal, float factor) const;

  int64_t size = 0;
  std::array<float, kChunk> since_start{}, beta{};
  Block between;   // What is left at token `i` of what token `j` wrote.
  Block overlaps;  // `-between * K @ K.T`, below the diagonal.
  Block weights;   // `between * Q @ K.T`.
  Block queries, keys, errors, updates;

 private:
  void ReadGates(int64_t row, int64_t head);

  const Problem& problem_;
  Block transposed_keys_, decayed_keys_, recalled_;
};

}  // namespace npujax::delta
