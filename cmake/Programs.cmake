# How the project's own programs are built. None of this reaches a user of the library.
include(CheckCXXCompilerFlag)
include(CheckCXXSourceRuns)

set(CMAKE_OPTIMIZE_DEPENDENCIES ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR "kvattn's programs need OpenMP; with clang, install libomp-dev.")
endif()

# For compiling a file as a user without CMake does.
set(kvattn_user_flags ${PROJECT_SOURCE_DIR}/include ${xsimd_include_dir})
list(TRANSFORM kvattn_user_flags PREPEND -I)
list(APPEND kvattn_user_flags -std=c++20)

option(KVATTN_WERROR "Make warnings errors" OFF)

add_library(kvattn_program INTERFACE)
target_link_libraries(kvattn_program INTERFACE kvattn::kvattn OpenMP::OpenMP_CXX Threads::Threads)
# -O2 is what most users compile with, and what the kernels are tuned for.
target_compile_options(kvattn_program INTERFACE -Wall -Wextra -Wconversion -Wshadow -Wpedantic
                       $<$<BOOL:${KVATTN_WERROR}>:-Werror> $<$<CONFIG:Release>:-O2>)

# For code whose speed does not matter. Link it last, so that its flag wins.
add_library(kvattn_quick_build INTERFACE)
target_compile_options(kvattn_quick_build INTERFACE $<$<CONFIG:Release>:-Og>)

# The x86 instruction sets that have kernels of their own: the flags of each, as CPU features.
set(kvattn_features_avx2 avx2 fma f16c)
set(kvattn_features_avx2_vnni ${kvattn_features_avx2} avxvnni)
set(kvattn_features_avx512 ${kvattn_features_avx2} avx512f avx512bw avx512dq avx512vl)
set(kvattn_features_avx512_vnni ${kvattn_features_avx512} avx512vnni)

function(kvattn_isa_flags isa result)
  list(TRANSFORM kvattn_features_${isa} PREPEND -m OUTPUT_VARIABLE flags)
  set(${result} ${flags} PARENT_SCOPE)
endfunction()

# Lists the instruction sets that this machine runs, the best one last.
function(kvattn_machine_isas result)
  set(found generic)
  set(CMAKE_REQUIRED_FLAGS -march=native)
  foreach(isa avx2 avx2_vnni avx512 avx512_vnni)
    list(TRANSFORM kvattn_features_${isa} TOUPPER OUTPUT_VARIABLE macros)
    list(JOIN macros "__ + __" sum)
    check_cxx_source_runs("int main() { return __${sum}__ ? 0 : 1; }" KVATTN_RUNS_${isa})
    if(KVATTN_RUNS_${isa})
      list(APPEND found ${isa})
    endif()
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

check_cxx_compiler_flag(-march=native KVATTN_HAS_MARCH_NATIVE)
if(KVATTN_HAS_MARCH_NATIVE AND NOT CMAKE_CXX_FLAGS MATCHES "-m(arch|cpu|avx)")
  set(kvattn_native_flag -march=native)
endif()
set(KVATTN_CPU_FLAGS "${kvattn_native_flag}" CACHE STRING
    "The -m flags of the tuner and the benchmarks, or 'best' to share the best tests' kernels")
if(KVATTN_CPU_FLAGS STREQUAL best)
  kvattn_machine_isas(isas)
  list(GET isas -1 isa)
  kvattn_isa_flags(${isa} kvattn_cpu_flags)
else()
  separate_arguments(kvattn_cpu_flags UNIX_COMMAND "${KVATTN_CPU_FLAGS}")
endif()

# Gives a target these flags, and the kernels of every format and layout. Those take longest to
# compile, so targets with the same flags share them.
function(kvattn_link_kernels target)
  string(MAKE_C_IDENTIFIER "kvattn_kernels${ARGN}" kernels)
  if(NOT TARGET ${kernels})
    add_library(${kernels} STATIC ${PROJECT_SOURCE_DIR}/bench/common/stores.cpp)
    target_include_directories(${kernels} PUBLIC ${PROJECT_SOURCE_DIR}/bench)
    target_link_libraries(${kernels} PUBLIC kvattn_program)
    target_compile_options(${kernels} PUBLIC ${ARGN})
    set_target_properties(${kernels} PROPERTIES UNITY_BUILD OFF)
  endif()
  target_link_libraries(${target} PUBLIC ${kernels})
endfunction()
