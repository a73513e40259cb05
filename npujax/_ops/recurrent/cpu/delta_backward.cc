// The gated delta rule's backward pass. A task is the heads of one sequence that share a key head.
// For each, it runs forward to find the state before every chunk, and then back through the chunks.
// Each step below pulls a gradient back through one line of the formulas in delta.h.
#include "npujax/_ops/recurrent/cpu/delta.h"

namespace npujax::delta {
namespace {

float Dot(const float* a, const float* b, int64_t size) {
  Vec sum{};
  ForVectors(0, size, [&](int64_t i, int64_t n) { sum += Load(a + i, n) * Load(b + i, n); });
  return Sum(sum);
}

void AddScaled(Matrix to, Shape shape, float factor, Matrix from) {
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t c = 0; c < shape.columns; c += kLanes) {
      Store(to[row] + c, kLanes, Load(to[row] + c, kLanes) + factor * Load(from[row] + c, kLanes));
    }
  }
}

class Worker {
 public:
  Worker(const Call& call, const Problem& problem, int64_t longest)
      : call_(call),
        problem_(problem),
        key_width_(problem.key_width),
        value_width_(problem.value_width),
        chunk_(problem),
        states_(CeilDiv(longest, kChunk) * key_width_, value_width_),
        dqueries_(longest, key_width_),
        dkeys_(longest, key_width_),
        dstate_(key_width_, value_width_),
        transposed_state_(value_width_, key_width_),
        transposed_updates_(value_width_, kChunk),
        dout_(kChunk, value_width_),
        derrors_(kChunk, value_width_),
        dweights_(kChunk, kChunk),
        doverlaps_(kChunk, kChunk),
        terms_(kChunk, key_width_) {}

  void Run(int64_t sequence, int64_t key_head) {
    const Shape shape{problem_.sequences.Length(sequence), key_width_};
    const int64_t start = problem_.sequences.starts[sequence];
    const int64_t first_head = key_head * problem_.Sharers();
    Fill(dqueries_, shape, 0);
    Fill(dkeys_, shape, 0);
    for (int64_t head = first_head; head < first_head + problem_.Sharers(); ++head) {
      RunHead(sequence, head);
    }
    Write(dqueries_, shape, problem_.OfKeys(call_["dquery"], start, first_head));
    Write(dkeys_, shape, problem_.OfKeys(call_["dkey"], start, first_head));
  }

 private:
  void RunHead(int64_t sequence, int64_t head) {
    const int64_t start = problem_.sequences.starts[sequence];
    const int64_t end = problem_.sequences.starts[sequence + 1];
    const int64_t chunks = CeilDiv(end - start, kChunk);
    const Shape shape = problem_.StateShape();
    const auto state_before = [&](int64_t chunk) { return states_.From(chunk * key_width_, 0); };
    if (chunks > 0) Read(problem_.OfStates(problem_.states, sequence, head), shape, states_);
    for (int64_t i = 0; i + 1 < chunks; ++i) {
      chunk_.Solve(start + i * kChunk, end, head, state_before(i));
      std::copy_n(state_before(i).data, key_width_ * states_.stride, state_before(i + 1).data);
      chunk_.Advance(state_before(i + 1));
    }

    Read(problem_.OfStates(call_["dnew_states"], sequence, head), shape, dstate_);
    for (int64_t i = chunks - 1; i >= 0; --i) {
      const int64_t row = start + i * kChunk;
      chunk_.Solve(row, end, head, state_before(i));
      chunk_.ReadQueries(row, head);
      Read(problem_.OfValues(call_["dout"], row, head), chunk_.ValueShape(), dout_);
      PullBack(state_before(i), dqueries_.From(i * kChunk, 0), dkeys_.From(i * kChunk, 0));
      Write(derrors_, chunk_.ValueShape(), problem_.OfValues(call_["dvalue"], row, head));
      WriteGate("dlog_decay", dlog_decay_, row, head);
      WriteGate("dbeta", dbeta_, row, head);
      WriteGate("dscale", dscale_, row, head);
    }
    Write(dstate_, shape, problem_.OfStates(call_["dstates"], sequence, head));
  }

  using Gate = std::array<float, kChunk>;

  void WriteGate(const char* name, const Gate& gate, int64_t row, int64_t head) const {
    float* to = call_[name].As<float>() + row * problem_.heads + head;
    for (int64_t i = 0; i < chunk_.size; ++i) to[i * problem_.heads] = gate[i];
  }

  void PullBack(Matrix state, Matrix dqueries, Matrix dkeys) {
    dlog_decay_.fill(0);
    Transpose(chunk_.updates, chunk_.ValueShape(), transposed_updates_);
    ThroughNextState(state, dkeys);
    Transpose(state, problem_.StateShape(), transposed_state_);
    ThroughOutput(dqueries, dkeys);
    ThroughUpdates();
    ThroughErrors(dkeys);
  }

  // `derrors_` holds the gradient of the updates, until `ThroughUpdates`.
  void ThroughNextState(Matrix state, Matrix dkeys) {
    SetProduct(derrors_, chunk_.ValueShape(), chunk_.keys.AsLeft(), dstate_, key_width_);
    ScaleRows(derrors_, chunk_.ValueShape(), chunk_.UntilEnd(), derrors_);

    Transpose(dstate_, problem_.StateShape(), transposed_state_);
    SetProduct(terms_, chunk_.KeyShape(), chunk_.updates.AsLeft(), transposed_state_, value_width_);
    ScaleRows(terms_, chunk_.KeyShape(), chunk_.UntilEnd(), terms_);
    AddScaled(dkeys, chunk_.KeyShape(), 1, terms_);

    Scale(dstate_, problem_.StateShape(), chunk_.since_start[chunk_.size - 1]);
    float of_earlier = 0;  // A token's decay acts on the state, and on what those before it wrote.
    for (int64_t k = 0; k < key_width_; ++k) of_earlier += Dot(state[k], dstate_[k], value_width_);
    for (int64_t i = 0; i < chunk_.size; ++i) {
      dlog_decay_[i] += of_earlier;
      of_earlier += Dot(terms_[i], chunk_.keys[i], key_width_);
    }
  }

  // The scale is applied last, since its own gradient needs the terms without it.
  void ThroughOutput(Matrix dqueries, Matrix dkeys) {
    const Shape key_shape = chunk_.KeyShape();
    const float scale = problem_.scale;
    SetProduct(dweights_, chunk_.Square(), dout_.AsLeft(), transposed_updates_, value_width_);
    AddToDecaysBetween(scale, dweights_, chunk_.weights);
    chunk_.Decay(dweights_, 0, 1);

    SetProduct(terms_, key_shape, dout_.AsLeft(), transposed_state_, value_width_);
    ScaleRows(terms_, key_shape, chunk_.since_start.data(), terms_);
    AddToDecaysSinceStart(scale, chunk_.queries);
    AddProduct(terms_, key_shape, dweights_.AsLeft(), chunk_.keys, chunk_.size);
    for (int64_t i = 0; i < chunk_.size; ++i) {
      dscale_[i] = Dot(terms_[i], chunk_.queries[i], key_width_);
    }
    AddScaled(dqueries, key_shape, scale, terms_);

    Scale(dweights_, chunk_.Square(), scale);
    Scale(dout_, chunk_.ValueShape(), scale);
    AddProduct(dkeys, key_shape, dweights_.AsLeft().Transposed(), chunk_.queries, chunk_.size);
    AddProduct(derrors_, chunk_.ValueShape(), chunk_.weights.AsLeft().Transposed(), dout_,
               chunk_.size);
    AddToState(1, chunk_.queries, dout_);
  }

  // An update also reaches the errors of the later tokens, so these are taken from the last.
  void ThroughUpdates() {
    const Shape one_row{1, value_width_};
    for (int64_t i = chunk_.size - 1; i >= 0; --i) {
      const Matrix dupdate = derrors_.From(i, 0);
      if (const int64_t later = chunk_.size - 1 - i; later > 0) {
        const Strided column = chunk_.overlaps.From(i + 1, i).AsLeft().Transposed();
        AddProduct(dupdate, one_row, column, derrors_.From(i + 1, 0), later);
      }
      dbeta_[i] = Dot(dupdate.data, chunk_.errors[i], value_width_);
      Scale(dupdate, one_row, chunk_.beta[i]);
    }
  }

  void ThroughErrors(Matrix dkeys) {
    const Shape key_shape = chunk_.KeyShape();
    SetProduct(doverlaps_, chunk_.Square(), derrors_.AsLeft(), transposed_updates_, value_width_);
    AddToDecaysBetween(1, doverlaps_, chunk_.overlaps);
    chunk_.Decay(doverlaps_, -1, -1);
    AddProduct(dkeys, key_shape, doverlaps_.AsLeft(), chunk_.keys, chunk_.size);
    AddProduct(dkeys, key_shape, doverlaps_.AsLeft().Transposed(), chunk_.keys, chunk_.size);

    SetProduct(terms_, key_shape, derrors_.AsLeft(), transposed_state_, value_width_);
    ScaleRows(terms_, key_shape, chunk_.since_start.data(), terms_);
    AddToDecaysSinceStart(-1, chunk_.keys);
    AddScaled(dkeys, key_shape, -1, terms_);
    AddToState(-1, chunk_.keys, derrors_);
  }

  // For `sign * since_start * (readers @ S)`, whose gradient is `grad`.
  void AddToState(float sign, Matrix readers, Matrix grad) {
    Gate factors = chunk_.since_start;
    for (float& factor : factors) factor *= sign;
    ScaleRows(terms_, chunk_.KeyShape(), factors.data(), readers);
    AddProduct(dstate_, problem_.StateShape(), terms_.AsLeft().Transposed(), grad, chunk_.size);
  }

  // A token's decay is a factor of `since_start` from that token on. `terms_` has the gradient of
  // the `readers`, over `factor`.
  void AddToDecaysSinceStart(float factor, Matrix readers) {
    float of_later = 0;
    for (int64_t i = chunk_.size - 1; i >= 0; --i) {
      of_later += Dot(terms_[i], readers[i], key_width_);
      dlog_decay_[i] += factor * of_later;
    }
  }

  // Token `m`'s decay is a factor of `between[i][j]`, and so of `decayed`, where `j < m <= i`.
  void AddToDecaysBetween(float factor, Matrix grad, Matrix decayed) {
    Gate of_later{};  // For each `j`, the sum over `i >= m`.
    for (int64_t m = chunk_.size - 1; m > 0; --m) {
      Vec sum{};
      ForVectors(0, m, [&](int64_t j, int64_t n) {
        const Vec terms = Load(grad[m] + j, n) * Load(decayed[m] + j, n);
        sum += Store(&of_later[j], n, Load(&of_later[j], n) + terms);
      });
      dlog_decay_[m] += factor * Sum(sum);
    }
  }

  const Call& call_;
  const Problem& problem_;
  const int64_t key_width_, value_width_;
  Chunk chunk_;
  Block states_, dqueries_, dkeys_;  // Of a whole sequence.
  Block dstate_, transposed_state_, transposed_updates_;
  Block dout_, derrors_, dweights_, doverlaps_, terms_;
  Gate dlog_decay_{}, dbeta_{}, dscale_{};
};

void Backward(const Call& call) {
  const Problem problem(call);
  int64_t longest = 0;
  for (int64_t sequence = 0; sequence < problem.sequences.Count(); ++sequence) {
    longest = std::max(longest, problem.sequences.Length(sequence));
  }
  call.threads.ForTasks(
      problem.sequences.Count() * problem.key_heads, [&] { return Worker(call, problem, longest); },
      [&](Worker& worker, int64_t task) {
        worker.Run(task / problem.key_heads, task % problem.key_heads);
      });
  for (const char* name : {"dquery", "dkey", "dvalue", "dlog_decay", "dbeta", "dscale"}) {
    problem.FillRemainingRows(call[name]);
  }
  problem.FillRemainingStates(call["dstates"]);
}

const Kernel kBackward("delta_rule_backward", Backward);

}  // namespace
}  // namespace npujax::delta
