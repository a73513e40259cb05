// thin.h for a quantized weight. Widening it to floats would take longer than reading it, so `left`
// is rounded to 16-bit integers instead, and the products are of integers.
//
// A lane of the weight holds 4 or 8 neighbouring values, and the same inputs of `left` share a
// scale. Where one is far larger than its neighbours, they lose digits. What the rounding left out
// is then multiplied too, as a further part of that row.
#include <array>

#include "npujax/_ops/matmul/cpu/thin.h"

namespace npujax {
namespace {

using Words = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedWords = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr int64_t kVectorBytes = sizeof(Vec);
constexpr int64_t kLoadedScales = kLanes == 4 ? 1 : 4;  // A vector spans no more groups than these.

// In each lane, the sum of the products of its two words.
INLINE Ints MultiplyWords(Words a, Words b) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
  const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return (Ints)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
#else
  return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#endif
}

// Which of a row's scales each lane of one of its vectors has.
struct ScalePlaces {
  Bits bytes;  // For a shuffle of those from the `first` on. 0x80 gives a zero.
  int64_t first;

  INLINE Vec Pick(const BFloat16* scales) const {
#if defined(__AVX2__)
    int64_t four;
    std::memcpy(&four, scales + first, sizeof four);
#endif
#if defined(__AVX512F__)
    return (Vec)_mm512_shuffle_epi8(_mm512_set1_epi64(four), (__m512i)bytes);
#elif defined(__AVX2__)
    return (Vec)_mm256_shuffle_epi8(_mm256_set1_epi64x(four), (__m256i)bytes);
#else
    return Splat(Widen(scales[first]));
#endif
  }
};

// The weight's rows, of which each may be read up to the end of its last vector. For the last few
// of the array that takes a copy.
class PaddedRows {
 public:
  explicit PaddedRows(const QuantizedMatrix& weight)
      : weight_(weight), row_bytes_(weight.RowBytes()), groups_(weight.Groups()) {
    const int64_t unsafe = std::max(CeilDiv(kVectorBytes, row_bytes_), CeilDiv(4, groups_));
    const int64_t copied = std::min(unsafe, weight.shape.rows);
    first_copied_ = weight.shape.rows - copied;
    values_.resize(copied * row_bytes_ + kVectorBytes);
    scales_.resize(copied * groups_ + kLoadedScales);
    std::copy_n(weight.values + first_copied_ * row_bytes_, copied * row_bytes_, values_.data());
    std::copy_n(weight.scales + first_copied_ * groups_, copied * groups_, scales_.data());
  }

  const int8_t* Values(int64_t row) const {
    if (row < first_copied_) return weight_.values + row * row_bytes_;
    return values_.data() + (row - first_copied_) * row_bytes_;
  }
  const BFloat16* Scales(int64_t row) const {
    if (row < first_copied_) return weight_.scales + row * groups_;
    return scales_.data() + (row - first_copied_) * groups_;
  }

 private:
  const QuantizedMatrix& weight_;
  int64_t row_bytes_, groups_, first_copied_;
  std::vector<int8_t> values_;
  std::vector<BFloat16> scales_;
};

template <int kBits>
class IntegerDots {
 public:
  explicit IntegerDots(const Gemm& product)
      : weight_(*product.right.quantized),
        first_row_(product.right.slice.offset / product.inner),
        vectors_(CeilDiv(product.inner, kInputs)),
        buffers_(BuffersOfThread()) {
    buffers_.places.resize(vectors_);
    buffers_.remainder.resize(vectors_);
    buffers_.rounded.clear();
    const int64_t group_size = product.right.quantized->group_size;
    const Ints input = Numbered(LaneNumbers()) * kPerLane;
    int64_t group = 0;
    for (int64_t v = 0; v < vectors_; ++v) {
      const auto lanes_from = [&](int64_t k) {
        return input >= static_cast<int32_t>(std::min(k - v * kInputs, kInputs));
      };
      while ((group + 1) * group_size <= v * kInputs) ++group;
      Bits bytes = Bits{} + 0x01008080;
      for (int64_t later = 1; later < kLoadedScales; ++later) {
        bytes += (Bits)lanes_from((group + later) * group_size) & 0x02020000;
      }
      buffers_.places[v] = {lanes_from(product.inner) ? Bits{} + 0x80808080 : bytes, group};
    }
  }

  // False if one of the values is not finite.
  bool AddRow(Slice left, int64_t inner) {
    std::vector<Inputs>& remainder = buffers_.remainder;
    Vec not_finite{}, smallest_squares{};
    for (int64_t v = 0; v < vectors_; ++v) {
      remainder[v] = ReadByLane(left, v * kInputs, inner);
      Vec smallest = Splat(kInfinity);
      for (const Vec values : remainder[v]) {
        not_finite += values * 0;
        smallest = values == 0 ? smallest : Min(smallest, Abs(values));
      }
      smallest_squares += smallest == kInfinity ? Vec{} : smallest * smallest;
    }
    if (Sum(not_finite) != 0) return false;
    // The large inputs may meet weights of zero, so the error is held against the small ones.
    const float error = left.array.dtype == Dtype::kFloat32 ? 0x1p-20f : 0x1p-10f;
    const float allowed = error * error * kPerLane * Sum(smallest_squares);
    float lost = AddPart(remainder);
    while (lost > allowed) lost = AddPart(remainder);
    first_parts_.push_back(Rows());
    return true;
  }

  int64_t Rows() const { return static_cast<int64_t>(buffers_.rounded.size()) / vectors_; }
  int64_t FirstPart(int64_t row) const { return first_parts_[row]; }

  template <int64_t kRows, int64_t kColumns>
  INLINE void AddProducts(int64_t row, const int64_t* columns, Vec (&sums)[kRows][kColumns]) const {
    const int8_t* values[kColumns];
    const BFloat16* scales[kColumns];
    UNROLL for (int64_t c = 0; c < kColumns; ++c) {
      values[c] = weight_.Values(first_row_ + columns[c]);
      scales[c] = weight_.Scales(first_row_ + columns[c]);
      thin::FetchAhead(scales[c], 512);
    }
    const Rounded* left = &buffers_.rounded[row * vectors_];
    const ScalePlaces* places = buffers_.places.data();
    for (int64_t v = 0; v < vectors_; ++v) {
      UNROLL for (int64_t c = 0; c < kColumns; ++c) {
        const auto packed = (UnsignedWords)ReadLanes<Vec>(values[c] + v * kVectorBytes, kLanes);
        thin::FetchAhead(values[c] + v * kVectorBytes);
        const Vec scale = places[v].Pick(scales[c]);
        Words fields[kFields];
        UNROLL for (int f = 0; f < kFields; ++f) {
          fields[f] = (Words)(packed << (16 - kBits * (f + 1))) >> (16 - kBits);
        }
        UNROLL for (int64_t r = 0; r < kRows; ++r) {
          const Rounded& own = left[r * vectors_ + v];
          Ints dots{};
          UNROLL for (int f = 0; f < kFields; ++f) dots += MultiplyWords(fields[f], own.fields[f]);
          const Vec terms = __builtin_convertvector(dots, Vec) * own.scale;
          sums[r][c] = MultiplyAdd(terms, scale, sums[r][c]);
        }
      }
    }
  }

 private:
  // A word of the weight holds `kFields` values, a lane two words, and a vector `kInputs` values.
  static constexpr int kFields = 16 / kBits, kPerLane = 2 * kFields;
  static constexpr int64_t kInputs = kPerLane * kLanes;

  // The inputs that meet one vector of the weight. Entry `i` has those that are `i`th in a lane.
  using Inputs = std::array<Vec, kPerLane>;

  struct Rounded {
    Words fields[kFields];  // Those that meet the same field of each word.
    Vec scale;
  };

  struct Buffers {
    std::vector<ScalePlaces> places;
    std::vector<Inputs> remainder;
    std::vector<Rounded> rounded;  // `vectors_` for each part of a row.
  };

  // They are kept for the next call, since allocating them would take a tenth of a small product.
  static Buffers& BuffersOfThread() {
    thread_local Buffers buffers;
    return buffers;
  }

  static Inputs ReadByLane(Slice left, int64_t first, int64_t end) {
    Inputs inputs{};
    UNROLL for (int64_t i = 0; i < kPerLane; ++i) {
      const int64_t k = first + i * kLanes;
      if (k < end) inputs[i] = Load(left.array, left.offset + k, std::min(kLanes, end - k));
    }
    UNROLL for (int round = 1; round < kPerLane; round *= 2) {
      const Inputs before = inputs;
      UNROLL for (int64_t i = 0; i < kFields; ++i) {
        inputs[i] = EveryOther<0>(before[2 * i], before[2 * i + 1]);
        inputs[kFields + i] = EveryOther<1>(before[2 * i], before[2 * i + 1]);
      }
    }
    return inputs;
  }

  // Leaves in `inputs` what the rounding lost. A scale is a power of two, so that this is exact.
  static Rounded TakeRounded(Inputs& inputs) {
    Vec largest = Splat(0x1p-112f);  // So that the scale is not subnormal.
    for (const Vec values : inputs) largest = Max(largest, Abs(values));
    const Bits power = ((Bits)largest & 0x7f800000) - (14 << 23);
    const Vec scale = (Vec)power, inverse = (Vec)((254U << 23) - power);
    const auto take = [&](Vec& values) {
      const Vec clamped = Max(Min(values * inverse, Splat(32767)), Splat(-32767));
      const Vec shifted = clamped + 0x1.8p23f;  // Its last bits are the nearest integer.
      values -= (shifted - 0x1.8p23f) * scale;
      return (Bits)shifted & 0xffff;
    };
    Rounded rounded{{}, scale};
    UNROLL for (int f = 0; f < kFields; ++f) {
      rounded.fields[f] = (Words)(take(inputs[f]) | take(inputs[kFields + f]) << 16);
    }
    return rounded;
  }

  // Returns the sum of the squares of what remains.
  float AddPart(std::vector<Inputs>& remainder) {
    Vec squares{};
    for (Inputs& inputs : remainder) {
      buffers_.rounded.push_back(TakeRounded(inputs));
      for (const Vec values : inputs) squares += values * values;
    }
    return Sum(squares);
  }

  PaddedRows weight_;
  int64_t first_row_, vectors_;
  Buffers& buffers_;
  std::vector<int64_t> first_parts_{0};
};

template <int kBits>
bool MultiplyIntegers(const Threads& threads, const Gemm& product) {
  IntegerDots<kBits> dots(product);
  for (int64_t row = 0; row < product.shape.rows; ++row) {
    if (!dots.AddRow(product.left.slice.From(row, 0), product.inner)) return false;
  }
  thin::Multiply(threads, product, dots, product.right.quantized->RowBytes());
  return true;
}

}  // namespace

bool MultiplyThinQuantized(const Threads& threads, const Gemm& product) {
  const bool has_nibbles = product.right.quantized->bits == 4;
  return has_nibbles ? MultiplyIntegers<4>(threads, product)
                     : MultiplyIntegers<8>(threads, product);
}

}  // namespace npujax
