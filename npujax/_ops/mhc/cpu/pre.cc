// The passes of `mhc_pre` and `mhc_head` over the streams. A token is `size` = n * width values,
// and `weight` has `k` rows of that size.
#include <cmath>
#include <vector>

#include "npujax/_cpu/matrix.h"
#include "npujax/_ops/mhc/cpu/products.h"

namespace npujax {
namespace {

// The products take a block of tokens and of columns at a time, so that it and its part of `weight`
// stay in the cache while they are read again and again.
constexpr int64_t kBlockTokens = 24, kBlockColumns = 1024;

float Sigmoid(float z) { return 1 / (1 + std::exp(-z)); }

template <class T>
void Forward(const Call& call, const T* x) {
  const int64_t n = call.Size("n"), width = call.Size("width"), size = n * width;
  const int64_t k = call["bias"].size;
  const float *weight = call["weight"].As<float>(), *scale = call["scale"].As<float>();
  const float* bias = call["bias"].As<float>();
  const float norm_eps = *call["norm_eps"].As<float>(), hc_eps = *call["hc_eps"].As<float>();
  T* h_in = call["h_in"].As<T>();
  float *h_pre = call["h_pre"].As<float>(), *h_post = call.Optional("h_post").As<float>();
  float *h_res = call.Optional("h_res").As<float>(), *h_mix = call["h_mix"].As<float>();
  float* inv_rms = call["inv_rms"].As<float>();

  call.threads.ForChunks(call.Size("tokens"), kBlockTokens, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const float mean_square = SumOfSquares(x + token * size, size) / static_cast<float>(size);
      inv_rms[token] = 1 / std::sqrt(mean_square + norm_eps);
    }
    std::fill(h_mix + begin * k, h_mix + end * k, 0);
    for (int64_t column = 0; column < size; column += kBlockColumns) {
      const Range columns{column, std::min(size, column + kBlockColumns)};
      InnerProducts(RowsOf(weight, size), {0, k}, RowsOf(x, size), {begin, end}, columns,
                    [=](int64_t row, int64_t token, float sum) { h_mix[token * k + row] += sum; });
    }
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t row = 0; row < k; ++row) {
        const float z = scale[row] * (h_mix[token * k + row] * inv_rms[token]) + bias[row];
        if (row < n) {
          h_pre[token * n + row] = Sigmoid(z) + hc_eps;
        } else if (row < 2 * n) {
          h_post[token * n + row - n] = 2 * Sigmoid(z);
        } else {
          h_res[token * n * n + row - 2 * n] = z;
        }
      }
      Mix<1>(
          RowsOf(x + token * size, width), {0, n}, {0, 1}, {0, width},
          [=](int64_t i, int64_t) { return h_pre[token * n + i]; },
          [=](int64_t, int64_t column, int64_t count, Vec sum) {
            Store(h_in + token * width + column, count, sum);
          });
    }
  });
}

// dh_pre[i] is stream i times dh_in.
template <class T>
void GateGradient(const Call& call, const T* x) {
  const int64_t n = call.Size("n"), width = call.Size("width"), tokens = call.Size("tokens");
  const T* dh_in = call["dh_in"].As<T>();
  float* dh_pre = call["dh_pre"].As<float>();
  call.threads.ForChunks(tokens, ItemsPerChunk(n * width), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      InnerProducts(RowsOf(x + token * n * width, width), {0, n},
                    RowsOf(dh_in + token * width, width), {0, 1}, {0, width},
                    [=](int64_t i, int64_t, float sum) { dh_pre[token * n + i] = sum; });
    }
  });
}

// `dx` and `dweight` for one strip of columns, the second summed over `tokens` alone.
template <class T>
void StripGradients(const Call& call, const T* x, Range tokens, Range strip, float* dweight) {
  const int64_t n = call.Size("n"), width = call.Size("width"), size = n * width;
  const int64_t k = call["weight"].size / size, left = strip.begin, columns = strip.end - left;
  const float* h_pre = call["h_pre"].As<float>();
  const float *dh_mix = call["dh_mix"].As<float>(), *x_factor = call["x_factor"].As<float>();
  const T* dh_in = call["dh_in"].As<T>();
  const Array dx = call["dx"], dx_added = call.Optional("dx_added");

  const Block weights(k, columns), dweights(k, columns);
  const Block x_block(kBlockTokens, columns), dx_block(kBlockTokens, columns);
  const Matrix xs = x_block.From(0, 0), dxs = dx_block.From(0, 0);

  // Copies a token to row `t` of `xs`, and starts that of `dxs` with the terms outside the product.
  const auto read_token = [&](int64_t token, int64_t t) {
    const int64_t next = std::min(token + 1, tokens.end - 1);
    for (int64_t i = left / width; i * width < strip.end; ++i) {
      const float gate = h_pre[token * n + i], factor = x_factor[token];
      const int64_t begin = std::max(left, i * width), end = std::min(strip.end, (i + 1) * width);
      ForVectors(begin, end, [=](int64_t column, int64_t count) {
        const Vec value = Load(x + token * size + column, count);
        __builtin_prefetch(x + next * size + column);
        __builtin_prefetch(dh_in + next * width + (column - i * width));
        Vec sum = factor * value + gate * Load(dh_in + token * width + (column - i * width), count);
        if (dx_added.data) sum += Load(dx_added, token * size + column, count);
        Store(xs[t] + (column - left), count, value);
        Store(dxs[t] + (column - left), count, sum);
      });
    }
  };

  Fill(dweights, {k, columns}, 0);
  Read({call["weight"], left, size}, {k, columns}, weights);
  for (int64_t first = tokens.begin; first < tokens.end; first += kBlockTokens) {
    const int64_t block_size = std::min(kBlockTokens, tokens.end - first);
    for (int64_t t = 0; t < block_size; ++t) read_token(first + t, t);
    const Strided dh_mix_block{dh_mix + first * k, k, 1};
    AddProduct(dxs, {block_size, columns}, dh_mix_block, weights, k);
    AddProduct(dweights, {k, columns}, dh_mix_block.Transposed(), xs, block_size);
    Write(dxs, {block_size, columns}, {dx, first * size + left, size});
  }
  for (int64_t row = 0; row < k; ++row) {
    std::copy_n(dweights[row], columns, dweight + row * size + left);
  }
}

// `dweight` is a sum over the tokens, so the threads share out the columns. Where those are few,
// the tokens are split too, into `parts` that each have a `dweight`.
template <class T>
void StreamGradients(const Call& call, const T* x) {
  const int64_t tokens = call.Size("tokens"), size = call.Size("n") * call.Size("width");
  const int64_t weight_size = call["weight"].size, parts = call["dweights"].size / weight_size;
  const int64_t part_tokens = CeilDiv(tokens, parts), strips = CeilDiv(size, kBlockColumns);
  call.threads.ForChunks(parts * strips, 1, [&](int64_t task, int64_t) {
    const int64_t part = task / strips, left = task % strips * kBlockColumns;
    StripGradients(call, x, {part * part_tokens, std::min(tokens, (part + 1) * part_tokens)},
                   {left, std::min(size, left + kBlockColumns)},
                   call["dweights"].As<float>() + part * weight_size);
  });
}

// XLA would split this sum by its number of threads, and the result would depend on that.
void SumRows(const Call& call) {
  const Array rows = call["rows"], total = call["total"];
  const float* values = rows.As<float>();
  std::vector<double> sums(total.size);
  for (int64_t first = 0; first < rows.size; first += total.size) {
    for (int64_t i = 0; i < total.size; ++i) sums[i] += values[first + i];
  }
  std::copy(sums.begin(), sums.end(), total.As<float>());
}

const Kernel kSumRows("mhc_pre_sum_rows", SumRows);
const Kernel kForward("mhc_pre_forward", [](const Call& call) {
  WithData(call["x"], [&](auto* x) { Forward(call, x); });
});
const Kernel kGateGradient("mhc_pre_gate_gradient", [](const Call& call) {
  WithData(call["x"], [&](auto* x) { GateGradient(call, x); });
});
const Kernel kStreamGradients("mhc_pre_stream_gradients", [](const Call& call) {
  WithData(call["x"], [&](auto* x) { StreamGradients(call, x); });
});

}  // namespace
}  // namespace npujax
