// `formula.py`'s pass. `x` is runs of rows, and `table_rows` gives each run's row of the tables.
#include <vector>

#include "npujax/_cpu/vector.h"

namespace npujax {
namespace {

template <int... kLane>
INLINE Vec SwapNeighbours(Vec a, std::integer_sequence<int, kLane...>) {
  return SHUFFLE(a, a, (kLane ^ 1)...);
}

INLINE Vec NegateEvenLanes(Vec a) { return (Numbered(LaneNumbers()) & 1) == 0 ? -a : a; }

// A row of the tables in float32, with which y = x * own + (x's partner in its pair) * partner.
class Factors {
 public:
  explicit Factors(const Call& call)
      : cos_(call["cos"]),
        sin_(call["sin"]),
        width_(call.Size("width")),
        interleaved_(call.Value("interleaved") != 0),
        transposed_(call.Value("transposed") != 0),
        values_(2 * width_) {}

  void ReadRow(int64_t row) {
    const int64_t first = row * width_, half = width_ / 2;
    float *own = values_.data(), *partner = own + width_;
    ForVectors(0, width_, [&](int64_t i, int64_t count) {
      Store(own + i, count, Load(cos_, first + i, count));
      if (!interleaved_) return;
      const Vec sin = NegateEvenLanes(Load(sin_, first + i, count));
      Store(partner + i, count, transposed_ ? SwapNeighbours(sin, LaneNumbers()) : sin);
    });
    if (interleaved_) return;
    ForVectors(0, half, [&](int64_t i, int64_t count) {
      const Vec left = -Load(sin_, first + i, count), right = Load(sin_, first + half + i, count);
      Store(partner + i, count, transposed_ ? right : left);
      Store(partner + half + i, count, transposed_ ? left : right);
    });
  }

  template <class T>
  INLINE void Apply(const T* x, T* y) const {
    const float *own = values_.data(), *partner = own + width_;
    const auto emit = [=](int64_t i, int64_t count, Vec value, Vec other) {
      Store(y + i, count, value * Load(own + i, count) + other * Load(partner + i, count));
    };
    if (interleaved_) {
      ForVectors(0, width_, [=](int64_t i, int64_t count) {
        const Vec value = Load(x + i, count);
        emit(i, count, value, SwapNeighbours(value, LaneNumbers()));
      });
      return;
    }
    ForVectors(0, width_ / 2, [=, half = width_ / 2](int64_t i, int64_t count) {
      const Vec left = Load(x + i, count), right = Load(x + half + i, count);
      emit(i, count, left, right);
      emit(half + i, count, right, left);
    });
  }

 private:
  Array cos_, sin_;
  int64_t width_;
  bool interleaved_, transposed_;
  std::vector<float> values_;
};

template <class T>
void Rotary(const Call& call, const T* x) {
  T* y = call["y"].As<T>();
  const int32_t* table_rows = call["table_rows"].As<int32_t>();
  const int64_t width = call.Size("width"), rows = call["x"].size / width;
  const int64_t run_rows = rows / call["table_rows"].size;
  call.threads.ForChunks(rows, ItemsPerChunk(width), [&](int64_t begin, int64_t end) {
    Factors factors(call);
    for (int64_t run = begin / run_rows, row = begin; row < end; ++run) {
      factors.ReadRow(table_rows[run]);
      for (; row < std::min(end, (run + 1) * run_rows); ++row) {
        factors.Apply(x + row * width, y + row * width);
      }
    }
  });
}

const Kernel kRotary("rotary", [](const Call& call) {
  WithData(call["x"], [&](auto* x) { Rotary(call, x); });
});

}  // namespace
}  // namespace npujax
