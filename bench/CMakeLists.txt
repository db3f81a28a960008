kvattn_dependency(Eigen3)
kvattn_dependency(fmt)

add_library(kvattn_bench_common STATIC
            common/candidate.cpp common/inputs.cpp common/machine.cpp common/read_limit.cpp
            common/stores.cpp common/timing.cpp common/workload.cpp)
target_include_directories(kvattn_bench_common PUBLIC .)
target_link_libraries(kvattn_bench_common PUBLIC kvattn_program Eigen3::Eigen fmt::fmt)
target_compile_options(kvattn_bench_common PUBLIC ${kvattn_cpu_flags})
# Eigen then takes its packing buffers from the stack, and leaves the threads to us.
target_compile_definitions(kvattn_bench_common PUBLIC
                           EIGEN_STACK_ALLOCATION_LIMIT=1048576 EIGEN_DONT_PARALLELIZE)

# Reading the headers takes longer than compiling most of these files.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set_target_properties(kvattn_bench_common PROPERTIES UNITY_BUILD ON)
set_source_files_properties(common/stores.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(KVATTN_BUILD_TUNER)
  kvattn_dependency(CLI11)
  kvattn_dependency(nlohmann_json)
  # Objects, so that a build need not wait for the kernels before it starts on them.
  add_library(kvattn_tuner OBJECT
              tune/advice.cpp tune/arguments.cpp tune/chart.cpp tune/choices.cpp tune/json.cpp
              tune/model_config.cpp tune/report.cpp tune/search.cpp)
  target_link_libraries(kvattn_tuner PUBLIC kvattn_bench_common CLI11::CLI11
                        nlohmann_json::nlohmann_json)
  # Nothing in them is timed.
  target_compile_options(kvattn_tuner PRIVATE $<$<CONFIG:Release>:-O0>)
  add_executable(kvattn-tune tune/main.cpp)
  target_link_libraries(kvattn-tune PRIVATE kvattn_tuner)
endif()

if(KVATTN_BUILD_BENCHMARKS)
  kvattn_dependency(benchmark)
  add_executable(kvattn-bench suite/costs.cpp suite/decode.cpp suite/eigen_baseline.cpp
                 suite/main.cpp)
  target_link_libraries(kvattn-bench PRIVATE kvattn_bench_common benchmark::benchmark)
  list(TRANSFORM xsimd_include_dir PREPEND -I OUTPUT_VARIABLE include_flags)
  list(JOIN include_flags " " include_flags)
  string(JOIN " " compile ${CMAKE_CXX_COMPILER} -std=c++20 -O2 ${KVATTN_CPU_FLAGS}
         ${OpenMP_CXX_FLAGS} -I'${PROJECT_SOURCE_DIR}/include' ${include_flags}
         -c '${PROJECT_SOURCE_DIR}/examples/decode.cpp' -o '${PROJECT_BINARY_DIR}/decode.o')
  target_compile_definitions(kvattn-bench PRIVATE KVATTN_COMPILE_EXAMPLE="${compile}")
endif()
