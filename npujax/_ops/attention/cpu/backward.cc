// The backward pass. It computes the weights again, a block at a time.
//
// `dquery` sums over keys, and `dkey` and `dvalue` over queries. One thread does all three for a
// pair, unless that would leave threads idle. Then the pair is split into shares, each of which
// owns some strips and some blocks of keys. Weights that two shares need are computed twice, but
// every sum keeps its order, so the results do not depend on the number of threads.
#include <deque>

#include "npujax/_ops/attention/cpu/scores.h"

namespace npujax::attention {
namespace {

// Strips that share the cost of reading each block of keys, and of its gradients.
constexpr int64_t kPanelStrips = 3;

struct Share {
  int64_t pair, index, count;

  bool Owns(int64_t strip_or_block) const { return strip_or_block % count == index; }
};

struct Running : Strip {
  explicit Running(const Problem& problem)
      : Strip(problem),
        queries(kStripColumns, problem.width),
        dqueries(kStripColumns, problem.width),
        douts(kStripColumns, problem.value_width),
        douts_transposed(problem.value_width, kStripColumns) {}

  bool is_owned = false;
  float largest[kStripColumns] = {}, inverse[kStripColumns] = {}, mean_dweight[kStripColumns] = {};
  Block queries, dqueries, douts, douts_transposed;
};

float Dot(const float* a, const float* b, int64_t size) {
  Vec sum{};
  ForVectors(0, size,
             [&](int64_t i, int64_t count) { sum += Load(a + i, count) * Load(b + i, count); });
  return Sum(sum);
}

// Each row of `dout` times the result before its rounding. They are all found first, since `dquery`
// may then take the memory of `lost`.
std::vector<float> DoutDots(const Call& call, int64_t width) {
  std::vector<float> dots(call["total"].size);
  WithData(call["out"], [&](auto* out) {
    using T = std::remove_pointer_t<decltype(out)>;
    const T *dout = call["dout"].As<T>(), *lost = call.Optional("lost").As<T>();
    const auto rows = static_cast<int64_t>(dots.size());
    call.threads.ForChunks(rows, ItemsPerChunk(width), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        Vec sum{};
        ForVectors(row * width, (row + 1) * width, [&](int64_t i, int64_t count) {
          const Vec exact = Load(out + i, count) + (lost ? Load(lost + i, count) : Vec{});
          sum += exact * Load(dout + i, count);
        });
        dots[row] = Sum(sum);
      }
    });
  });
  return dots;
}

class Worker {
 public:
  Worker(const Call& call, const Problem& problem, const float* dout_dots, int64_t most_keys)
      : call_(call),
        problem_(problem),
        dout_dots_(dout_dots),
        dquery_(call.Optional("dquery").data ? call["dquery"] : call["new_lost"]),
        dlogits_(call.Optional("dlogits")),
        block_(problem),
        logits_(problem),
        dweights_(kBlockKeys, kStripColumns),
        dlogits_by_column_(kStripColumns, kBlockKeys),
        dkeys_(most_keys, problem.width),
        dvalues_(most_keys, problem.value_width) {
    for (int64_t i = 0; i < std::min(kPanelStrips, problem.Strips()); ++i) {
      strips_.emplace_back(problem);
    }
  }

  void Run(const Share& share) {
    ForOwnedKeys(share, [&](Span keys, int64_t row) {
      Fill(dkeys_.From(row, 0), {keys.Size(), problem_.width}, 0);
      Fill(dvalues_.From(row, 0), {keys.Size(), problem_.value_width}, 0);
    });
    for (int64_t first = 0; first < problem_.Strips(); first += kPanelStrips) {
      const int64_t count = std::min(kPanelStrips, problem_.Strips() - first);
      Span seen;
      for (int64_t i = 0; i < count; ++i) {
        strips_[i].is_owned = share.Owns(first + i);
        Start(strips_[i], share.pair, first + i);
        seen = seen.Joined(strips_[i].seen_by_any);
      }
      ForKeyBlocks(seen, [&](Span keys) {
        block_.Load(problem_, share.pair, keys);
        for (int64_t i = 0; i < count; ++i) {
          Add(share, strips_[i], strips_[i].seen_by_any.Within(keys));
        }
      });
      for (int64_t i = 0; i < count; ++i) {
        if (strips_[i].is_owned) Finish(strips_[i]);
      }
    }
    const uint8_t* bad_keys = call_.Optional("bad_keys").As<uint8_t>();
    const int64_t first_key = share.pair / problem_.key_heads * problem_.keys;
    ForOwnedKeys(share, [&](Span keys, int64_t row) {
      const auto write = [&](Matrix sums, int64_t width, const Array& to) {
        Write(sums, {keys.Size(), width},
              problem_.KeyRows(to, share.pair, width).From(keys.begin, 0));
      };
      for (int64_t j = 0; j < keys.Size(); ++j) {
        const bool is_bad = bad_keys && bad_keys[first_key + keys.begin + j];
        Scale(dkeys_[row + j], problem_.width, is_bad ? kNan : problem_.scale);
        if (is_bad) Scale(dvalues_[row + j], problem_.value_width, kNan);
      }
      write(dkeys_.From(row, 0), problem_.width, call_["dkey"]);
      write(dvalues_.From(row, 0), problem_.value_width, call_["dvalue"]);
    });
  }

 private:
  // The row of `dkeys_` and `dvalues_` for a key that the share owns.
  static int64_t RowOf(const Share& share, int64_t key) {
    return key / kBlockKeys / share.count * kBlockKeys + key % kBlockKeys;
  }

  // Calls `f(keys, row)` for each block that the share owns.
  template <class F>
  void ForOwnedKeys(const Share& share, F f) const {
    ForKeyBlocks({0, problem_.keys}, [&](Span keys) {
      if (share.Owns(keys.begin / kBlockKeys)) f(keys, RowOf(share, keys.begin));
    });
  }

  Slice DlogitsOf(const Column& column) const {
    const int64_t head = column.batch * problem_.heads + column.head;
    return {dlogits_, (head * problem_.queries + column.position) * problem_.keys, 0};
  }

  void Start(Running& strip, int64_t pair, int64_t index) {
    const int64_t width = problem_.value_width;
    const float *largest = call_["largest"].As<float>(), *total = call_["total"].As<float>();
    const float* dlse = call_["dlse"].As<float>();
    float* means = call_["mean_dweight"].As<float>();
    strip.Locate(problem_, pair, index);
    strip.ReadRows(problem_.query, problem_.width, strip.queries);
    strip.ReadRows(call_["dout"], width, strip.douts);
    Transpose(strip.queries, {strip.size, problem_.width}, strip.queries_transposed);
    Transpose(strip.douts, {strip.size, width}, strip.douts_transposed);
    Fill(strip.dqueries, {strip.size, problem_.width}, 0);
    for (int64_t c = 0; c < strip.size; ++c) {
      const Column& column = strip.columns[c];
      const bool sees_a_key = column.seen.Size() > 0;
      const float mean = (sees_a_key ? dout_dots_[column.row] : 0) - dlse[column.row];
      strip.mean_dweight[c] = sees_a_key ? mean : 0;
      strip.largest[c] = std::max(largest[column.row], -FLT_MAX);
      strip.inverse[c] = sees_a_key && total[column.row] != 0 ? 1 / total[column.row] : 0;
      if (!strip.is_owned) continue;
      means[column.row] = mean;
      if (dlogits_.data) {
        std::fill_n(dlogits_.As<float>() + DlogitsOf(column).offset, problem_.keys,
                    column.is_bad ? kNan : 0);
      }
    }
  }

  void Add(const Share& share, const Running& strip, Span keys) {
    const int64_t count = keys.Size(), width = problem_.width, value_width = problem_.value_width;
    if (count == 0) return;
    const bool owns_keys = share.Owns(keys.begin / kBlockKeys);
    if (!owns_keys && !strip.is_owned) return;
    const Matrix weights = logits_.Of(strip, block_, keys), dlogits = dweights_.From(0, 0);
    SetProduct(dweights_, {count, strip.size}, block_.ValuesOf(keys).AsLeft(),
               strip.douts_transposed, value_width);
    ThroughSoftmax(strip, keys, weights, dlogits);
    if (strip.is_owned && dlogits_.data) WriteDlogits(strip, keys, dlogits);
    logits_.ThroughCap(strip, keys, dlogits);
    strip.ForRuns(keys, [&](Span columns, Span part) {
      const int64_t top = part.begin - keys.begin, first = columns.begin;
      const Strided run_weights = weights.From(top, first).AsLeft();
      const Strided run_dlogits = dlogits.From(top, first).AsLeft();
      if (owns_keys) {
        const int64_t row = RowOf(share, part.begin);
        AddProduct(dvalues_.From(row, 0), {part.Size(), value_width}, run_weights,
                   strip.douts.From(first, 0), columns.Size());
        AddProduct(dkeys_.From(row, 0), {part.Size(), width}, run_dlogits,
                   strip.queries.From(first, 0), columns.Size());
      }
      if (strip.is_owned) {
        AddProduct(strip.dqueries.From(first, 0), {columns.Size(), width}, run_dlogits.Transposed(),
                   block_.KeysOf(part), part.Size());
      }
    });
  }

  void WriteDlogits(const Running& strip, Span keys, Matrix dlogits) const {
    const int64_t count = keys.Size();
    Transpose(dlogits, {count, strip.size}, dlogits_by_column_);
    for (int64_t c = 0; c < strip.size; ++c) {
      const Slice row = DlogitsOf(strip.columns[c]).From(0, keys.begin);
      Write(dlogits_by_column_.From(c, 0), {1, count}, row);
    }
  }

  // Turns logits into the weights after dropout, and the gradients of those into the logits'.
  void ThroughSoftmax(const Running& strip, Span keys, Matrix logits, Matrix gradients) const {
    const bool drops = problem_.stream_key != nullptr;
    for (int64_t c = 0; c < strip.size; c += kLanes) {
      const Vec largest = Load(strip.largest + c, kLanes),
                inverse = Load(strip.inverse + c, kLanes);
      const Vec mean = Load(strip.mean_dweight + c, kLanes);
      for (int64_t j = 0; j < keys.Size(); ++j) {
        // The statistics are the caller's, so a logit may be above `largest`.
        const Vec weight = inverse * Exp(Min(Splat(88), Load(logits[j] + c, kLanes) - largest));
        Vec kept = weight, dweight = Load(gradients[j] + c, kLanes);
        if (drops) {
          const Vec factor = DropoutFactor(problem_, strip.place[c / kLanes], keys.begin + j);
          kept *= factor;
          dweight *= factor;
        }
        Store(logits[j] + c, kLanes, kept);
        Store(gradients[j] + c, kLanes, weight * (dweight - mean));
      }
    }
  }

  void Finish(const Running& strip) const {
    const int64_t width = problem_.width;
    float* dscale = call_["dscale"].As<float>();
    strip.PrefetchRows(dquery_, width);
    for (int64_t c = 0; c < strip.size; ++c) {
      const Column& column = strip.columns[c];
      const int64_t row = column.row;
      if (column.seen.Size() == 0) {
        Fill(strip.dqueries.From(c, 0), {1, width}, column.is_bad ? kNan : 0);
      }
      dscale[row] = Dot(strip.queries[c], strip.dqueries[c], width);
      Scale(strip.dqueries[c], width, problem_.scale);
      Write(strip.dqueries.From(c, 0), {1, width}, {dquery_, row * width, 0});
    }
  }

  const Call& call_;
  const Problem& problem_;
  const float* dout_dots_;
  Array dquery_, dlogits_;
  KeyBlock block_;
  Logits logits_;
  Block dweights_, dlogits_by_column_, dkeys_, dvalues_;
  std::deque<Running> strips_;
};

void Backward(const Call& call) {
  const Problem problem(call);
  const int64_t pairs = problem.Pairs(), threads = call.threads.count;
  const int64_t blocks = CeilDiv(problem.keys, kBlockKeys), left_over = pairs % threads;
  const int64_t most_shares = std::min(blocks, problem.Strips());
  std::vector<Share> shares;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t count = pair < pairs - left_over ? 1 : std::min(threads / left_over, most_shares);
    for (int64_t index = 0; index < count; ++index) shares.push_back({pair, index, count});
  }
  const int64_t most_keys = std::min(problem.keys, CeilDiv(blocks, shares[0].count) * kBlockKeys);
  const std::vector<float> dout_dots = DoutDots(call, problem.value_width);
  call.threads.ForTasks(
      static_cast<int64_t>(shares.size()),
      [&] { return Worker(call, problem, dout_dots.data(), most_keys); },
      [&](Worker& worker, int64_t task) { worker.Run(shares[task]); });
}

const Kernel kBackward("attention_backward", Backward);

}  // namespace
}  // namespace npujax::attention
