// The forward pass. Each query keeps its largest logit so far, and rescales its sums when that
// grows.
#include <cmath>
#include <deque>

#include "npujax/_ops/attention/cpu/scores.h"

namespace npujax::attention {
namespace {

// A task has up to this many strips, which share the cost of reading each block of keys.
constexpr int64_t kMostStrips = 4;

struct Running : Strip {
  explicit Running(const Problem& problem)
      : Strip(problem), out(kStripColumns, problem.value_width) {}

  float largest[kStripColumns], total[kStripColumns];
  Block out;
};

class Worker {
 public:
  Worker(const Call& call, const Problem& problem, int64_t strips)
      : problem_(problem),
        out_(call["out"]),
        lost_(call.Optional("lost")),
        largest_(call["largest"].As<float>()),
        total_(call["total"].As<float>()),
        queries_(kStripColumns, problem.width),
        block_(problem),
        logits_(problem) {
    for (int64_t i = 0; i < strips; ++i) strips_.emplace_back(problem);
  }

  void Run(int64_t pair, Span indices) {
    Span seen;
    for (int64_t i = 0; i < indices.Size(); ++i) {
      Start(strips_[i], pair, indices.begin + i);
      seen = seen.Joined(strips_[i].seen_by_any);
    }
    ForKeyBlocks(seen, [&](Span keys) {
      block_.Load(problem_, pair, keys);
      for (int64_t i = 0; i < indices.Size(); ++i) {
        const Span part = strips_[i].seen_by_any.Within(keys);
        if (part.Size() > 0) Add(strips_[i], part);
      }
    });
    for (int64_t i = 0; i < indices.Size(); ++i) Finish(strips_[i]);
  }

 private:
  void Start(Running& strip, int64_t pair, int64_t index) {
    strip.Locate(problem_, pair, index);
    strip.ReadRows(problem_.query, problem_.width, queries_);
    Transpose(queries_, {strip.size, problem_.width}, strip.queries_transposed);
    Fill(strip.out, {strip.size, problem_.value_width}, 0);
    for (int64_t c = 0; c < strip.Vectors() * kLanes; ++c) {
      const float sink = problem_.sink ? problem_.sink[strip.columns[c].head] : -kInfinity;
      strip.largest[c] = std::max(sink, -FLT_MAX);
      strip.total[c] = problem_.sink ? std::exp(sink - strip.largest[c]) : 0;
    }
  }

  void Add(Running& strip, Span keys) {
    const Matrix weights = logits_.Of(strip, block_, keys);
    const int64_t count = keys.Size();
    float shrink[kStripColumns];
    for (int64_t c = 0; c < strip.size; c += kLanes) {
      const Vec before = Load(strip.largest + c, kLanes);
      Vec largest = before, other = before;  // Two run side by side, as each waits on the last.
      for (int64_t j = 0; j < count; ++j) {
        other = std::exchange(largest, Max(Load(weights[j] + c, kLanes), other));
      }
      largest = Store(strip.largest + c, kLanes, Max(largest, other));
      Vec sum{};
      for (int64_t j = 0; j < count; ++j) {
        sum += Store(weights[j] + c, kLanes, Exp(Load(weights[j] + c, kLanes) - largest));
      }
      const Vec factor = Store(shrink + c, kLanes, Exp(before - largest));
      Store(strip.total + c, kLanes, factor * Load(strip.total + c, kLanes) + sum);
      for (int64_t j = 0; problem_.stream_key && j < count; ++j) {
        const Vec kept = DropoutFactor(problem_, strip.place[c / kLanes], keys.begin + j);
        Store(weights[j] + c, kLanes, kept * Load(weights[j] + c, kLanes));
      }
    }
    for (int64_t c = 0; c < strip.size; ++c) {
      if (shrink[c] != 1) Scale(strip.out[c], problem_.value_width, shrink[c]);
    }
    strip.ForRuns(keys, [&](Span columns, Span part) {
      const Strided by_key = weights.From(part.begin - keys.begin, columns.begin).AsLeft();
      AddProduct(strip.out.From(columns.begin, 0), {columns.Size(), problem_.value_width},
                 by_key.Transposed(), block_.ValuesOf(part), part.Size());
    });
  }

  void Finish(const Running& strip) const {
    const int64_t width = problem_.value_width;
    strip.PrefetchRows(out_, width);
    if (lost_.data) strip.PrefetchRows(lost_, width);
    for (int64_t c = 0; c < strip.size; ++c) {
      const Column& column = strip.columns[c];
      const float total = column.is_bad ? kNan : strip.total[c];
      largest_[column.row] = strip.largest[c];
      total_[column.row] = total;
      if (column.seen.Size() == 0) Fill(strip.out.From(c, 0), {1, width}, 0);
      WriteRow(strip.out[c], total == 0 ? 1 : 1 / total, column.row * width);
    }
  }

  void WriteRow(const float* sums, float factor, int64_t first) const {
    WithData(out_, [&](auto* out) {
      auto* lost = lost_.As<std::remove_pointer_t<decltype(out)>>();
      ForVectors(0, problem_.value_width, [=](int64_t i, int64_t count) {
        const Vec exact = factor * Load(sums + i, kLanes);
        const Vec rounded = Store(out + first + i, count, exact);
        if (lost) Store(lost + first + i, count, exact - rounded);
      });
    });
  }

  const Problem& problem_;
  Array out_, lost_;
  float *largest_, *total_;
  Block queries_;
  KeyBlock block_;
  Logits logits_;
  std::deque<Running> strips_;
};

void Forward(const Call& call) {
  const Problem problem(call);
  const int64_t strips = problem.Strips(), threads = call.threads.count;
  const int64_t for_balance = problem.Pairs() * strips / (4 * threads);
  const int64_t task_strips = std::clamp<int64_t>(for_balance, 1, std::min(kMostStrips, strips));
  const int64_t pair_tasks = CeilDiv(strips, task_strips);
  call.threads.ForTasks(
      problem.Pairs() * pair_tasks, [&] { return Worker(call, problem, task_strips); },
      [&](Worker& worker, int64_t task) {
        // Later queries go first: when causal they take the longest, and should not end the call.
        const int64_t first = (pair_tasks - 1 - task % pair_tasks) * task_strips;
        worker.Run(task / pair_tasks, {first, std::min(strips, first + task_strips)});
      });
}

const Kernel kForward("attention_forward", Forward);

}  // namespace
}  // namespace npujax::attention
