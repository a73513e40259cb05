// `formula.py`'s passes, a row at a time. A row is read twice, the second time from the cache.
#include <cmath>

#include "npujax/_core/matrix.h"

namespace npujax {
namespace {

// `dgamma` is summed in at most this many parts, each over consecutive rows.
constexpr int64_t kMostParts = 64;

template <class T>
void Forward(const Call& call, const T* x) {
  const int64_t width = call["gamma"].size, size = call["x"].size;
  const float *gamma = call["gamma"].As<float>(), epsilon = *call["epsilon"].As<float>();
  const T* residual = call.Optional("residual").As<T>();
  T *y = call["y"].As<T>(), *total = call.Optional("total").As<T>();
  float* rstds = call["rstd"].As<float>();
  const T* normalized = residual ? total : x;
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

template <class T>
void BackwardRows(const Call& call, const T* x, int64_t begin, int64_t end, float* dgamma) {
  const int64_t width = call["gamma"].size;
  const float *gamma = call["gamma"].As<float>(), *rstds = call["rstd"].As<float>();
  const float* drstd = call["drstd"].As<float>();
  const T *dy = call["dy"].As<T>(), *dtotal = call.Optional("dtotal").As<T>();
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
    WithData(call["x"], [&](auto* x) { BackwardRows(call, x, begin, end, dgamma[0]); });
  });
  float* dgamma = call["dgamma"].As<float>();
  ForVectors(0, width, [&](int64_t i, int64_t count) {
    Vec sum{};
    for (int64_t part = 0; part < parts; ++part) sum += Load(dgammas[part] + i, kLanes);
    Store(dgamma + i, count, sum);
  });
}

const Kernel kForward("rms_norm_forward", [](const Call& call) {
  WithData(call["x"], [&](auto* x) { Forward(call, x); });
});
const Kernel kBackward("rms_norm_backward", Backward);

}  // namespace
}  // namespace npujax
