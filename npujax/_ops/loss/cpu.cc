// `formula.py`'s passes, a row at a time.
#include <cfloat>

#include "npujax/_cpu/vector.h"

namespace npujax {
namespace {

// A long sum in float32 drops its small terms, so each stretch of this many is added in double.
constexpr int64_t kStretch = 2048;

template <class T>
float Largest(const T* row, int64_t classes) {
  // Two run side by side, as a comparison waits on the last.
  Vec largest = Splat(-FLT_MAX), other = largest;
  ForVectors(0, classes, [&](int64_t i, int64_t count) {
    const Vec next = Max(FirstLanes(Load(row + i, count), count, -kInfinity), other);
    other = largest;
    largest = next;
  });
  largest = Max(largest, other);
  for (int lane = 1; lane < kLanes; ++lane) largest[0] = std::max<float>(largest[0], largest[lane]);
  return largest[0];
}

template <class T>
void Forward(const Call& call, const T* logits) {
  const int64_t classes = call["weight"].size, rows = call["labels"].size;
  const int32_t* labels = call["labels"].As<int32_t>();
  const float* weight = call["weight"].As<float>();
  float *largests = call["largest"].As<float>(), *totals = call["total"].As<float>();
  float *of_label = call["of_label"].As<float>(), *weighted_sums = call["weighted"].As<float>();
  call.threads.ForChunks(rows, ItemsPerChunk(classes / 8 + 16), [=](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      if (labels[r] < 0) {
        largests[r] = totals[r] = of_label[r] = weighted_sums[r] = 0;
        continue;
      }
      const T *row = logits + r * classes, *next = logits + std::min(r + 1, end - 1) * classes;
      const float largest = Largest(row, classes);
      double sum = 0, weighted = 0;
      for (int64_t first = 0; first < classes; first += kStretch) {
        Vec sums{}, weighteds{};
        ForVectors(first, std::min(classes, first + kStretch), [&](int64_t i, int64_t count) {
          Prefetch(next + i);
          const Vec shifted = Load(row + i, count) - largest;
          sums += Exp(FirstLanes(shifted, count, -kInfinity));
          weighteds += shifted * Load(weight + i, count);
        });
        sum += Sum(sums);
        weighted += Sum(weighteds);
      }
      largests[r] = largest;
      totals[r] = static_cast<float>(sum);
      of_label[r] = labels[r] < classes ? Load(row + labels[r], 1)[0] - largest : 0;
      weighted_sums[r] = static_cast<float>(weighted);
    }
  });
}

template <class T>
void Backward(const Call& call, const T* logits) {
  const int64_t classes = call["weight"].size, rows = call["labels"].size;
  const int32_t* labels = call["labels"].As<int32_t>();
  const float* weight = call["weight"].As<float>();
  const float *dof_labels = call["dof_label"].As<float>(), *dtotals = call["dtotal"].As<float>();
  const float *largests = call["largest"].As<float>(), *dweighteds = call["dweighted"].As<float>();
  T* dlogits = call["dlogits"].As<T>();
  call.threads.ForChunks(rows, ItemsPerChunk(classes / 8 + 16), [=](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const T* row = logits + r * classes;
      T* drow = dlogits + r * classes;
      if (labels[r] < 0) {
        std::fill_n(drow, classes, T{});
        continue;
      }
      const float largest = largests[r], dtotal = dtotals[r], dweighted = dweighteds[r];
      const auto gradient = [=](int64_t i, int64_t count) {
        return Exp(Load(row + i, count) - largest) * dtotal + dweighted * Load(weight + i, count);
      };
      ForVectors(0, classes,
                 [=](int64_t i, int64_t count) { Store(drow + i, count, gradient(i, count)); });
      if (labels[r] < classes) Store(drow + labels[r], 1, gradient(labels[r], 1) + dof_labels[r]);
    }
  });
}

const Kernel kForward("cross_entropy_forward", [](const Call& call) {
  WithData(call["logits"], [&](auto* logits) { Forward(call, logits); });
});
const Kernel kBackward("cross_entropy_backward", [](const Call& call) {
  WithData(call["logits"], [&](auto* logits) { Backward(call, logits); });
});

}  // namespace
}  // namespace npujax
