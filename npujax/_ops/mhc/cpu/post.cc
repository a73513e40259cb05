// `mhc_post`'s two passes. A token's `h_out` is treated as one more stream after its `n`, and
// `h_post` as one more row of `h_res`.
#include "npujax/_ops/mhc/cpu/products.h"
#include "npujax/_ops/mhc/cpu/streaming.h"

namespace npujax {
namespace {

// A token's `n` rows of `stacked`, which may be absent, and then its row of `last`.
template <class T>
auto RowsThenOne(T* stacked, T* last, int64_t token, int64_t n, int64_t width) {
  T* first = stacked ? stacked + token * n * width : nullptr;
  last += token * width;
  return [=](int64_t i) { return i < n ? first + i * width : last; };
}

template <bool kStreaming, class T>
void Forward(const Call& call, const T* x) {
  const int64_t n = call.Size("n"), width = call.Size("width");
  const T* h_out = call["h_out"].As<T>();
  const float *h_res = call.Optional("h_res").As<float>(), *h_post = call["h_post"].As<float>();
  T* y = call["y"].As<T>();
  const Range mixed{h_res ? 0 : n, n + 1};  // Without `h_res`, each stream is only added.

  const int64_t tokens = call.Size("tokens");
  call.threads.ForChunks(tokens, ItemsPerChunk(n * width), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const auto streams = RowsThenOne(x, h_out, token, n, width);
      const auto weights = RowsThenOne(h_res, h_post, token, n, n);
      const auto next_streams = RowsThenOne(x, h_out, std::min(token + 1, end - 1), n, width);
      const auto results = RowsOf(y + token * n * width, width);
      Mix<4>(
          streams, mixed, {0, n}, {0, width}, [=](int64_t i, int64_t j) { return weights(i)[j]; },
          [=](int64_t j, int64_t column, int64_t count, Vec sum) {
            if (!h_res) sum += Load(streams(j) + column, count);
            if (kStreaming) {
              Prefetch(next_streams(j) + column);
              if (j == 0) Prefetch(next_streams(n) + column);
              Stream(results(j) + column, sum);
            } else {
              Store(results(j) + column, count, sum);
            }
          });
    }
  });
}

template <bool kStreaming, class T>
void Backward(const Call& call, const T* x) {
  const int64_t n = call.Size("n"), width = call.Size("width");
  const T *grad = call["grad"].As<T>(), *h_out = call["h_out"].As<T>();
  const float *h_res = call.Optional("h_res").As<float>(), *h_post = call["h_post"].As<float>();
  T *dx = call.Optional("dx").As<T>(), *dh_out = call["dh_out"].As<T>();
  float *dh_res = call.Optional("dh_res").As<float>(), *dh_post = call["dh_post"].As<float>();
  const Range mixed{h_res ? 0 : n, n + 1};  // Without `h_res`, `dx` is `grad` itself.

  const int64_t tokens = call.Size("tokens");
  call.threads.ForChunks(tokens, ItemsPerChunk(n * width), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const auto grads = RowsOf(grad + token * n * width, width);
      const auto next_grads = RowsOf(grad + std::min(token + 1, end - 1) * n * width, width);
      const auto streams = RowsThenOne(x, h_out, token, n, width);
      const auto weights = RowsThenOne(h_res, h_post, token, n, n);
      const auto dstreams = RowsThenOne(dx, dh_out, token, n, width);
      const auto dweights = RowsThenOne(dh_res, dh_post, token, n, n);
      Mix<5>(
          grads, {0, n}, mixed, {0, width}, [=](int64_t j, int64_t i) { return weights(i)[j]; },
          [=](int64_t i, int64_t column, int64_t count, Vec sum) {
            __builtin_prefetch(streams(i) + column);  // For the products below.
            if (kStreaming) {
              if (i < n) Prefetch(next_grads(i) + column);
              Stream(dstreams(i) + column, sum);
            } else {
              Store(dstreams(i) + column, count, sum);
            }
          });
      InnerProducts(grads, {0, n}, streams, mixed, {0, width},
                    [=](int64_t j, int64_t i, float sum) { dweights(i)[j] = sum; });
    }
  });
}

const Kernel kForward("mhc_post_forward", [](const Call& call) {
  const bool streaming = SuitsStreaming(call["y"], call.Size("width"));
  WithData(call["x"],
           [&](auto* x) { streaming ? Forward<true>(call, x) : Forward<false>(call, x); });
});
const Kernel kBackward("mhc_post_backward", [](const Call& call) {
  const bool streaming =
      SuitsStreaming(call.Optional("dx"), call.Size("width")) && IsAligned(call["dh_out"]);
  WithData(call["x"],
           [&](auto* x) { streaming ? Backward<true>(call, x) : Backward<false>(call, x); });
});

}  // namespace
}  // namespace npujax
