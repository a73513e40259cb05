// What a kernel is given, whether XLA calls it or Python does.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>
#include <vector>

#include "npujax/_cpu/threads.h"

namespace npujax {

// `native.py` repeats this order, and the fields of `Array` and `Number`.
enum class Dtype : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kInt32,
  kInt64,
  kBool,
  kInt8,
  kUInt8,
  kFloat8E4M3,
  kFloat8E5M2
};

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Whether values of `dtype` may be read as `T`.
template <class T>
constexpr bool Holds(Dtype dtype) {
  if (std::is_same_v<T, float>) return dtype == Dtype::kFloat32;
  if (std::is_same_v<T, BFloat16>) return dtype == Dtype::kBFloat16;
  if (std::is_same_v<T, Float16>) return dtype == Dtype::kFloat16;
  if (std::is_same_v<T, int32_t> || std::is_same_v<T, uint32_t>) return dtype == Dtype::kInt32;
  if (std::is_same_v<T, int64_t>) return dtype == Dtype::kInt64;
  if (std::is_same_v<T, int8_t>) return dtype == Dtype::kInt8;
  if (std::is_same_v<T, uint8_t>) return dtype == Dtype::kUInt8 || dtype == Dtype::kBool;
  return false;
}

// Throws, for an array whose dtype is not one that its kernel reads.
[[noreturn]] __attribute__((cold)) void RefuseDtype(const char* name, Dtype dtype);

// The values are contiguous, in row-major order. An absent array has no `data`.
struct Array {
  const char* name = "";
  void* data = nullptr;
  int64_t size = 0;
  Dtype dtype = Dtype::kFloat32;

  template <class T>
  T* As() const {
    if (data && !Holds<std::remove_const_t<T>>(dtype)) RefuseDtype(name, dtype);
    return static_cast<T*>(data);
  }
};

struct Number {
  const char* name;
  double value;
};

// The names are those in the family's `passes.py`, which has checked the sizes. No array is
// empty. An updated array `a` has a result `new_a`, which may be the same memory.
struct Call {
  std::vector<Array> arrays;  // The inputs, the results, and then those that are absent.
  std::vector<Number> numbers;
  Threads threads;

  // Each of these throws for a name that `passes.py` did not give.
  Array operator[](std::string_view name) const;
  Array Optional(std::string_view name) const;  // For an array that may be None there.
  double Value(std::string_view name) const;
  int64_t Size(std::string_view name) const { return static_cast<int64_t>(Value(name)); }
};

// Whether this is an AMD CPU with AVX-512's bfloat16 dot product. Some forms of the kernels are
// left to that kind, on which they were measured.
bool IsAmdWithBFloat16();

// Whether this CPU has AVX-512's dot product of bytes.
bool HasVnni();

// A global one of these makes `run` callable by `name`.
struct Kernel {
  Kernel(std::string_view name, void (*run)(const Call&)) noexcept;
};

}  // namespace npujax
