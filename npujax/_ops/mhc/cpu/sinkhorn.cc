// `sinkhorn_formula.py`'s passes. Each lane of a vector is a token, so any `n` fills the vectors.
#include <vector>

#include "npujax/_cpu/vector.h"

namespace npujax {
namespace {

// Sinkhorn's iteration on up to `kLanes` tokens at a time. The matrices are [n * n] vectors.
class Iteration {
 public:
  Iteration(const Call& call, bool keeps_history)
      : n_(call.Size("n")),
        num_iters_(call.Size("num_iters")),
        eps_(*call["eps"].As<float>()),
        history_stride_(keeps_history ? n_ : 0),
        softmax_(n_ * n_),
        matrix_(n_ * n_),
        staging_(kLanes * n_ * n_),
        rows_(n_ + history_stride_ * (num_iters_ - 1)),
        columns_(rows_.size()),
        w_rows_(n_),
        w_columns_(n_) {}

  void Forward(const Call& call, int64_t token, int64_t count) {
    Iterate(call["x"], token, count);
    const Vec *rows = Rows(num_iters_ - 1), *columns = Columns(num_iters_ - 1);
    ForEntries([&](int64_t i, int64_t j) { At(i, j) = rows[i] * Start(i, j) * columns[j]; });
    Write(call["y"], token, count);
  }

  // Here `matrix_` is the gradient of `start`. The derivation is in `sinkhorn_formula.py`.
  void Backward(const Call& call, int64_t token, int64_t count) {
    Iterate(call["x"], token, count);
    Read(call["grad"], token, count);
    const Vec *rows = Rows(num_iters_ - 1), *columns = Columns(num_iters_ - 1);
    std::fill(w_rows_.begin(), w_rows_.end(), Vec{});
    std::fill(w_columns_.begin(), w_columns_.end(), Vec{});
    ForEntries([&](int64_t i, int64_t j) {
      At(i, j) *= rows[i] * columns[j];
      w_rows_[i] += rows[i] * (Start(i, j) * At(i, j));
      w_columns_[j] += columns[j] * (Start(i, j) * At(i, j));
    });

    Vec deps{};
    for (int64_t step = num_iters_ - 1; step > 0; --step) {
      rows = Rows(step);
      const Vec *rows_before = Rows(step - 1), *columns_before = Columns(step - 1);
      for (int64_t i = 0; i < n_; ++i) {
        w_rows_[i] -= rows[i] * (rows[i] * RowTimes(i, w_columns_.data()));
        deps -= w_columns_[i] / columns_before[i] + w_rows_[i] / rows_before[i];
      }
      ForEntries([&](int64_t i, int64_t j) {
        At(i, j) -= rows[i] * w_columns_[j] + w_rows_[i] * columns_before[j];
      });
      for (int64_t j = 0; j < n_; ++j) {
        const Vec through_rows = columns_before[j] * ColumnTimes(j, w_rows_.data());
        w_columns_[j] = eps_ * w_columns_[j] - columns_before[j] * through_rows;
      }
      for (Vec& w : w_rows_) w *= eps_;
    }

    for (int64_t i = 0; i < n_; ++i) {
      const Vec* softmax = &softmax_[i * n_];
      Vec mean{};
      deps -= w_columns_[i];
      for (int64_t j = 0; j < n_; ++j) {
        At(i, j) -= w_columns_[j];
        deps += At(i, j);
        mean += softmax[j] * At(i, j);
      }
      for (int64_t j = 0; j < n_; ++j) At(i, j) = softmax[j] * (At(i, j) - mean);
    }
    Write(call["dx"], token, count);
    Store(call["deps"], token, count, deps);
  }

 private:
  void Iterate(const Array& logits, int64_t token, int64_t count) {
    Read(logits, token, count);
    for (int64_t i = 0; i < n_; ++i) {
      Vec* softmax = &softmax_[i * n_];
      Vec largest = At(i, 0), total{};
      for (int64_t j = 1; j < n_; ++j) largest = Max(largest, At(i, j));
      for (int64_t j = 0; j < n_; ++j) softmax[j] = Exp(At(i, j) - largest);
      for (int64_t j = 0; j < n_; ++j) total += softmax[j];
      for (int64_t j = 0; j < n_; ++j) softmax[j] /= total;
    }
    std::fill_n(Rows(0), n_, Splat(1));
    for (int64_t j = 0; j < n_; ++j) Columns(0)[j] = 1 / (ColumnTimes(j, Rows(0)) + eps_);
    for (int64_t step = 1; step < num_iters_; ++step) {
      const Vec *rows = Rows(step - 1), *columns = Columns(step - 1);
      for (int64_t i = 0; i < n_; ++i) {
        Rows(step)[i] = rows[i] / (rows[i] * RowTimes(i, columns) + eps_);
      }
      for (int64_t j = 0; j < n_; ++j) {
        Columns(step)[j] = columns[j] / (columns[j] * ColumnTimes(j, Rows(step)) + eps_);
      }
    }
  }

  Vec& At(int64_t i, int64_t j) { return matrix_[i * n_ + j]; }
  Vec Start(int64_t i, int64_t j) const { return softmax_[i * n_ + j] + eps_; }
  // Without a history, every step has the same memory.
  Vec* Rows(int64_t step) { return &rows_[step * history_stride_]; }
  Vec* Columns(int64_t step) { return &columns_[step * history_stride_]; }

  Vec RowTimes(int64_t i, const Vec* factors) const {
    Vec total{};
    for (int64_t j = 0; j < n_; ++j) total += Start(i, j) * factors[j];
    return total;
  }

  Vec ColumnTimes(int64_t j, const Vec* factors) const {
    Vec total{};
    for (int64_t i = 0; i < n_; ++i) total += Start(i, j) * factors[i];
    return total;
  }

  template <class F>
  void ForEntries(F f) const {
    for (int64_t i = 0; i < n_; ++i) {
      for (int64_t j = 0; j < n_; ++j) f(i, j);
    }
  }

  // These two move `count` tokens between an array and the lanes of `matrix_`.
  void Read(const Array& from, int64_t token, int64_t count) {
    const int64_t size = n_ * n_;
    ForVectors(0, count * size, [&](int64_t i, int64_t lanes) {
      Store(&staging_[i], lanes, Load(from, token * size + i, lanes));
    });
    for (int lane = 0; lane < count; ++lane) {
      for (int64_t i = 0; i < size; ++i) matrix_[i][lane] = staging_[lane * size + i];
    }
  }

  void Write(const Array& to, int64_t token, int64_t count) {
    const int64_t size = n_ * n_;
    for (int lane = 0; lane < count; ++lane) {
      for (int64_t i = 0; i < size; ++i) staging_[lane * size + i] = matrix_[i][lane];
    }
    ForVectors(0, count * size, [&](int64_t i, int64_t lanes) {
      Store(to, token * size + i, lanes, Load(&staging_[i], lanes));
    });
  }

  const int64_t n_, num_iters_;
  const float eps_;
  const int64_t history_stride_;
  std::vector<Vec> softmax_, matrix_;
  std::vector<float> staging_;
  std::vector<Vec> rows_, columns_, w_rows_, w_columns_;
};

template <bool kBackward>
void Sinkhorn(const Call& call) {
  const int64_t n = call.Size("n"), tokens = call["x"].size / (n * n);
  const int64_t chunk = kLanes * ItemsPerChunk(kLanes * n * n * call.Size("num_iters"));
  call.threads.ForChunks(tokens, chunk, [&](int64_t begin, int64_t end) {
    Iteration iteration(call, kBackward);
    for (int64_t token = begin; token < end; token += kLanes) {
      const int64_t count = std::min(kLanes, end - token);
      kBackward ? iteration.Backward(call, token, count) : iteration.Forward(call, token, count);
    }
  });
}

const Kernel kForward("sinkhorn_forward", Sinkhorn<false>);
const Kernel kBackward("sinkhorn_backward", Sinkhorn<true>);

}  // namespace
}  // namespace npujax
