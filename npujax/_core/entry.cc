// A library's exported functions, which `native.py` loads. Compiled for the baseline CPU.
#include <map>
#include <stdexcept>
#include <string>
#include <system_error>

#include "npujax/_core/call.h"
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
  throw std::invalid_argument("an array has an unsupported dtype");
}

// `names` holds one for each input, result and number, in that order, each ending in a NUL.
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
  const auto add = [&](const ffi::AnyBuffer& buffer) {
    const auto size = static_cast<int64_t>(buffer.element_count());
    call.arrays.push_back(
        {next_name(), buffer.untyped_data(), size, DtypeOf(buffer.element_type())});
  };
  for (size_t i = 0; i < inputs.size(); ++i) add(*inputs.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) add(**results.get<ffi::AnyBuffer>(i));
  for (const double value : numbers) call.numbers.push_back({next_name(), value});
  Kernels().at(kernel)(call);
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

Array Call::operator[](std::string_view name) const {
  for (const Array& array : arrays) {
    if (array.name == name) return array;
  }
  return {};
}

double Call::Value(std::string_view name) const {
  for (const Number& number : numbers) {
    if (number.name == name) return number.value;
  }
  throw std::invalid_argument("no number is named " + std::string(name));
}

EXPORT XLA_FFI_Error* npujax_run_for_xla(XLA_FFI_CallFrame* frame) { return kHandler(frame); }

// Runs a kernel on memory that XLA does not own. Returns whether it succeeded.
EXPORT bool npujax_run_on_host(const char* kernel, const Array* arrays, int array_count,
                               const Number* numbers, int number_count, int threads) try {
  const Call call{
      {arrays, arrays + array_count}, {numbers, numbers + number_count}, {threads, StartThread}};
  Kernels().at(kernel)(call);
  return true;
} catch (const std::exception&) {
  return false;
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

EXPORT bool npujax_is_amd_with_bfloat16() { return IsAmdWithBFloat16(); }

}  // namespace npujax
