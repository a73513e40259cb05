// The gated delta rule's forward pass. A task is one head of one sequence.
#include "npujax/_ops/recurrent/cpu/delta.h"

#include <cmath>

namespace npujax::delta {

Problem::Problem(const Call& call)
    : query(call["query"]),
      key(call["key"]),
      value(call["value"]),
      states(call["states"]),
      log_decay(call["log_decay"].As<float>()),
      beta(call["beta"].As<float>()),
      scale(*call["scale"].As<float>()),
      rows(call.Size("rows")),
      heads(call["beta"].size / rows),
      key_heads(call.Size("key_heads")),
      key_width(key.size / (rows * key_heads)),
      value_width(value.size / (rows * heads)),
      sequences(call["lengths"], rows) {}

void Problem::FillRemainingRows(const Array& array) const {
  FillFrom(array, sequences.Total() * (array.size / rows), sequences.Remainder());
}

void Problem::FillRemainingStates(const Array& array) const {
  FillFrom(array, OfStates(array, sequences.Count(), 0).offset, kNan);
}

void ScaleRows(Matrix to, Shape shape, const float* factors, Matrix from) {
  for (int64_t row = 0; row < shape.rows; ++row) {
    const float factor = factors[row];
    for (int64_t c = 0; c < shape.columns; c += kLanes) {
      Store(to[row] + c, kLanes, factor * Load(from[row] + c, kLanes));
    }
  }
}

void Scale(Matrix matrix, Shape shape, float factor) {
  for (int64_t row = 0; row < shape.rows; ++row) {
    ScaleRows(matrix.From(row, 0), {1, shape.columns}, &factor, matrix.From(row, 0));
  }
}

Chunk::Chunk(const Problem& problem)
    : between(kChunk, kChunk),
      overlaps(kChunk, kChunk),
      weights(kChunk, kChunk),
      queries(kChunk, problem.key_width),
      keys(kChunk, problem.key_width),
      errors(kChunk, problem.value_width),
      updates(kChunk, problem.value_width),
      problem_(problem),
      transposed_keys_(problem.key_width, kChunk),
      decayed_keys_(kChunk, problem.key_width),
      recalled_(kChunk, problem.value_width) {
  Fill(between, {kChunk, kChunk}, 0);
}

// Each decay is a product of its own factors, since a quotient of two could be 0 / 0.
void Chunk::ReadGates(int64_t row, int64_t head) {
  for (int64_t i = 0; i < size; ++i) {
    const int64_t place = (row + i) * problem_.heads + head;
    const float decay = std::exp(problem_.log_decay[place]);
    beta[i] = problem_.beta[place];
    since_start[i] = i == 0 ? decay : decay * since_start[i - 1];
    if (i > 0) ScaleRows(between.From(i, 0), {1, i}, &decay, between.From(i - 1, 0));
    between[i][i] = 1;
  }
}

void Chunk::Decay(Matrix square, int64_t diagonal, float factor) const {
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = 0; j < size; j += kLanes) {
      const Vec decayed = factor * Load(between[i] + j, kLanes) * Load(square[i] + j, kLanes);
      const int64_t kept = std::clamp<int64_t>(i + diagonal + 1 - j, 0, kLanes);
      Store(square[i] + j, kLanes, FirstLanes(decayed, kept, 0));
    }
  }
}

void Chunk::Solve(int64_t row, int64_t end, int64_t head, Matrix state) {
  const int64_t key_width = problem_.key_width, value_width = problem_.value_width;
  size = std::min(kChunk, end - row);
  ReadGates(row, head);
  Read(problem_.OfKeys(problem_.key, row, head), KeyShape(), keys);
  Read(problem_.OfValues(problem_.value, row, head), ValueShape(), errors);
  Transpose(keys, KeyShape(), transposed_keys_);
  SetProduct(overlaps, Square(), keys.AsLeft(), transposed_keys_, key_width);
  Decay(overlaps, -1, -1);

  SetProduct(recalled_, ValueShape(), keys.AsLeft(), state, key_width);
  for (int64_t i = 0; i < size; ++i) {
    const Matrix error = errors.From(i, 0);
    const float weight = -since_start[i];
    AddProduct(error, {1, value_width}, {&weight, 0, 0}, recalled_.From(i, 0), 1);
    AddProduct(error, {1, value_width}, overlaps.From(i, 0).AsLeft(), updates, i);
    ScaleRows(updates.From(i, 0), {1, value_width}, &beta[i], error);
  }
}

void Chunk::ReadQueries(int64_t row, int64_t head) {
  Read(problem_.OfKeys(problem_.query, row, head), KeyShape(), queries);
  SetProduct(weights, Square(), queries.AsLeft(), transposed_keys_, problem_.key_width);
  Decay(weights, 0, 1);
}

void Chunk::Advance(Matrix state) {
  ScaleRows(decayed_keys_, KeyShape(), UntilEnd(), keys);
  Scale(state, problem_.StateShape(), since_start[size - 1]);
  AddProduct(state, problem_.StateShape(), decayed_keys_.AsLeft().Transposed(), updates, size);
}

namespace {

struct Scratch {
  Chunk chunk;
  Block state, out;
};

void Forward(const Call& call) {
  const Problem problem(call);
  const Array out = call["out"], new_states = call["new_states"];
  const auto make_scratch = [&] {
    return Scratch{Chunk(problem), Block(problem.key_width, problem.value_width),
                   Block(kChunk, problem.value_width)};
  };
  const auto run_head = [&](Scratch& scratch, int64_t task) {
    auto& [chunk, state, sums] = scratch;
    const int64_t sequence = task / problem.heads, head = task % problem.heads;
    const int64_t end = problem.sequences.starts[sequence + 1];
    Read(problem.OfStates(problem.states, sequence, head), problem.StateShape(), state);
    for (int64_t row = problem.sequences.starts[sequence]; row < end; row += kChunk) {
      chunk.Solve(row, end, head, state);
      chunk.ReadQueries(row, head);
      SetProduct(sums, chunk.ValueShape(), chunk.queries.AsLeft(), state, problem.key_width);
      ScaleRows(sums, chunk.ValueShape(), chunk.since_start.data(), sums);
      AddProduct(sums, chunk.ValueShape(), chunk.weights.AsLeft(), chunk.updates, chunk.size);
      Scale(sums, chunk.ValueShape(), problem.scale);
      Write(sums, chunk.ValueShape(), problem.OfValues(out, row, head));
      chunk.Advance(state);
    }
    Write(state, problem.StateShape(), problem.OfStates(new_states, sequence, head));
  };
  call.threads.ForTasks(problem.sequences.Count() * problem.heads, make_scratch, run_head);
  problem.FillRemainingRows(out);
  problem.FillRemainingStates(new_states);
}

const Kernel kForward("delta_rule_forward", Forward);

}  // namespace
}  // namespace npujax::delta
