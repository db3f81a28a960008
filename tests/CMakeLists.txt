set(KVATTN_TEST_ISAS all CACHE STRING
    "The instruction sets to test: all that this machine has, its best, or a list of them")
kvattn_machine_isas(machine_isas)
list(GET machine_isas -1 best_isa)
if(KVATTN_TEST_ISAS STREQUAL all)
  set(isas ${machine_isas})
elseif(KVATTN_TEST_ISAS STREQUAL best)
  set(isas ${best_isa})
else()
  set(isas ${KVATTN_TEST_ISAS})
endif()

add_library(kvattn_test_support OBJECT support/allocations.cpp)
target_include_directories(kvattn_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/bench)
target_link_libraries(kvattn_test_support PUBLIC kvattn_program kvattn::testing GTest::gtest_main)

set(kernels ${PROJECT_SOURCE_DIR}/bench/common/stores.cpp)
set(library_tests
    attention/known_faults_test.cpp
    attention/plan_test.cpp
    attention/shapes_test.cpp
    cache/dense_cache_test.cpp
    cache/memory_test.cpp
    core/half_test.cpp
    core/rows_test.cpp
    format/format_test.cpp
    layout/placement_test.cpp
    simd/simd_test.cpp
    testing/conformance_test.cpp
    testing/reference_test.cpp
    view/external_test.cpp)

foreach(isa IN LISTS isas)
  kvattn_isa_flags(${isa} flags)
  string(REPLACE _vnni "" expected_isa ${isa})
  add_executable(kvattn-tests-${isa} ${kernels} ${library_tests})
  target_link_libraries(kvattn-tests-${isa} PRIVATE kvattn_test_support)
  target_compile_options(kvattn-tests-${isa} PRIVATE ${flags})
  target_compile_definitions(kvattn-tests-${isa} PRIVATE KVATTN_EXPECTED_ISA="${expected_isa}")
  # One file of tests and one of kernels, so that the headers are read twice and not many times.
  set_target_properties(kvattn-tests-${isa} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  add_test(NAME library.${isa} COMMAND kvattn-tests-${isa} --gtest_brief=1)
endforeach()
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(NOT best_isa STREQUAL generic AND KVATTN_TEST_ISAS STREQUAL all)
  add_subdirectory(linking)
endif()
add_subdirectory(bench)
