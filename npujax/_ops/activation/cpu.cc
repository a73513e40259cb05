// `formula.py`'s passes. The result is rows of `width`. In a gated unit `x` has two for each,
// unless `factor` is an array of its own.
#include "npujax/_cpu/vector.h"

namespace npujax {
namespace {

// The exponentials of this many values are taken in a loop of their own. In one loop with the rest,
// the chain of operations that wait on one another would be too long for the CPU to overlap.
constexpr int64_t kBatch = 256;

struct Gate {
  Vec value, slope;
};

// Where a vector is: in the result, and as the activated value and as its factor.
struct Place {
  int64_t result, activated, factor, count;
};

class Unit {
 public:
  Unit(const Call& call, int64_t result_size)
      : size_(result_size),
        width_(call.Size("width")),
        linear_(static_cast<float>(call.Value("linear"))),
        cubic_(static_cast<float>(call.Value("cubic"))),
        saturated_(static_cast<float>(call.Value("saturated"))),
        is_cubic_(cubic_ != 0),
        has_halves_(call["x"].size != result_size),
        activates_first_(call.Value("activates_first") != 0) {}

  // Where the factors, or their gradients, lie: in an array of their `own`, in `joined`, or
  // nowhere.
  template <class T>
  T* FactorsIn(const Array& own, T* joined) const {
    return has_halves_ ? joined : own.As<T>();
  }

  // Calls `f(place, value, gate)` for each vector. `factors` and `grad`, which may be null,
  // are only fetched ahead.
  template <class T, class F>
  void ForEach(const Threads& threads, const T* x, const T* factors, const T* grad, F f) const {
    threads.ForChunks(size_, ItemsPerChunk(2), [=, unit = *this](int64_t begin, int64_t end) {
      for (int64_t row = begin / unit.width_; row * unit.width_ < end; ++row) {
        const int64_t first = row * unit.width_, last = std::min(end, first + unit.width_);
        for (int64_t i = std::max(begin, first); i < last; i += kBatch) {
          unit.Batch(x, factors, grad, first, i, std::min(last, i + kBatch), f);
        }
      }
    });
  }

 private:
  template <class T, class F>
  INLINE void Batch(const T* x, const T* factors, const T* grad, int64_t row_start, int64_t begin,
                    int64_t end, F f) const {
    const Unit unit = *this;  // No store can change a copy, so it stays in registers.
    const int64_t second = has_halves_ ? row_start + width_ : row_start;
    const int64_t to_activated = activates_first_ ? row_start : second;
    const int64_t to_factor = activates_first_ ? second : row_start;
    float smalls[kBatch];
    ForVectors(begin, end, [&](int64_t i, int64_t count) {
      if (factors) __builtin_prefetch(factors + to_factor + i);
      if (grad) __builtin_prefetch(grad + i);
      const Vec value = Load(x + to_activated + i, count);
      const Vec logit =
          value * (unit.is_cubic_ ? unit.linear_ + unit.CubicPart(value) : Splat(unit.linear_));
      Store(smalls + (i - begin), kLanes, Exp(-Abs(logit)));
    });
    ForVectors(begin, end, [&](int64_t i, int64_t count) {
      __builtin_prefetch(x + to_activated + i + kBatch);
      const Vec value = Load(x + to_activated + i, count),
                small = Load(smalls + (i - begin), kLanes);
      const Vec larger = 1 / (1 + small), smaller = small * larger;
      const Vec logit_slope =
          unit.is_cubic_ ? unit.linear_ + 3 * unit.CubicPart(value) : Splat(unit.linear_);
      const Gate gate{value >= 0 ? larger : smaller, larger * smaller * logit_slope};
      f(Place{i, i + to_activated, i + to_factor, count}, value, gate);
    });
  }

  INLINE Vec CubicPart(Vec x) const { return cubic_ * Min(x * x, Splat(saturated_ * saturated_)); }

  int64_t size_, width_;
  float linear_, cubic_, saturated_;
  bool is_cubic_, has_halves_, activates_first_;
};

template <class T>
void Forward(const Call& call, const T* x) {
  T* y = call["y"].As<T>();
  const Unit unit(call, call["y"].size);
  const T* factors = unit.FactorsIn(call.Optional("factor"), x);
  unit.ForEach<T>(call.threads, x, factors, nullptr, [=](Place at, Vec value, const Gate& gate) {
    const Vec result = value * gate.value;
    Store(y + at.result, at.count, factors ? result * Load(factors + at.factor, at.count) : result);
  });
}

template <class T>
void Backward(const Call& call, const T* x) {
  const T* grads = call["grad"].As<T>();
  T* dx = call["dx"].As<T>();
  const Unit unit(call, call["grad"].size);
  const T* factors = unit.FactorsIn(call.Optional("factor"), x);
  T* dfactors = unit.FactorsIn(call.Optional("dfactor"), dx);
  unit.ForEach(call.threads, x, factors, grads, [=](Place at, Vec value, const Gate& gate) {
    const Vec grad = Load(grads + at.result, at.count);
    Vec dvalue = grad * (gate.value + value * gate.slope);
    if (factors) {
      dvalue *= Load(factors + at.factor, at.count);
      Store(dfactors + at.factor, at.count, grad * (value * gate.value));
    }
    Store(dx + at.activated, at.count, dvalue);
  });
}

const Kernel kForward("activation_forward", [](const Call& call) {
  WithData(call["x"], [&](auto* x) { Forward(call, x); });
});
const Kernel kBackward("activation_backward", [](const Call& call) {
  WithData(call["x"], [&](auto* x) { Backward(call, x); });
});

}  // namespace
}  // namespace npujax
