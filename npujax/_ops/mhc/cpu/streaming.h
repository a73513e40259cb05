// Stores that go straight to memory. An ordinary store first reads the line that it overwrites,
// which for a result too large to stay in the caches is a third of all the traffic.
#pragma once

#include "npujax/_cpu/vector.h"

namespace npujax {

inline bool IsAligned(const Array& array) {
  return reinterpret_cast<uintptr_t>(array.data) % 64 == 0;
}

#if defined(__AVX512F__)

// Whether to stream `result`, whose rows have `width` values. They must be whole cache lines.
inline bool SuitsStreaming(const Array& result, int64_t width) {
  const int64_t value_bytes = result.dtype == Dtype::kFloat32 ? 4 : 2;
  const bool whole_lines = IsAligned(result) && width * value_bytes % 64 == 0;
  return IsAmdWithBFloat16() && whole_lines && result.size * value_bytes >= 1 << 24;
}

// Other threads see these once `ForChunks` has counted the chunk, as that is a locked instruction.
INLINE void Stream(float* to, Vec a) { _mm512_stream_ps(to, a); }
INLINE void Stream(BFloat16* to, Vec a) {
  __m256i rounded;  // `ToBFloat16(a)`, in an instruction that this library's flags do not enable.
  asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(a));
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), rounded);
}
INLINE void Stream(Float16* to, Vec a) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)ToFloat16(a));
}

#else

constexpr bool SuitsStreaming(const Array&, int64_t) { return false; }
template <class T>
INLINE void Stream(T* to, Vec a) {
  Store(to, kLanes, a);
}

#endif

}  // namespace npujax
