cmake_minimum_required(VERSION 3.22)
project(kvattn VERSION 0.1.0 DESCRIPTION "KV caches and attention kernels for CPUs" LANGUAGES CXX)

option(KVATTN_BUILD_TUNER "Build kvattn-tune" ${PROJECT_IS_TOP_LEVEL})
option(KVATTN_BUILD_BENCHMARKS "Build kvattn-bench" ${PROJECT_IS_TOP_LEVEL})
option(KVATTN_BUILD_ENGINE "Build kvattn-engine" ${PROJECT_IS_TOP_LEVEL})
option(KVATTN_BUILD_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
if(DEFINED BUILD_TESTING AND NOT BUILD_TESTING)
  set(KVATTN_BUILD_TESTS OFF)
endif()
option(KVATTN_INSTALL "Give kvattn install rules" ${PROJECT_IS_TOP_LEVEL})
option(KVATTN_FETCH_TESTING "Download GoogleTest and Eigen for kvattn::testing if they are missing"
       ${KVATTN_BUILD_TESTS})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/Dependencies.cmake)
include(cmake/Dispatch.cmake)

add_library(kvattn INTERFACE)
add_library(kvattn::kvattn ALIAS kvattn)
target_compile_features(kvattn INTERFACE cxx_std_20)
if(NOT PROJECT_IS_TOP_LEVEL)
  set(system SYSTEM)  # the parent's warnings are for its own code
endif()
target_include_directories(kvattn ${system} INTERFACE
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
kvattn_find_xsimd(xsimd_include_dir)
if(NOT xsimd_include_dir)
  kvattn_fetch(xsimd SOURCE_SUBDIR none)
  set(xsimd_include_dir ${kvattn_fetched_dir}/include)
endif()
target_include_directories(kvattn SYSTEM INTERFACE "$<BUILD_INTERFACE:${xsimd_include_dir}>")

# A project that does not link this target needs neither of its dependencies.
add_library(kvattn_testing INTERFACE)
add_library(kvattn::testing ALIAS kvattn_testing)
kvattn_dependency(Eigen3 FETCH ${KVATTN_FETCH_TESTING})
kvattn_dependency(GTest FETCH ${KVATTN_FETCH_TESTING})
target_link_libraries(kvattn_testing INTERFACE kvattn::kvattn
                      $<BUILD_INTERFACE:Eigen3::Eigen> $<BUILD_INTERFACE:GTest::gtest>)

if(KVATTN_INSTALL)
  include(cmake/Install.cmake)
endif()

if(KVATTN_BUILD_TUNER OR KVATTN_BUILD_BENCHMARKS OR KVATTN_BUILD_ENGINE OR KVATTN_BUILD_TESTS)
  include(cmake/Programs.cmake)
endif()
if(KVATTN_BUILD_TUNER OR KVATTN_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(KVATTN_BUILD_ENGINE)
  add_subdirectory(examples/engine)
endif()
if(KVATTN_BUILD_TESTS)
  enable_testing()
  if(NOT CMAKE_CROSSCOMPILING)
    add_subdirectory(examples)
  endif()
  add_subdirectory(tests)
endif()
