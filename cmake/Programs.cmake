# How the tuner, the benchmarks, the example engine and the tests are built.
include(CheckCXXCompilerFlag)

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Other systems have tests/system alone, and a cross build for Linux the kernels' tests too.
if(KVATTN_BUILD_TESTS AND CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT CMAKE_CROSSCOMPILING)
  set(kvattn_has_all_tests ON)
endif()
option(KVATTN_TEST_EXAMPLES "Build and run the small examples with the tests" ON)

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX QUIET)
if(NOT OpenMP_CXX_FOUND AND (KVATTN_BUILD_BENCHMARKS OR KVATTN_BUILD_ENGINE OR kvattn_has_all_tests))
  message(FATAL_ERROR "kvattn's benchmarks, example engine and tests need OpenMP; with clang, install "
                      "libomp-dev. The tuner does not: use the preset `tune`.")
endif()

# For compiling a file as a user without CMake does.
set(kvattn_user_flags ${PROJECT_SOURCE_DIR}/include ${xsimd_include_dir})
list(TRANSFORM kvattn_user_flags PREPEND -I)
list(APPEND kvattn_user_flags -std=c++20)

add_library(kvattn_program INTERFACE)
target_link_libraries(kvattn_program INTERFACE kvattn::kvattn kvattn_warnings Threads::Threads
                      $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_options(kvattn_program INTERFACE -Wa,-mbig-obj)  # a unity build has many sections
endif()
# -O2 is what most users compile with, and what the kernels are tuned for.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# For code whose speed matters little.
add_library(kvattn_quick_build INTERFACE)
target_compile_options(kvattn_quick_build INTERFACE $<$<CONFIG:Release>:-Og>)

option(KVATTN_PORTABLE "Build the programs for every CPU, and not just this one" OFF)
check_cxx_compiler_flag(-march=native KVATTN_HAS_MARCH_NATIVE)
if(KVATTN_HAS_MARCH_NATIVE AND NOT KVATTN_PORTABLE AND NOT CMAKE_CROSSCOMPILING
   AND NOT CMAKE_CXX_FLAGS MATCHES "-m(arch|cpu|avx)")
  set(kvattn_native_flag -march=native)
endif()
set(KVATTN_CPU_FLAGS "${kvattn_native_flag}" CACHE STRING
    "The -m flags of the tuner, the benchmarks and the engine")
separate_arguments(kvattn_cpu_flags UNIX_COMMAND "${KVATTN_CPU_FLAGS}")

# The instruction sets that this machine runs, the best one last. An emulator runs them all.
kvattn_isas(kvattn_machine_isas)
if(NOT CMAKE_CROSSCOMPILING)
  try_run(failed built ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_LIST_DIR}/machine_isas.cpp
          CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR}/include CXX_STANDARD 20
          COMPILE_OUTPUT_VARIABLE log RUN_OUTPUT_VARIABLE kvattn_machine_isas)
  if(NOT built OR failed)
    message(FATAL_ERROR "kvattn cannot ask this CPU for its instruction sets:\n${log}")
  endif()
  string(REGEX MATCHALL "[^\r\n]+" kvattn_machine_isas "${kvattn_machine_isas}")
endif()
list(GET kvattn_machine_isas -1 kvattn_best_isa)

set(KVATTN_TEST_ISAS all CACHE STRING
    "The instruction sets to test: all, best, a list, or nothing for the plainest and the best")
if(KVATTN_TEST_ISAS STREQUAL all)
  set(kvattn_test_isas ${kvattn_machine_isas})
elseif(KVATTN_TEST_ISAS STREQUAL "")
  list(GET kvattn_machine_isas 0 -1 kvattn_test_isas)
  list(REMOVE_DUPLICATES kvattn_test_isas)
elseif(KVATTN_TEST_ISAS STREQUAL best)
  set(kvattn_test_isas ${kvattn_best_isa})
else()
  set(kvattn_test_isas ${KVATTN_TEST_ISAS})
endif()
set(KVATTN_TESTED_ISAS "${kvattn_test_isas}" CACHE INTERNAL "For scripts to read")

# The kernels of every format and layout take longest to compile, so all programs share them. With
# tests, which run each instruction set in turn, they are those of src/.
if(KVATTN_PORTABLE OR KVATTN_BUILD_TESTS)
  add_library(kvattn_kernels INTERFACE)
  target_link_libraries(kvattn_kernels INTERFACE kvattn_dispatch kvattn_program)
else()
  add_library(kvattn_kernels STATIC ${PROJECT_SOURCE_DIR}/bench/common/stores.cpp)
  target_compile_options(kvattn_kernels PRIVATE ${kvattn_cpu_flags})
  target_include_directories(kvattn_kernels PRIVATE ${PROJECT_SOURCE_DIR}/bench)
  target_link_libraries(kvattn_kernels PUBLIC kvattn_program)
endif()
target_include_directories(kvattn_kernels INTERFACE ${PROJECT_SOURCE_DIR}/bench)

# ggml is optional. Only its core and its CPU backend are taken, as its own package asks for all.
find_path(KVATTN_GGML_INCLUDE_DIR ggml-cpu.h HINTS ${KVATTN_GGML_DIR}/include)
if(NOT KVATTN_BUILD_TESTS)
  # A benchmark needs ggml built for this CPU, and ollama ships such builds. These are its
  # names for them; any other instruction set takes that of an earlier one.
  set(variant_avx2 haswell)
  set(variant_avx2_vnni alderlake)
  set(variant_avx512 skylakex)
  set(variant_avx512_vnni icelake)
  set(variant "")
  foreach(isa IN LISTS kvattn_machine_isas)
    if(DEFINED variant_${isa})
      set(variant ${variant_${isa}})
    endif()
  endforeach()
  find_library(KVATTN_GGML_CPU ggml-cpu-${variant} HINTS ${KVATTN_GGML_DIR}/lib/ollama)
endif()
find_library(KVATTN_GGML_CPU ggml-cpu HINTS ${KVATTN_GGML_DIR}/lib)
cmake_path(GET KVATTN_GGML_CPU PARENT_PATH beside)
find_library(KVATTN_GGML_BASE ggml-base HINTS ${beside})
if(KVATTN_GGML_INCLUDE_DIR AND KVATTN_GGML_BASE AND KVATTN_GGML_CPU)
  add_library(kvattn_ggml INTERFACE)
  target_include_directories(kvattn_ggml SYSTEM INTERFACE ${KVATTN_GGML_INCLUDE_DIR})
  target_compile_definitions(kvattn_ggml INTERFACE KVATTN_HAS_GGML)
  target_link_libraries(kvattn_ggml INTERFACE ${KVATTN_GGML_CPU} ${KVATTN_GGML_BASE})
endif()
