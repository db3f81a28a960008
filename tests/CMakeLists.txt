# kvattn_add_gtest(<name> <command>...)
#
# Runs a GoogleTest program, which by itself would pass if its filter left no test.
function(kvattn_add_gtest name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION " 0 tests from")
endfunction()

add_library(kvattn_test_support OBJECT support/allocations.cpp)
target_include_directories(kvattn_test_support PUBLIC .)
target_link_libraries(kvattn_test_support PUBLIC kvattn_kernels kvattn::testing GTest::gtest_main)
target_compile_definitions(kvattn_test_support INTERFACE
                           KVATTN_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/prompt")

add_subdirectory(system)
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  return()
endif()

# These depend on the kernels, and run for each instruction set.
set(kernel_tests
    attention/float_mode_test.cpp
    attention/known_faults_test.cpp
    attention/matrix_test.cpp
    attention/plan_test.cpp
    attention/prefetch_test.cpp
    attention/property_test.cpp
    attention/relaxed_test.cpp
    attention/sampling_test.cpp
    attention/set_up_test.cpp
    attention/shapes_test.cpp
    attention/small_weights_test.cpp
    cache/page_pool_test.cpp
    format/compact_test.cpp
    format/format_test.cpp
    indexer/scores_test.cpp
    kernel/codec_test.cpp
    kernel/ggml_types_test.cpp
    kernel/load_test.cpp
    kernel/prefetch_queue_test.cpp
    kernel/softmax_test.cpp
    kernel/tile_test.cpp
    prompt/bytes_test.cpp
    prompt/compact_fixture_test.cpp
    prompt/fixture_test.cpp
    prompt/history_fixture_test.cpp
    testing/conformance_test.cpp
    view/external_test.cpp
    view/kernels_test.cpp)
add_executable(kvattn-tests ${kernel_tests})
kvattn_batch(kvattn-tests)
target_link_libraries(kvattn-tests PRIVATE kvattn_test_support)

foreach(isa IN LISTS kvattn_test_isas)
  foreach(shard 0 1 2)  # they take longest, and an odd number deals the slow checks out evenly
    kvattn_add_gtest(library.${isa}.${shard} kvattn-tests --gtest_brief=1)
    set_tests_properties(library.${isa}.${shard} PROPERTIES COST 100 ENVIRONMENT
        "GTEST_TOTAL_SHARDS=3;GTEST_SHARD_INDEX=${shard};KVATTN_ISA=${isa};KVATTN_EXPECTED_ISA=${isa}")
  endforeach()

  add_executable(kvattn-tests-simd-${isa} simd/simd_test.cpp)
  target_link_libraries(kvattn-tests-simd-${isa} PRIVATE kvattn_program GTest::gtest_main)
  kvattn_isa_flags(${isa} flags)
  target_compile_options(kvattn-tests-simd-${isa} PRIVATE ${flags})
  target_compile_definitions(kvattn-tests-simd-${isa} PRIVATE KVATTN_EXPECTED_ISA="${isa}")
  kvattn_add_gtest(simd.${isa} kvattn-tests-simd-${isa} --gtest_brief=1)
endforeach()
if(CMAKE_CROSSCOMPILING)
  return()
endif()
if(amx IN_LIST kvattn_test_isas AND NOT amx IN_LIST kvattn_machine_isas)
  add_subdirectory(amx)
endif()

# All other files named *_test.cpp, but for those of programs that are built apart, run for the best
# instruction set. Optimizing them would cost more time than it saves.
kvattn_glob(sources */*_test.cpp EXCEPT "^(amx|bench|engine|ggml|linking|simd|smoke|system)/")
list(REMOVE_ITEM sources ${kernel_tests})
if(NOT TARGET kvattn_ggml)
  list(FILTER sources EXCLUDE REGEX ggml)
endif()
add_executable(kvattn-tests-caches ${sources})
kvattn_batch(kvattn-tests-caches)
kvattn_dependency(nlohmann_json)
target_link_libraries(kvattn-tests-caches PRIVATE kvattn_test_support nlohmann_json::nlohmann_json
                      kvattn::c kvattn_quick_build)
kvattn_add_gtest(caches kvattn-tests-caches --gtest_brief=1
                 --gtest_filter=-Onnx.*:*Ggml*:FileAccess*)
# They fork often, which is slow in a process that other tests have made large.
kvattn_add_gtest(caches.access kvattn-tests-caches --gtest_brief=1 --gtest_filter=FileAccess*)

set(KVATTN_ONNX_CASES "" CACHE PATH "A folder of ONNX Attention test cases; see docs/testing.md")
target_compile_definitions(kvattn-tests-caches PRIVATE KVATTN_ONNX_CASES="${KVATTN_ONNX_CASES}")
kvattn_add_gtest(onnx kvattn-tests-caches --gtest_filter=Onnx.*)
set_tests_properties(onnx PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")

if(TARGET kvattn_ggml)
  target_link_libraries(kvattn-tests-caches PRIVATE kvattn_ggml)
  foreach(isa IN LISTS kvattn_test_isas)
    kvattn_add_gtest(ggml.${isa} kvattn-tests-caches --gtest_brief=1 --gtest_filter=*Ggml*)
    set_tests_properties(ggml.${isa} PROPERTIES ENVIRONMENT KVATTN_ISA=${isa})
  endforeach()
else()
  add_test(NAME ggml COMMAND ${CMAKE_COMMAND} -E echo "skipped: ggml was not found")
  set_tests_properties(ggml PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
endif()

# What scripts/test.sh --quick builds.
list(TRANSFORM kvattn_test_isas PREPEND kvattn-tests-simd- OUTPUT_VARIABLE simd_tests)
add_custom_target(kvattn-library-tests)
add_dependencies(kvattn-library-tests kvattn-tests kvattn-tests-caches ${simd_tests})

set(includes $<TARGET_PROPERTY:kvattn-tests-caches,INCLUDE_DIRECTORIES>)
set(definitions $<TARGET_PROPERTY:kvattn-tests-caches,COMPILE_DEFINITIONS>)
add_test(NAME manual.cpp COMMAND_EXPAND_LISTS
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/manual/compile.sh ${CMAKE_CXX_COMPILER} -std=c++20
                 ${OpenMP_CXX_FLAGS} "-I$<JOIN:${includes},;-I>" "-D$<JOIN:${definitions},;-D>")
add_test(NAME formats.incomplete COMMAND_EXPAND_LISTS
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/format/incomplete_test.sh ${CMAKE_CXX_COMPILER} -std=c++20
                 "-I$<JOIN:${includes},;-I>")
add_test(NAME include_order COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/include_order.sh)
add_test(NAME portable_headers
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/portable_headers.sh ${CMAKE_CXX_COMPILER})

add_subdirectory(c)
add_subdirectory(fuzz)
if(kvattn_best_isa MATCHES ^avx AND NOT KVATTN_TEST_ISAS STREQUAL best)
  add_subdirectory(linking)
endif()
if(KVATTN_BUILD_TUNER)
  add_subdirectory(bench)
endif()
if(TARGET kvattn-bench)
  add_test(NAME benchmarks.register COMMAND kvattn-bench --benchmark_list_tests)
endif()
if(TARGET kvattn_ggml AND TARGET kvattn-ggml)
  add_subdirectory(ggml)
endif()
if(TARGET kvattn_engine)
  add_subdirectory(engine)
endif()

# Configuring fails if a target that the consumer links is missing.
if(GTest_DIR AND Eigen3_DIR AND xsimd_DIR)
  set(found -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DGTest_DIR=${GTest_DIR}
      -DEigen3_DIR=${Eigen3_DIR} -Dxsimd_DIR=${xsimd_DIR})
  foreach(fetch OFF ON)
    add_test(NAME consumer.fetch_${fetch}
             COMMAND ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_SOURCE_DIR}/consumer -B consumer_${fetch}
                     -DKVATTN_FETCH_TESTING=${fetch} -DKVATTN_FOLDER=${PROJECT_SOURCE_DIR}
                     -DKVATTN_EXAMPLES=${PROJECT_SOURCE_DIR}/examples ${found})
  endforeach()
  if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")  # the manual names x86's kernels
    add_test(NAME manual.cmake
             COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/manual/configure.sh ${CMAKE_COMMAND} ${found})
  endif()
endif()
