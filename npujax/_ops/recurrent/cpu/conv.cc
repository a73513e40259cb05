// `conv_formula.py`'s passes. `z` is a sequence's state and then its tokens.
#include "npujax/_cpu/matrix.h"
#include "npujax/_cpu/segments.h"

namespace npujax {
namespace {

constexpr int64_t kTileRows = kLanes == 16 ? 4 : 2, kMostBlockChannels = 4096;

// The loops take two vectors of channels at a time, in the order of `LoadTwo`. That is a whole
// line of the cache, which matters since the rows' lines compete for a few places there.
constexpr int64_t kStep = 2 * kLanes;

template <class F>
__attribute__((flatten)) inline void ForSteps(int64_t channels, F f) {
  int64_t c = 0;
  for (; c + kStep <= channels; c += kStep) f(c, kStep);
  if (c < channels) f(c, channels - c);
}

template <class T>
INLINE Pairs LoadStep(const T* from, int64_t count) {
  if (count == kStep) return LoadTwo(from);
  T padded[kStep] = {};
  std::copy_n(from, count, padded);
  return LoadTwo(padded);
}

// Floats, in the order that a step of `T` has.
template <class T>
INLINE Pairs LoadStepAs(const float* from, int64_t count) {
  const auto [first, second] = LoadStep(from, count);
  if (!std::is_same_v<T, BFloat16>) return {first, second};
  return {EveryOther<0>(first, second), EveryOther<1>(first, second)};
}

template <class T>
INLINE void StoreStep(T* to, int64_t count, Pairs values) {
  T padded[kStep];
  T* whole = count == kStep ? to : padded;
  if constexpr (std::is_same_v<T, BFloat16>) {
    StorePairs(whole, values);
  } else {
    Store(whole, kLanes, values.even);
    Store(whole + kLanes, kLanes, values.odd);
  }
  if (count < kStep) std::copy_n(padded, count, to);
}

INLINE Pairs AddProducts(Pairs a, Pairs b, Pairs sums) {
  return {MultiplyAdd(a.even, b.even, sums.even), MultiplyAdd(a.odd, b.odd, sums.odd)};
}

struct Problem {
  int64_t channels, taps;
  const float *weight, *bias;
  Segments sequences;

  explicit Problem(const Call& call)
      : channels(call.Size("channels")),
        taps(call["weight"].size / channels),
        weight(call["weight"].As<float>()),
        bias(call.Optional("bias").As<float>()),
        sequences(call["lengths"], call["x"].size / channels) {}

  // Row `j` of a sequence's `z`, or of an array that is split as that is.
  template <class T>
  T* Row(T* state, T* x, int64_t sequence, int64_t j) const {
    const int64_t history = taps - 1;
    if (j < history) return state + (sequence * history + j) * channels;
    return x + (sequences.starts[sequence] + j - history) * channels;
  }

  // The results that no good sequence has written.
  void FillRemainders(const Array& of_tokens, const Array& of_states) const {
    FillFrom(of_tokens, sequences.Total() * channels, sequences.Remainder());
    FillFrom(of_states, sequences.Count() * (taps - 1) * channels, kNan);
  }
};

// `kRows` rows of `y`, which share their loads of the weight. `z` starts at the first one's window.
template <int64_t kRows, class T>
void Tile(const Problem& problem, const T* const* z, T* y) {
  const int64_t channels = problem.channels, taps = problem.taps;
  const float *weight = problem.weight, *bias = problem.bias;
  ForSteps(channels, [=](int64_t c, int64_t count) {
    const Pairs start = bias ? LoadStepAs<T>(bias + c, count) : Pairs{};
    Pairs sums[kRows], window[kRows];
    UNROLL for (int64_t r = 0; r < kRows; ++r) sums[r] = start;
    UNROLL for (int64_t r = 1; r < kRows; ++r) window[r] = LoadStep(z[r - 1] + c, count);
    for (int64_t tap = 0; tap < taps; ++tap) {
      UNROLL for (int64_t r = 1; r < kRows; ++r) window[r - 1] = window[r];
      window[kRows - 1] = LoadStep(z[tap + kRows - 1] + c, count);
      const Pairs factors = LoadStepAs<T>(weight + tap * channels + c, count);
      UNROLL for (int64_t r = 0; r < kRows; ++r) sums[r] = AddProducts(factors, window[r], sums[r]);
    }
    UNROLL for (int64_t r = 0; r < kRows; ++r) {
      Prefetch(z[taps - 1 + r] + kRows * channels + c);
      StoreStep(y + r * channels + c, count, sums[r]);
    }
  });
}

template <class T>
void Forward(const Call& call, const T* x) {
  const Problem problem(call);
  const Segments& sequences = problem.sequences;
  const int64_t channels = problem.channels, history = problem.taps - 1;
  const T* state = call["state"].As<T>();
  T *y = call["y"].As<T>(), *new_state = call["new_state"].As<T>();

  const auto convolve = [&](int64_t row, int64_t end) {
    std::vector<const T*> z(history + kTileRows);
    while (row < end) {
      const auto next = std::upper_bound(sequences.starts.begin(), sequences.starts.end(), row);
      const int64_t sequence = next - sequences.starts.begin() - 1;
      const int64_t position = row - sequences.starts[sequence];
      const int64_t rows = std::min({kTileRows, end - row, *next - row});
      for (int64_t j = 0; j < history + rows; ++j) {
        z[j] = problem.Row(state, x, sequence, position + j);
      }
      WithCount<kTileRows>(
          rows, [&](auto count) { Tile<count()>(problem, z.data(), y + row * channels); });
      row += rows;
    }
  };
  const auto keep_last_rows = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t sequence = row / history, j = sequences.Length(sequence) + row % history;
      std::copy_n(problem.Row(state, x, sequence, j), channels, new_state + row * channels);
    }
  };
  call.threads.ForChunks(sequences.Total(), kTileRows * ItemsPerChunk(channels), convolve);
  call.threads.ForChunks(sequences.Count() * history, ItemsPerChunk(channels), keep_last_rows);
  problem.FillRemainders(call["y"], call["new_state"]);
}

// For a block of the channels: the weight, and its gradient and then the bias's, in steps' order.
struct Taps {
  int64_t channels;
  Block weight, sums;
};

// From steps' order back to the channels' own.
template <class T>
void WriteSums(const float* sums, int64_t channels, float* to) {
  for (int64_t c = 0; c < channels; ++c) {
    const int64_t within = c % kStep;
    to[c] = sums[std::is_same_v<T, BFloat16> ? c - within + within % 2 * kLanes + within / 2 : c];
  }
}

// Where the gradients of one row of `z` come from, and go to. Each starts at the block's channels.
template <class T>
struct RowOfZ {
  const T *z, *dy, *dkept;  // `dy` is that of the token at which it met `first_tap`.
  T* dz;
  int64_t first_tap, last_tap;
};

template <class T>
void PullBack(const Problem& problem, RowOfZ<T> row, const Taps& taps) {
  const int64_t channels = problem.channels;
  const Matrix weight = taps.weight, sums = taps.sums;
  float* dbias = sums[problem.taps];
  ForSteps(taps.channels, [=](int64_t c, int64_t count) {
    Prefetch(row.z + channels + c);
    Prefetch(row.dy + channels + c);
    const Pairs values = LoadStep(row.z + c, count), ones{Splat(1), Splat(1)};
    Pairs dz = row.dkept ? LoadStep(row.dkept + c, count) : Pairs{};
    for (int64_t tap = row.first_tap; tap <= row.last_tap; ++tap) {
      const Pairs grad = LoadStep(row.dy - (tap - row.first_tap) * channels + c, count);
      dz = AddProducts(LoadTwo(weight[tap] + c), grad, dz);
      StoreStep(sums[tap] + c, kStep, AddProducts(values, grad, LoadTwo(sums[tap] + c)));
      if (tap == 0) StoreStep(dbias + c, kStep, AddProducts(ones, grad, LoadTwo(dbias + c)));
    }
    StoreStep(row.dz + c, count, dz);
  });
}

// A task is a block of the channels, so that each sum over the tokens runs in their order.
template <class T>
void Backward(const Call& call, const T* x) {
  const Problem problem(call);
  const Segments& sequences = problem.sequences;
  const int64_t channels = problem.channels, history = problem.taps - 1;
  const T *state = call["state"].As<T>(), *dy = call["dy"].As<T>();
  const T* dnew_state = call["dnew_state"].As<T>();
  T *dx = call["dx"].As<T>(), *dstate = call["dstate"].As<T>();
  float *dweight = call["dweight"].As<float>(), *dbias = call.Optional("dbias").As<float>();

  // Row `j` of `z` met tap `i` at token `j - i`, and may also be part of the new state.
  const auto row_of_z = [&](int64_t sequence, int64_t j, int64_t c) {
    const int64_t length = sequences.Length(sequence);
    const int64_t first_tap = std::max<int64_t>(j - length + 1, 0);
    const int64_t token = sequences.starts[sequence] + std::max<int64_t>(j - first_tap, 0);
    const T* dkept =
        j < length ? nullptr : dnew_state + (sequence * history + j - length) * channels + c;
    return RowOfZ<T>{problem.Row(state, x, sequence, j) + c,
                     dy + token * channels + c,
                     dkept,
                     problem.Row(dstate, dx, sequence, j) + c,
                     first_tap,
                     std::min(j, history)};
  };
  const int64_t share = 64 * CeilDiv(channels, 64 * call.threads.count);
  const int64_t least = 64 * ItemsPerChunk(64 * (call["x"].size / channels));
  const int64_t block = std::min(std::max(share, least), kMostBlockChannels);
  call.threads.ForChunks(channels, block, [&](int64_t first, int64_t end) {
    const int64_t width = end - first;
    const Taps taps{width, {problem.taps, width}, {problem.taps + 1, width}};
    for (int64_t tap = 0; tap < problem.taps; ++tap) {
      const float* weight = problem.weight + tap * channels + first;
      ForSteps(width, [&](int64_t c, int64_t count) {
        StoreStep(taps.weight[tap] + c, kStep, LoadStepAs<T>(weight + c, count));
      });
    }
    Fill(taps.sums, {problem.taps + 1, CeilDiv(width, kStep) * kStep}, sequences.Remainder());
    for (int64_t sequence = 0; sequence < sequences.Count(); ++sequence) {
      for (int64_t j = 0; j < sequences.Length(sequence) + history; ++j) {
        PullBack(problem, row_of_z(sequence, j, first), taps);
      }
    }
    for (int64_t tap = 0; tap < problem.taps; ++tap) {
      WriteSums<T>(taps.sums[tap], width, dweight + tap * channels + first);
    }
    if (dbias) WriteSums<T>(taps.sums[problem.taps], width, dbias + first);
  });
  problem.FillRemainders(call["dx"], call["dstate"]);
}

const Kernel kForward("causal_conv_forward", [](const Call& call) {
  WithData(call["x"], [&](auto* x) { Forward(call, x); });
});
const Kernel kBackward("causal_conv_backward", [](const Call& call) {
  WithData(call["x"], [&](auto* x) { Backward(call, x); });
});

}  // namespace
}  // namespace npujax
