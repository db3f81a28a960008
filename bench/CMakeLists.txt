kvattn_dependency(Eigen3)
kvattn_dependency(fmt)
set(fmt_target fmt::fmt)
if(CMAKE_CROSSCOMPILING OR KVATTN_PORTABLE)  # a program for another machine cannot use this one's
  set(fmt_target fmt::fmt-header-only)
endif()

# The files of common/, as a library on those kernels.
function(kvattn_add_bench_common name)
  kvattn_glob(sources common/*.cpp EXCEPT "/(machine_|stores)")
  add_library(${name} STATIC ${sources})
  if(WIN32)
    target_sources(${name} PRIVATE common/machine_windows.cpp)
    set_source_files_properties(common/machine_windows.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  elseif(APPLE)
    target_sources(${name} PRIVATE common/machine_macos.cpp common/machine_posix.cpp)
  else()
    target_sources(${name} PRIVATE common/machine_linux.cpp common/machine_posix.cpp)
  endif()
  kvattn_batch(${name})
  target_include_directories(${name} PUBLIC .)
  target_link_libraries(${name} PUBLIC ${ARGN} Eigen3::Eigen ${fmt_target})
  # Eigen then takes its packing buffers from the stack, and leaves the threads to us.
  target_compile_definitions(${name} PUBLIC
                             EIGEN_STACK_ALLOCATION_LIMIT=1048576 EIGEN_DONT_PARALLELIZE)
endfunction()

kvattn_add_bench_common(kvattn_bench_common kvattn_kernels)
target_compile_options(kvattn_bench_common PUBLIC ${kvattn_cpu_flags})

# A tuner with the kernels of one instruction set compares the sets through a second program. That
# has only the precisions of common/set_trial.cpp, and `generic` only if the CPU runs nothing else.
function(kvattn_add_sets_program)
  set(isas ${kvattn_machine_isas})
  if(NOT kvattn_best_isa STREQUAL generic)
    list(REMOVE_ITEM isas generic)
  endif()
  kvattn_add_dispatch(kvattn_sets_kernels ISAS ${isas} PRECISIONS bf16 u8)
  kvattn_add_bench_common(kvattn_sets_common kvattn_sets_kernels kvattn_program)
  add_executable(kvattn-tune-sets tune/sets/main.cpp)
  target_link_libraries(kvattn-tune-sets PRIVATE kvattn_sets_common)
  add_dependencies(kvattn-tune kvattn-tune-sets)
  target_compile_definitions(kvattn_tuner PRIVATE
                             KVATTN_SETS_PROGRAM="kvattn-tune-sets${CMAKE_EXECUTABLE_SUFFIX}")
  if(KVATTN_INSTALL)
    install(TARGETS kvattn-tune-sets)
  endif()
endfunction()

if(KVATTN_BUILD_TUNER)
  kvattn_dependency(CLI11)
  kvattn_dependency(nlohmann_json)
  kvattn_dependency(RapidJSON)
  # Objects, so that a build need not wait for the kernels before it starts on them.
  kvattn_glob(sources tune/*.cpp tune/*/*.cpp EXCEPT /main.cpp)
  add_library(kvattn_tuner OBJECT ${sources})
  kvattn_batch(kvattn_tuner)
  target_link_libraries(kvattn_tuner PUBLIC kvattn_bench_common CLI11::CLI11
                        nlohmann_json::nlohmann_json PRIVATE RapidJSON)
  # Nothing in them is timed. Unoptimized, g++ 15 would add assertions, with its headers' paths.
  target_compile_options(kvattn_tuner PRIVATE "$<$<CONFIG:Release>:-O0;-D_GLIBCXX_NO_ASSERTIONS>")
  target_compile_definitions(kvattn_tuner PRIVATE KVATTN_VERSION="${PROJECT_VERSION}"
                             KVATTN_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  add_executable(kvattn-tune tune/main.cpp)
  target_link_libraries(kvattn-tune PRIVATE kvattn_tuner)
  if(NOT KVATTN_PORTABLE AND NOT KVATTN_BUILD_TESTS)
    kvattn_add_sets_program()
  endif()
  if(SKBUILD)
    install(TARGETS kvattn-tune DESTINATION ${SKBUILD_SCRIPTS_DIR})
  elseif(KVATTN_INSTALL)
    install(TARGETS kvattn-tune)
  endif()
endif()

if(KVATTN_BUILD_BENCHMARKS)
  kvattn_dependency(benchmark)
  add_library(kvattn_bench_dispatched STATIC suite/c_step.cpp suite/dispatched.cpp)
  target_include_directories(kvattn_bench_dispatched PRIVATE .)
  target_link_libraries(kvattn_bench_dispatched PRIVATE kvattn_program kvattn_dispatch kvattn::c
                        benchmark::benchmark)
  kvattn_glob(sources suite/*.cpp EXCEPT "/(c_step|dispatched|ggml).cpp")
  add_executable(kvattn-bench ${sources})
  if(TARGET kvattn_ggml)
    target_sources(kvattn-bench PRIVATE suite/ggml.cpp)
  endif()
  kvattn_batch(kvattn-bench)
  target_link_libraries(kvattn-bench PRIVATE kvattn_bench_common kvattn_bench_dispatched
                        benchmark::benchmark $<TARGET_NAME_IF_EXISTS:kvattn_ggml>)
  set(compile ${CMAKE_CXX_COMPILER} ${kvattn_user_flags} -O2 ${kvattn_cpu_flags} ${OpenMP_CXX_FLAGS}
      -c ${PROJECT_SOURCE_DIR}/examples/decode.cpp -o ${PROJECT_BINARY_DIR}/decode.o)
  list(JOIN compile "' '" compile)
  target_compile_definitions(kvattn-bench PRIVATE KVATTN_COMPILE_EXAMPLE="'${compile}'")
endif()
