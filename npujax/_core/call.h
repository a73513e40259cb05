// What a kernel is given, whether XLA calls it or Python does.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "npujax/_core/threads.h"

namespace npujax {

// `native.py` repeats this order, and the fields of `Array` and `Number`.
enum class Dtype : uint8_t { kFloat32, kBFloat16, kFloat16, kInt32, kInt64, kBool };

// The values are contiguous, in row-major order. An array that was not given has no `data`.
struct Array {
  const char* name = "";
  void* data = nullptr;
  int64_t size = 0;
  Dtype dtype = Dtype::kFloat32;

  template <class T>
  T* As() const {
    return static_cast<T*>(data);
  }
};

struct Number {
  const char* name;
  double value;
};

// The names are those in the family's `passes.py`, which has checked the sizes and dtypes. No
// array is empty. An updated array `a` has a result `new_a`, which may be the same memory.
struct Call {
  std::vector<Array> arrays;  // The inputs, then the results.
  std::vector<Number> numbers;
  Threads threads;

  Array operator[](std::string_view name) const;
  double Value(std::string_view name) const;
  int64_t Size(std::string_view name) const { return static_cast<int64_t>(Value(name)); }
};

// Whether this is an AMD CPU with AVX-512's bfloat16 dot product. Some forms of the kernels are
// left to that kind, on which they were measured.
bool IsAmdWithBFloat16();

// A global one of these makes `run` callable by `name`.
struct Kernel {
  Kernel(std::string_view name, void (*run)(const Call&)) noexcept;
};

}  // namespace npujax
