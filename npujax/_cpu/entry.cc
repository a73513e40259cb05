// A library's exported functions, which `native.py` loads. Compiled for the baseline CPU.
#include <array>
#include <cstdio>
#include <map>
#include <new>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>

#include "npujax/_cpu/call.h"
#include "xla/ffi/api/ffi.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace npujax {
namespace {

namespace ffi = xla::ffi;

auto& Kernels() {
  static std::map<std::string_view, void (*)(const Call&)> kernels;
  return kernels;
}

Dtype DtypeOf(ffi::DataType type) {
  if (type == ffi::F32) return Dtype::kFloat32;
  if (type == ffi::BF16) return Dtype::kBFloat16;
  if (type == ffi::F16) return Dtype::kFloat16;
  if (type == ffi::S32) return Dtype::kInt32;
  if (type == ffi::S64) return Dtype::kInt64;
  if (type == ffi::PRED) return Dtype::kBool;
  if (type == ffi::S8) return Dtype::kInt8;
  if (type == ffi::U8) return Dtype::kUInt8;
  if (type == ffi::F8E4M3FN) return Dtype::kFloat8E4M3;
  if (type == ffi::F8E5M2) return Dtype::kFloat8E5M2;
  throw std::invalid_argument("an array has an unsupported dtype");
}

void Run(std::string_view name, const Call& call) {
  const auto kernel = Kernels().find(name);
  if (kernel == Kernels().end()) throw std::invalid_argument("no kernel has that name");
  kernel->second(call);
}

// `names` holds one for each input, result, number and absent array, in that order. Each name ends
// in a NUL.
ffi::Error RunForXla(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets results,
                     std::string_view kernel, std::string_view names,
                     ffi::Span<const double> numbers) try {
  const auto next_name = [&] {
    const char* name = names.data();
    names.remove_prefix(names.find('\0') + 1);
    return name;
  };
  const int64_t thread_count = std::max<int64_t>(pool.num_threads(), 1);
  Call call{{}, {}, {thread_count, [&](auto task) { pool.Schedule(std::move(task)); }}};
  call.arrays.reserve(16);
  call.numbers.reserve(numbers.size());
  const auto add = [&](const ffi::AnyBuffer& buffer) {
    const auto size = static_cast<int64_t>(buffer.element_count());
    call.arrays.push_back(
        {next_name(), buffer.untyped_data(), size, DtypeOf(buffer.element_type())});
  };
  for (size_t i = 0; i < inputs.size(); ++i) add(*inputs.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) add(**results.get<ffi::AnyBuffer>(i));
  for (const double value : numbers) call.numbers.push_back({next_name(), value});
  while (!names.empty()) call.arrays.push_back({next_name()});
  Run(kernel, call);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal("npujax's " + std::string(kernel) + " failed: " + error.what());
}

XLA_FFI_DEFINE_HANDLER(kHandler, RunForXla,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("kernel")
                           .Attr<std::string_view>("names")
                           .Attr<ffi::Span<const double>>("numbers"));

void StartThread(std::function<void()> task) {
  try {
    std::thread(std::move(task)).detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the caller does its share.
  }
}

}  // namespace

Kernel::Kernel(std::string_view name, void (*run)(const Call&)) noexcept { Kernels()[name] = run; }

void RefuseDtype(const char* name, Dtype dtype) {
  constexpr std::array kNames{"float32", "bfloat16", "float16", "int32",         "int64",
                              "bool",    "int8",     "uint8",   "float8_e4m3fn", "float8_e5m2"};
  throw std::invalid_argument(std::string(name) + " must not have dtype " +
                              kNames.at(static_cast<size_t>(dtype)));
}

Array Call::operator[](std::string_view name) const {
  const Array array = Optional(name);
  if (!array.data) throw std::invalid_argument(std::string(name) + " must not be None");
  return array;
}

Array Call::Optional(std::string_view name) const {
  for (const Array& array : arrays) {
    if (array.name == name) return array;
  }
  throw std::invalid_argument("no array is named " + std::string(name));
}

double Call::Value(std::string_view name) const {
  for (const Number& number : numbers) {
    if (number.name == name) return number.value;
  }
  throw std::invalid_argument("no number is named " + std::string(name));
}

EXPORT XLA_FFI_Error* npujax_run_for_xla(XLA_FFI_CallFrame* frame) { return kHandler(frame); }

enum Status : uint8_t { kDone, kOutOfMemory, kFailed };  // `native.py` repeats this order.

// Runs a kernel on memory that XLA does not own. If it fails, `message` says why.
EXPORT int npujax_run_on_host(const char* kernel, const Array* arrays, int array_count,
                              const Number* numbers, int number_count, int threads, char* message,
                              int message_size) try {
  const Call call{
      {arrays, arrays + array_count}, {numbers, numbers + number_count}, {threads, StartThread}};
  Run(kernel, call);
  return kDone;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
} catch (const std::exception& error) {
  std::snprintf(message, message_size, "%s", error.what());
  return kFailed;
}

// The instruction sets that this CPU and its operating system support, from the narrowest.
EXPORT const char* npujax_instruction_sets() {
#if defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2) return avx512 ? "baseline avx2 avx512" : "baseline avx2";
#endif
  return "baseline";
}

// Whether it has AVX-512's bfloat16 dot product, which XLA's matrix products can use.
EXPORT bool npujax_multiplies_bfloat16() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool IsAmdWithBFloat16() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") && npujax_multiplies_bfloat16();
#else
  return false;
#endif
}

bool HasVnni() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

EXPORT bool npujax_has_vnni() { return HasVnni(); }

EXPORT bool npujax_is_amd_with_bfloat16() { return IsAmdWithBFloat16(); }

}  // namespace npujax
