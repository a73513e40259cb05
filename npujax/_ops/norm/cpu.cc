// `formula.py`'s passes, a row at a time. A row is read twice, the second time from the cache.
#include <cmath>

#include "npujax/_cpu/matrix.h"

namespace npujax {
namespace {

// `dgamma` is summed in at most this many parts, each over consecutive rows.
constexpr int64_t kMostParts = 64;

// `T` is the type of `x`, and `Total` that of what is normalized: the same, or float.
template <class T, class Total>
void Forward(const Call& call, const T* x, const Total* normalized) {
  const int64_t width = call["gamma"].size, size = call["x"].size;
  const float *gamma = call["gamma"].As<float>(), epsilon = *call["epsilon"].As<float>();
  const Total* residual = call.Optional("residual").As<Total>();
  Total* total = call.Optional("total").As<Total>();
  T* y = call["y"].As<T>();
  float* rstds = call["rstd"].As<float>();
  call.threads.ForChunks(size / width, ItemsPerChunk(width), [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first = row * width, next = std::min(row + 1, end - 1) * width;
      if (residual) {
        ForVectors(first, first + width, [=](int64_t i, int64_t count) {
          Store(total + i, count, Load(x + i, count) + Load(residual + i, count));
        });
      }
      const float mean = SumOfSquares(normalized + first, width) / static_cast<float>(width);
      const float rstd = rstds[row] = 1 / std::sqrt(mean + epsilon);
      ForVectors(0, width, [=](int64_t i, int64_t count) {
        Prefetch(x + next + i);
        if (residual) Prefetch(residual + next + i);
        const Vec value = Load(normalized + first + i, count);
        Store(y + first + i, count, value * rstd * Load(gamma + i, count));
      });
    }
  });
}

// Calls `f(data, normalized)` with the data of both arrays, each as a pointer to its own type.
template <class F>
void WithTypes(const Array& array, const Array& normalized, F f) {
  WithData(array, [&](auto* data) {
    if (normalized.dtype == Dtype::kFloat32) return f(data, normalized.As<float>());
    f(data, normalized.As<std::remove_pointer_t<decltype(data)>>());
  });
}

template <class T, class Total>
void BackwardRows(const Call& call, const T* dy, const Total* x, int64_t begin, int64_t end,
                  float* dgamma) {
  const int64_t width = call["gamma"].size;
  const float *gamma = call["gamma"].As<float>(), *rstds = call["rstd"].As<float>();
  const float* drstd = call["drstd"].As<float>();
  const Total* dtotal = call.Optional("dtotal").As<Total>();
  float* dwide_residual = call.Optional("dwide_residual").As<float>();
  T* dx = call["dx"].As<T>();
  float* depsilon = call["depsilon"].As<float>();
  for (int64_t row = begin; row < end; ++row) {
    const int64_t first = row * width, next = std::min(row + 1, end - 1) * width;
    const float rstd = rstds[row];
    Vec sum{};
    ForVectors(0, width, [=, &sum](int64_t i, int64_t count) {
      const Vec term = Load(dy + first + i, count) * (Load(x + first + i, count) * rstd);
      sum += term * Load(gamma + i, count);
      Store(dgamma + i, kLanes, Load(dgamma + i, kLanes) + term);
    });
    const float dlog_rstd = Sum(sum) + drstd[row] * rstd;
    const float mean = dlog_rstd / static_cast<float>(width);
    depsilon[row] = -0.5f * rstd * rstd * dlog_rstd;
    ForVectors(0, width, [=](int64_t i, int64_t count) {
      Prefetch(x + next + i);
      Prefetch(dy + next + i);
      const Vec dnormalized = Load(dy + first + i, count) * Load(gamma + i, count);
      Vec gradient = rstd * (dnormalized - Load(x + first + i, count) * rstd * mean);
      if (dtotal) gradient += Load(dtotal + first + i, count);
      Store(dx + first + i, count, gradient);
      if (dwide_residual) Store(dwide_residual + first + i, count, gradient);
    });
  }
}

void Backward(const Call& call) {
  const int64_t width = call["gamma"].size, rows = call["rstd"].size;
  const int64_t part_rows =
      std::max({ItemsPerChunk(width), CeilDiv(rows, kMostParts), int64_t{16}});
  const int64_t parts = CeilDiv(rows, part_rows);
  const Block dgammas(parts, width);
  call.threads.ForChunks(rows, part_rows, [&](int64_t begin, int64_t end) {
    const Matrix dgamma = dgammas.From(begin / part_rows, 0);
    Fill(dgamma, {1, width}, 0);
    WithTypes(call["dy"], call["x"],
              [&](auto* dy, auto* x) { BackwardRows(call, dy, x, begin, end, dgamma[0]); });
  });
  float* dgamma = call["dgamma"].As<float>();
  ForVectors(0, width, [&](int64_t i, int64_t count) {
    Vec sum{};
    for (int64_t part = 0; part < parts; ++part) sum += Load(dgammas[part] + i, kLanes);
    Store(dgamma + i, count, sum);
  });
}

const Kernel kForward("rms_norm_forward", [](const Call& call) {
  const Array x = call["x"], total = call.Optional("total");
  WithTypes(x, total.data ? total : x,
            [&](auto* data, auto* normalized) { Forward(call, data, normalized); });
});
const Kernel kBackward("rms_norm_backward", Backward);

}  // namespace
}  // namespace npujax
