// `formula.py`'s passes. A copy is one entry of `positions`, and each token has `k` of them.
#include <array>
#include <numeric>
#include <vector>

#include "npujax/_cpu/vector.h"

namespace npujax {
namespace {

// A radix sort, from the lowest byte to the highest that any id has.
void Sort(const Call& call) {
  const int64_t size = call["ids"].size;
  const uint32_t* ids = call["ids"].As<uint32_t>();
  const uint32_t largest = *std::max_element(ids, ids + size);
  std::vector<int32_t> order(size), sorted(size);
  std::iota(order.begin(), order.end(), 0);
  for (int shift = 0; shift < 32 && (largest >> shift) != 0; shift += 8) {
    std::array<int64_t, 257> starts{};
    for (int64_t i = 0; i < size; ++i) ++starts[((ids[i] >> shift) & 255) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const int32_t copy : order) sorted[starts[(ids[copy] >> shift) & 255]++] = copy;
    order.swap(sorted);
  }
  std::copy(order.begin(), order.end(), call["order"].As<int32_t>());
  int32_t* positions = call["positions"].As<int32_t>();
  for (int32_t row = 0; row < size; ++row) positions[order[row]] = row;
}

template <class T>
struct Term {
  const T* row;
  float factor;
};

template <class T>
void WriteSum(const std::vector<Term<T>>& terms, int64_t width, T* out) {
  const Term<T>*first = terms.data(), *last = first + terms.size();
  ForVectors(0, width, [=](int64_t i, int64_t count) {
    Vec sum = Splat(first == last ? 0.f : -0.f);  // Adding to -0 keeps the sign of a copied zero.
    for (auto* term = first; term != last; ++term) sum += term->factor * Load(term->row + i, count);
    Store(out + i, count, sum);
  });
}

float ProbOf(const Array& probs, int64_t copy) { return probs.data ? Load(probs, copy, 1)[0] : 1; }

template <class T>
void Forward(const Call& call, const T* rows) {
  const int64_t width = call.Size("width"), row_count = call["rows"].size / width;
  const int64_t tokens = call["out"].size / width, k = call["positions"].size / tokens;
  const int32_t* positions = call["positions"].As<int32_t>();
  const Array probs = call.Optional("probs");
  T* out = call["out"].As<T>();
  call.threads.ForChunks(tokens, ItemsPerChunk(k * width), [=](int64_t begin, int64_t end) {
    std::vector<Term<T>> terms;
    for (int64_t token = begin; token < end; ++token) {
      terms.clear();
      for (int64_t copy = token * k; copy < (token + 1) * k; ++copy) {
        const int64_t row = positions[copy];
        if (row < 0) {
          terms.push_back({rows, kNan});
        } else if (row < row_count) {
          terms.push_back({rows + row * width, ProbOf(probs, copy)});
        }
      }
      WriteSum(terms, width, out + token * width);
    }
  });
}

template <class T>
void Backward(const Call& call, const T* grad) {
  const int64_t width = call.Size("width"), row_count = call["drows"].size / width;
  const int64_t copies = call["positions"].size, k = copies / (call["grad"].size / width);
  const int32_t* positions = call["positions"].As<int32_t>();
  const Array probs = call.Optional("probs"), dprobs = call.Optional("dprobs");
  const T* rows = call.Optional("rows").As<T>();
  T* drows = call["drows"].As<T>();

  // A row may have any number of copies. Each row has a list of them, in order, which ends in -1.
  std::vector<int64_t> first_copy(row_count, -1), next_copy(copies);
  for (int64_t copy = copies - 1; copy >= 0; --copy) {
    const int64_t row = positions[copy];
    if (0 <= row && row < row_count) {
      next_copy[copy] = std::exchange(first_copy[row], copy);
    } else if (dprobs.data) {
      Store(dprobs, copy, 1, Splat(row < 0 ? kNan : 0));
    }
  }
  call.threads.ForChunks(row_count, ItemsPerChunk(width), [&](int64_t begin, int64_t end) {
    std::vector<Term<T>> terms;
    for (int64_t row = begin; row < end; ++row) {
      terms.clear();
      for (int64_t copy = first_copy[row]; copy >= 0; copy = next_copy[copy]) {
        const T* token_grad = grad + copy / k * width;
        terms.push_back({token_grad, ProbOf(probs, copy)});
        if (!dprobs.data) continue;
        Vec sum{};
        ForVectors(0, width, [&](int64_t i, int64_t count) {
          sum += Load(token_grad + i, count) * Load(rows + row * width + i, count);
        });
        Store(dprobs, copy, 1, Splat(Sum(sum)));
      }
      WriteSum(terms, width, drows + row * width);
    }
  });
}

const Kernel kSort("moe_sort", Sort);
const Kernel kForward("moe_combine_forward", [](const Call& call) {
  WithData(call["rows"], [&](auto* rows) { Forward(call, rows); });
});
const Kernel kBackward("moe_combine_backward", [](const Call& call) {
  WithData(call["grad"], [&](auto* grad) { Backward(call, grad); });
});

}  // namespace
}  // namespace npujax
