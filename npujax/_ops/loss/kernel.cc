// `formula.py`'s passes, a row at a time.
#include <cmath>

#include "npujax/_core/vector.h"

namespace npujax {
namespace {

// A long sum in float32 drops its small terms, so each stretch of this many is added in double.
constexpr int64_t kStretch = 2048;

float TotalWeight(const Array& weight) {
  double total = 0;
  const float* values = weight.As<float>();
  for (int64_t i = 0; i < weight.size; ++i) total += values[i];
  return static_cast<float>(total);
}

template <class T>
float Largest(const T* row, int64_t classes) {
  // Two run side by side, as a comparison waits on the last.
  Vec largest = Splat(-kInfinity), other = largest;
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
  const float *weight = call["weight"].As<float>(), total_weight = TotalWeight(call["weight"]);
  float *of_label = call["of_label"].As<float>(), *of_all = call["of_all"].As<float>();
  float *largests = call["largest"].As<float>(), *log_sums = call["log_sum"].As<float>();
  call.threads.ForChunks(rows, ItemsPerChunk(classes / 8 + 16), [=](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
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
      const auto log_sum = static_cast<float>(std::log(sum));
      const bool counts = 0 <= labels[r] && labels[r] < classes;
      largests[r] = largest;
      log_sums[r] = log_sum;
      of_label[r] = counts ? log_sum - (Load(row + labels[r], 1)[0] - largest) : 0;
      of_all[r] = counts ? log_sum * total_weight - static_cast<float>(weighted) : 0;
    }
  });
}

template <class T>
void Backward(const Call& call, const T* logits) {
  const int64_t classes = call["weight"].size, rows = call["labels"].size;
  const int32_t* labels = call["labels"].As<int32_t>();
  const float *weight = call["weight"].As<float>(), total_weight = TotalWeight(call["weight"]);
  const float *dof_labels = call["dof_label"].As<float>(), *dof_alls = call["dof_all"].As<float>();
  const float *largests = call["largest"].As<float>(), *log_sums = call["log_sum"].As<float>();
  T* dlogits = call["dlogits"].As<T>();
  call.threads.ForChunks(rows, ItemsPerChunk(classes / 8 + 16), [=](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const T* row = logits + r * classes;
      T* drow = dlogits + r * classes;
      if (labels[r] < 0 || labels[r] >= classes) {
        std::fill_n(drow, classes, T{});
        continue;
      }
      const float largest = largests[r], dof_all = dof_alls[r];
      const float factor = (dof_labels[r] + dof_all * total_weight) * std::exp(-log_sums[r]);
      const auto gradient = [=](int64_t i, int64_t count) {
        return Exp(Load(row + i, count) - largest) * factor - dof_all * Load(weight + i, count);
      };
      ForVectors(0, classes,
                 [=](int64_t i, int64_t count) { Store(drow + i, count, gradient(i, count)); });
      Store(drow + labels[r], 1, gradient(labels[r], 1) - dof_labels[r]);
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
