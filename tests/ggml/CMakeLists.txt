# The preloaded library, on the ggml that CMake found. .ci/llama.sh and .ci/programs.sh have the rest.
add_executable(kvattn-plain-program plain_program.cpp)
target_include_directories(kvattn-plain-program SYSTEM PRIVATE ${KVATTN_GGML_INCLUDE_DIR})
target_link_libraries(kvattn-plain-program PRIVATE kvattn::kvattn kvattn_warnings ${CMAKE_DL_LIBS})

kvattn_glob(sources *_test.cpp)
add_executable(kvattn-tests-preload ${sources})
kvattn_batch(kvattn-tests-preload)
target_link_libraries(kvattn-tests-preload PRIVATE kvattn_kernels kvattn::testing kvattn_ggml
                      GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(kvattn-tests-preload kvattn-ggml)

set(launcher ${PROJECT_BINARY_DIR}/kvattn-ggml)
if(kvattn_best_isa STREQUAL generic)
  return()  # it takes nothing there
endif()
kvattn_add_gtest(preload.nodes ${launcher} $<TARGET_FILE:kvattn-tests-preload> --gtest_brief=1)

# Sparse models' nodes are newer than that ggml may be.
add_library(newer_ggml MODULE newer_ggml.cpp)
target_compile_features(newer_ggml PRIVATE cxx_std_20)
target_compile_options(newer_ggml PRIVATE -fno-sanitize=all)  # like ggml, which gets ops as ints
target_link_libraries(newer_ggml PRIVATE kvattn_ggml ${CMAKE_DL_LIBS})
target_link_options(newer_ggml PRIVATE LINKER:--no-as-needed)
add_dependencies(kvattn-tests-preload newer_ggml)
# The paths are relative, as LD_PRELOAD takes none with a space.
set(with_newer "LD_PRELOAD=./libkvattn-ggml.so:./tests/ggml/libnewer_ggml.so")
kvattn_add_gtest(preload.sparse env ${with_newer} $<TARGET_FILE:kvattn-tests-preload> --gtest_brief=1
                 --gtest_filter=Sparse.*:Indexer.*)
set_tests_properties(preload.sparse PROPERTIES WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
                     FAIL_REGULAR_EXPRESSION " 0 tests from;SKIPPED")

# A sanitizer has its own malloc, and a library that needs its runtime cannot enter other programs.
if(CMAKE_CXX_FLAGS MATCHES sanitize)
  # LLVM's OpenMP runtime keeps some memory of each thread that called ggml and has ended.
  set(leaks ${CMAKE_CURRENT_BINARY_DIR}/leaks.txt)
  file(WRITE ${leaks} "leak:libomp.so\n")
  set_tests_properties(preload.nodes preload.sparse
                       PROPERTIES ENVIRONMENT "LSAN_OPTIONS=suppressions='${leaks}'")
  return()
endif()
target_compile_definitions(kvattn-tests-preload PRIVATE KVATTN_COUNTS_ALLOCATIONS)
add_test(NAME preload.launcher
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/launcher_test.sh ${launcher}
                 $<TARGET_FILE:kvattn-tests-preload>)

# For the tests in programs/. kvattn finds the rest of ggml among the libraries that this needs.
add_library(strange_ggml MODULE strange_ggml.cpp)
target_compile_features(strange_ggml PRIVATE cxx_std_20)
target_link_libraries(strange_ggml PRIVATE kvattn_ggml ${CMAKE_DL_LIBS})
target_link_options(strange_ggml PRIVATE LINKER:--no-as-needed)
