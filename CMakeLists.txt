# Builds the CPU kernels: one library for each instruction set. pip runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.24)
project(npujax LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)  # For clang-tidy.
set(CMAKE_CXX_FLAGS_RELEASE -O2)  # The kernels are vectorized by hand, and -O3 only compiles longer.
add_compile_options(-Wall -Wextra -fno-math-errno -ffp-contract=fast)
include_directories(.)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
  OUTPUT_VARIABLE XLA_HEADERS OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# These need no instruction set, and XLA's headers are slow to compile, so they are compiled once.
add_library(entry OBJECT npujax/_cpu/entry.cc npujax/_cpu/threads.cc)
target_include_directories(entry SYSTEM PRIVATE ${XLA_HEADERS})

# The libraries are separate because a linker merges the copies of an inline function, and the one
# that it keeps could hold instructions that the CPU lacks.
file(GLOB KERNELS CONFIGURE_DEPENDS npujax/_cpu/gemm.cc npujax/_cpu/matrix.cc
  npujax/_cpu/quantized_matrix.cc npujax/_ops/*/cpu.cc npujax/_ops/*/cpu/*.cc)
# clang-tidy cannot read GCC's precompiled headers, and checks each instruction set on this file.
set_source_files_properties(npujax/_cpu/matrix.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
function(add_kernels instruction_set)
  set(library kernels_${instruction_set})
  add_library(${library} MODULE ${KERNELS})
  target_compile_options(${library} PRIVATE ${ARGN})
  # The intrinsics' header takes longer to read than most kernels take to compile.
  target_precompile_headers(${library} PRIVATE npujax/_cpu/vector.h)
  target_link_libraries(${library} PRIVATE entry Threads::Threads)
  install(TARGETS ${library} LIBRARY DESTINATION npujax/_cpu)
endfunction()

# `npujax_instruction_sets` in entry.cc asks the CPU for these same features.
add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
