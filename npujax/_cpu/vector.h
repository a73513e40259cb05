// Vectors of float32 as wide as the instruction set allows, read from and written to any dtype.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "npujax/_cpu/call.h"

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// The lanes of `a` and then `b` that have these constant numbers.
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

namespace npujax {

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

// A C-style cast between two of these of one size keeps the bits.
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

using LaneNumbers = std::make_integer_sequence<int, kLanes>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

INLINE Vec Splat(float value) { return value - Vec{}; }
INLINE Vec Abs(Vec a) { return (Vec)((Bits)a & 0x7fffffff); }
// Both give `b` where either is NaN.
INLINE Vec Max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec Min(Vec a, Vec b) { return a < b ? a : b; }

// `a * b + c`, rounded alike wherever it is inlined. Left to itself, a compiler may fuse the two
// operations in one place and not in another.
INLINE Vec MultiplyAdd(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

#if defined(__AVX512F__)
// Dot products within each lane, added to `sum`. They are in assembly, so that the library is not
// built for their extensions. The first is of two bfloat16, where `IsAmdWithBFloat16()`. The second
// is of four bytes, where `HasVnni()`, and its `sum` holds the bits of int32.
INLINE Vec AddProductsOfPairs(Vec a, Vec b, Vec sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
INLINE Vec AddProductsOfQuads(Vec signed_bytes, Vec unsigned_bytes, Vec sum) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
}
#endif

template <int... kLane>
INLINE Ints Numbered(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

// The first `count` lanes of `a`, and `rest` in the others.
INLINE Vec FirstLanes(Vec a, int64_t count, float rest) {
  if (count == kLanes) return a;
  return Numbered(LaneNumbers()) < static_cast<int32_t>(count) ? a : Splat(rest);
}

// exp(a) for a up to 88, within a unit in the last place. With a = k ln 2 + r, it is 2^k exp(r).
INLINE Vec Exp(Vec a) {
  const Vec shifted = a * 1.44269504f + 0x1.8p23f;  // Its last bits are k, rounded to nearest.
  const Vec k = shifted - 0x1.8p23f;
  const Vec r = (a - k * 0.693359375f) + k * 2.12194440e-4f;  // ln 2 in two parts, the first exact.
  const Vec tail = ((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24;
  const Vec series = (((tail * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(a, Splat(-87.4f), _CMP_NLT_UQ), series, k);
#else
  const Vec power = (Vec)(((Bits)shifted << 23) + (127 << 23));
  return a < -87.4f ? Vec{} : series * power;
#endif
}

// Near 0 the quotient would lose digits, so there it is the Taylor series.
INLINE Vec Tanh(Vec a) {
  const Vec square = a * a, small = Exp(-2 * Abs(a));
  const Vec tail = (square * (-1382.f / 155925) + 62.f / 2835) * square - 17.f / 315;
  const Vec series = a + a * square * ((tail * square + 2.f / 15) * square - 1.f / 3);
  const Vec size = (1 - small) / (1 + small);
  return Abs(a) < 0.375f ? series : a < 0 ? -size : size;
}

// What the compilers' generic vectors lack, or compile badly. The AVX-512 forms have a full mask
// because GCC 12 warns falsely about those that have none.
#if defined(__AVX512F__)
INLINE Vec Sqrt(Vec a) { return _mm512_maskz_sqrt_ps(0xffff, a); }
INLINE Vec FromFloat16(Halves a) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)a); }
INLINE Halves ToFloat16(Vec a) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, a, 0); }
#elif defined(__AVX2__)
INLINE Vec Sqrt(Vec a) { return _mm256_sqrt_ps(a); }
INLINE Bits Extend(Halves a) { return (Bits)_mm256_cvtepu16_epi32((__m128i)a); }
INLINE Halves Truncate(Bits a) {
  const __m128i high = _mm256_extracti128_si256((__m256i)a, 1);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)a), high);
}
INLINE Vec FromFloat16(Halves a) { return _mm256_cvtph_ps((__m128i)a); }
INLINE Halves ToFloat16(Vec a) { return (Halves)_mm256_cvtps_ph(a, 0); }
#elif defined(__aarch64__)
INLINE Vec Sqrt(Vec a) { return (Vec)vsqrtq_f32((float32x4_t)a); }
INLINE Bits Extend(Halves a) { return __builtin_convertvector(a, Bits); }
INLINE Halves Truncate(Bits a) { return __builtin_convertvector(a, Halves); }
INLINE Vec FromFloat16(Halves a) { return (Vec)vcvt_f32_f16((float16x4_t)a); }
INLINE Halves ToFloat16(Vec a) { return (Halves)vcvt_f16_f32((float32x4_t)a); }
#else
INLINE Vec Sqrt(Vec a) { return _mm_sqrt_ps(a); }
INLINE Bits Extend(Halves a) { return __builtin_convertvector(a, Bits); }
INLINE Halves Truncate(Bits a) { return __builtin_convertvector(a, Halves); }
// float16's exponent has a bias of 15 where float32's has 127, and its mantissa 13 bits fewer. Its
// subnormals count units of 2^-24, which is also the spacing of float32 between 0.5 and 1.
INLINE Vec FromFloat16(Halves a) {
  const Bits sign = (Extend(a) & 0x8000) << 16, size = Extend(a) & 0x7fff;
  const Bits subnormal = (Bits)((Vec)((Bits)Splat(0.5f) + size) - 0.5f);
  const Bits normal = (size << 13) + (112 << 23), not_finite = (size << 13) | 0x7f800000;
  return (Vec)(sign | (size < 0x400 ? subnormal : size < 0x7c00 ? normal : not_finite));
}
INLINE Halves ToFloat16(Vec a) {
  const Bits sign = ((Bits)a >> 16) & 0x8000, size = (Bits)Abs(a);
  const Bits subnormal = (Bits)(Abs(a) + 0.5f) - (Bits)Splat(0.5f);
  const Bits normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const Bits not_finite = a == a ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  return Truncate(sign | (Abs(a) < 0x1p-14f ? subnormal : Abs(a) < 0x1p16f ? normal : not_finite));
}
#endif

// bfloat16 in the high half of each lane, rounded to even. A NaN could round to anything, so it is
// replaced by the one with every bit set.
#if defined(__AVX512F__)
INLINE Bits RoundHighHalf(Vec a) {
  const __mmask16 is_odd = _mm512_test_epi32_mask((__m512i)a, _mm512_set1_epi32(0x10000));
  const __m512i half =
      _mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
  const __mmask16 is_number = _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q);
  return (Bits)_mm512_mask_add_epi32(_mm512_set1_epi32(-1), is_number, (__m512i)a, half);
}
// One permutation of 16-bit words does the work of a conversion and a shift.
INLINE Vec FromBFloat16(Halves a) {
  const __m512i to_high_halves = (__m512i)(Numbered(LaneNumbers()) << 16);
  return (Vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, to_high_halves,
                                             _mm512_castsi256_si512((__m256i)a));
}
INLINE Halves ToBFloat16(Vec a) {
  const __m512i high_halves = (__m512i)(Numbered(LaneNumbers()) * 0x40004 + 0x30001);
  const __m512i packed =
      _mm512_maskz_permutexvar_epi16(~0U, high_halves, (__m512i)RoundHighHalf(a));
  Halves first;
  std::memcpy(&first, &packed, sizeof first);
  return first;
}
#else
INLINE Bits RoundHighHalf(Vec a) {
  return ((Bits)a + 0x7fff + (((Bits)a >> 16) & 1)) | (Bits)(a != a);
}
INLINE Vec FromBFloat16(Halves a) { return (Vec)(Extend(a) << 16); }
INLINE Halves ToBFloat16(Vec a) { return Truncate(RoundHighHalf(a) >> 16); }
#endif

// The first `count` lanes from memory, and zeros after them. No other byte is touched.
template <class Vector>
INLINE Vector ReadLanes(const void* from, int64_t count) {
  Vector lanes{};
  if (count == kLanes) {
    std::memcpy(&lanes, from, sizeof lanes);
    return lanes;
  }
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)  // It does not see masked accesses.
  if constexpr (sizeof lanes == 64) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
  if constexpr (sizeof lanes == 32) return (Vector)_mm256_maskz_loadu_epi16((1 << count) - 1, from);
#endif
  std::memcpy(&lanes, from, count * (sizeof lanes / kLanes));
  return lanes;
}

template <class Vector>
INLINE void WriteLanes(void* to, int64_t count, Vector lanes) {
  if (count == kLanes) {
    std::memcpy(to, &lanes, sizeof lanes);
    return;
  }
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof lanes == 64) _mm512_mask_storeu_ps(to, (1 << count) - 1, lanes);
  if constexpr (sizeof lanes == 32) _mm256_mask_storeu_epi16(to, (1 << count) - 1, (__m256i)lanes);
#else
  std::memcpy(to, &lanes, count * (sizeof lanes / kLanes));
#endif
}

INLINE Vec Load(const float* from, int64_t count) { return ReadLanes<Vec>(from, count); }
INLINE Vec Load(const BFloat16* from, int64_t count) {
  return FromBFloat16(ReadLanes<Halves>(from, count));
}
INLINE Vec Load(const Float16* from, int64_t count) {
  return FromFloat16(ReadLanes<Halves>(from, count));
}

INLINE Ints LoadIntegers(const int8_t* from, int64_t count) {
  Bytes bytes{};
  count == kLanes ? std::memcpy(&bytes, from, kLanes) : std::memcpy(&bytes, from, count);
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)bytes);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#else
  return __builtin_convertvector(bytes, Ints);
#endif
}
INLINE Vec Load(const int8_t* from, int64_t count) {
  return __builtin_convertvector(LoadIntegers(from, count), Vec);
}

// The lowest byte of each lane.
INLINE void StoreLowBytes(int8_t* to, int64_t count, Ints a) {
#if defined(__AVX512F__)
  const Bytes bytes = (Bytes)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)a);
#elif defined(__AVX2__)
  const __m128i halves = (__m128i)Truncate((Bits)a & 0xff);
  const Bytes bytes = (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
#else
  const Bytes bytes = __builtin_convertvector(a, Bytes);
#endif
  std::memcpy(to, &bytes, count);
}

// The lowest byte of each lane of both, in turn.
INLINE void StoreLowBytes(int8_t* to, Bits even, Bits odd) {
  const Bits both = (even & 0xff) | (odd & 0xff) << 8;
#if defined(__AVX512F__)
  const Halves bytes = __builtin_convertvector(both, Halves);
#else
  const Halves bytes = Truncate(both);
#endif
  std::memcpy(to, &bytes, sizeof(bytes));
}

// Each returns `a` as it was stored, after the rounding.
INLINE Vec Store(float* to, int64_t count, Vec a) {
  WriteLanes(to, count, a);
  return a;
}
INLINE Vec Store(BFloat16* to, int64_t count, Vec a) {
  WriteLanes(to, count, ToBFloat16(a));
  return FromBFloat16(ToBFloat16(a));
}
INLINE Vec Store(Float16* to, int64_t count, Vec a) {
  WriteLanes(to, count, ToFloat16(a));
  return FromFloat16(ToFloat16(a));
}

// Starts bringing the line at `address` to the second-level cache.
INLINE void Prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // Otherwise GCC drops the calls of a function that only prefetches.
}

// Returns `f(data)`, with the data of an array of floats as a pointer to its own type.
template <class F>
INLINE auto WithData(const Array& array, F f) {
  if (array.dtype == Dtype::kFloat32) return f(static_cast<float*>(array.data));
  if (array.dtype == Dtype::kBFloat16) return f(static_cast<BFloat16*>(array.data));
  if (array.dtype != Dtype::kFloat16) RefuseDtype(array.name, array.dtype);
  return f(static_cast<Float16*>(array.data));
}

// These branch on the dtype at each call, for kernels whose arrays may each have another one.
INLINE Vec Load(const Array& array, int64_t i, int64_t count) {
  return WithData(array, [=](auto* data) { return Load(data + i, count); });
}
INLINE Vec Store(const Array& array, int64_t i, int64_t count, Vec a) {
  return WithData(array, [=](auto* data) { return Store(data + i, count, a); });
}

// An array whose dtype is known, and needs no such branch.
template <class T>
struct ArrayOf : Array {
  explicit ArrayOf(const Array& array) : Array(array) { As<T>(); }  // It throws for another dtype.
};

template <class T>
INLINE Vec Load(const ArrayOf<T>& array, int64_t i, int64_t count) {
  return Load(static_cast<T*>(array.data) + i, count);
}
template <class T>
INLINE Vec Store(const ArrayOf<T>& array, int64_t i, int64_t count, Vec a) {
  return Store(static_cast<T*>(array.data) + i, count, a);
}

// `2 * kLanes` values of a bfloat16 array. Split this way, none has to change lanes.
struct Pairs {
  Vec even, odd;
};

INLINE Pairs LoadPairs(const BFloat16* from) {
  const Bits both = (Bits)ReadLanes<Vec>(from, kLanes);
  return {(Vec)(both << 16), (Vec)(both & 0xffff0000)};
}
INLINE Pairs LoadPairs(const Array& array, int64_t i) {
  return LoadPairs(static_cast<BFloat16*>(array.data) + i);
}
INLINE void StorePairs(BFloat16* to, Pairs a) {
  const Bits both = (RoundHighHalf(a.even) >> 16) | (RoundHighHalf(a.odd) & 0xffff0000);
  WriteLanes(to, kLanes, (Vec)both);
}
INLINE void StorePairs(const Array& array, int64_t i, Pairs a) {
  StorePairs(static_cast<BFloat16*>(array.data) + i, a);
}

// Two vectors of values. Those of bfloat16 are the even ones and the odd ones, which is cheaper,
// and any others the first half and the second.
template <class T>
INLINE Pairs LoadTwo(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16>) return LoadPairs(from);
  return {Load(from, kLanes), Load(from + kLanes, kLanes)};
}

// Calls `f(i, count)` for each vector of [begin, end). `count` is `kLanes` for all but the last.
template <class F>
__attribute__((flatten)) inline void ForVectors(int64_t begin, int64_t end, F f) {
  for (; begin + kLanes <= end; begin += kLanes) f(begin, kLanes);
  if (begin < end) f(begin, end - begin);
}

// Calls `f` with the smaller of `count` and `kMost`, as a constant that can size a tile.
template <int64_t kMost, class F>
INLINE void WithCount(int64_t count, F f) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithCount<kMost - 1>(count, f);
  }
  f(std::integral_constant<int64_t, kMost>());
}

// The sum of the lanes, by halves.
INLINE float Sum(Vec a) {
  using Four = float __attribute__((vector_size(16)));
#if defined(__AVX512F__)
  const __m256 eight = _mm512_extractf32x8_ps(a, 0) + _mm512_extractf32x8_ps(a, 1);
#else
  const Vec eight = a;
#endif
#if defined(__AVX2__)
  const Four four = _mm256_extractf128_ps(eight, 0) + _mm256_extractf128_ps(eight, 1);
#else
  const Four four = eight;
#endif
  const Four two = four + Four{four[2], four[3], four[2], four[3]};
  return two[0] + two[1];
}

// The even lanes of `a` and then of `b`, or from a `kFirst` of 1 the odd ones.
template <int kFirst, int... kLane>
INLINE Vec EveryOther(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return SHUFFLE(a, b, (kFirst + 2 * kLane)...);
}
template <int kFirst>
INLINE Vec EveryOther(Vec a, Vec b) {
  return EveryOther<kFirst>(a, b, LaneNumbers());
}

// Lane `i` of the result is the sum of the lanes of `vectors[i]`. `kCount` is a power of two, up to
// `kLanes`. That takes far fewer instructions than a `Sum` of each.
template <int64_t kCount>
INLINE Vec Sums(Vec (&vectors)[kCount]) {
  const auto fold = [](Vec a, Vec b) { return EveryOther<0>(a, b) + EveryOther<1>(a, b); };
  UNROLL for (int64_t count = kCount / 2; count > 0; count /= 2) {
    UNROLL for (int64_t i = 0; i < count; ++i) {
      vectors[i] = fold(vectors[2 * i], vectors[2 * i + 1]);
    }
  }
  UNROLL for (int64_t lanes = kCount; lanes < kLanes; lanes *= 2) {
    vectors[0] = fold(vectors[0], vectors[0]);
  }
  return vectors[0];
}

// The sum of `(scale * value)^2`. Four sums run side by side, as an addition waits on the last.
template <class T>
float SumOfSquares(const T* values, int64_t size, float scale = 1) {
  const auto square = [=](int64_t i, int64_t count) {
    const Vec value = scale * Load(values + i, count);
    return value * value;
  };
  Vec a{}, b{}, c{}, d{};
  int64_t begin = 0;
  for (; begin + 4 * kLanes <= size; begin += 4 * kLanes) {
    a += square(begin, kLanes);
    b += square(begin + kLanes, kLanes);
    c += square(begin + 2 * kLanes, kLanes);
    d += square(begin + 3 * kLanes, kLanes);
  }
  ForVectors(begin, size, [&](int64_t i, int64_t count) { a += square(i, count); });
  return Sum((a + b) + (c + d));
}

}  // namespace npujax
