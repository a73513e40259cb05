// `formula.py`'s passes. The result is rows of `width`, and in a gated unit `x` has two for each.
#include "npujax/_core/vector.h"

namespace npujax {
namespace {

struct Gate {
  Vec value, slope;
};

class Unit {
 public:
  Unit(const Call& call, int64_t result_size)
      : size_(result_size),
        width_(call.Size("width")),
        linear_(static_cast<float>(call.Value("linear"))),
        cubic_(static_cast<float>(call.Value("cubic"))),
        saturated_(static_cast<float>(call.Value("saturated"))),
        has_factor_(call["x"].size != result_size),
        activates_first_(call.Value("activates_first") != 0) {}

  bool HasFactor() const { return has_factor_; }

  INLINE Gate GateOf(Vec x) const {
    x = Min(Max(x, Splat(-saturated_)), Splat(saturated_));
    const Vec cubic_part = cubic_ * x * x;
    const Vec small = Exp(-Abs(x * (linear_ + cubic_part)));
    const Vec larger = 1 / (1 + small), smaller = small * larger;
    return {x >= 0 ? larger : smaller, larger * smaller * (linear_ + 3 * cubic_part)};
  }

  // Calls `f(result, activated, factor, count)` with the indices of each vector.
  template <class F>
  void ForEach(const Threads& threads, F f) const {
    threads.ForChunks(size_, ItemsPerChunk(4), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin / width_; row * width_ < end; ++row) {
        const int64_t first = row * width_, second = has_factor_ ? first + width_ : first;
        const int64_t to_activated = activates_first_ ? first : second;
        const int64_t to_factor = activates_first_ ? second : first;
        ForVectors(std::max(begin, first), std::min(end, first + width_),
                   [=](int64_t i, int64_t count) { f(i, i + to_activated, i + to_factor, count); });
      }
    });
  }

 private:
  int64_t size_, width_;
  float linear_, cubic_, saturated_;
  bool has_factor_, activates_first_;
};

template <class T>
void Forward(const Call& call, const T* x) {
  T* y = call["y"].As<T>();
  const Unit unit(call, call["y"].size);
  unit.ForEach(call.threads, [=](int64_t i, int64_t activated, int64_t factor, int64_t count) {
    const Vec value = Load(x + activated, count);
    const Vec result = value * unit.GateOf(value).value;
    Store(y + i, count, unit.HasFactor() ? result * Load(x + factor, count) : result);
  });
}

template <class T>
void Backward(const Call& call, const T* x) {
  const T* grads = call["grad"].As<T>();
  T* dx = call["dx"].As<T>();
  const Unit unit(call, call["grad"].size);
  unit.ForEach(call.threads, [=](int64_t i, int64_t activated, int64_t factor, int64_t count) {
    const Vec value = Load(x + activated, count), grad = Load(grads + i, count);
    const Gate gate = unit.GateOf(value);
    Vec dvalue = grad * (gate.value + value * gate.slope);
    if (unit.HasFactor()) {
      dvalue *= Load(x + factor, count);
      Store(dx + factor, count, grad * (value * gate.value));
    }
    Store(dx + activated, count, dvalue);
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
