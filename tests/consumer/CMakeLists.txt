# An engine that uses kvattn, with its tests in another folder. .ci/package.sh builds it outside
# the tree. kvattn comes from KVATTN_GIT or KVATTN_FOLDER, or else from an installed package.
cmake_minimum_required(VERSION 3.22)
project(engine CXX)

if(KVATTN_GIT)
  include(FetchContent)
  FetchContent_Declare(kvattn GIT_REPOSITORY ${KVATTN_GIT} GIT_TAG ${KVATTN_COMMIT})
  FetchContent_MakeAvailable(kvattn)
elseif(KVATTN_FOLDER)
  add_subdirectory(${KVATTN_FOLDER} kvattn)
else()
  find_package(kvattn 0.2 REQUIRED)
endif()

if(KVATTN_GIT OR KVATTN_FOLDER)
  get_directory_property(targets DIRECTORY ${kvattn_SOURCE_DIR} BUILDSYSTEM_TARGETS)
  get_directory_property(folders DIRECTORY ${kvattn_SOURCE_DIR} SUBDIRECTORIES)
  get_directory_property(tests DIRECTORY ${kvattn_SOURCE_DIR} TESTS)
  get_target_property(options kvattn::kvattn INTERFACE_COMPILE_OPTIONS)
  # The C library is there to be linked, and is compiled only then.
  get_target_property(c_folder kvattn::c SOURCE_DIR)
  get_directory_property(is_on_request DIRECTORY ${c_folder} EXCLUDE_FROM_ALL)
  if(is_on_request)
    list(REMOVE_ITEM folders ${c_folder})
  endif()
  if(NOT targets STREQUAL "kvattn;kvattn_testing" OR folders OR tests OR options OR CMAKE_BUILD_TYPE)
    message(FATAL_ERROR "kvattn added to its parent: ${targets} ${folders} ${tests} ${options} "
                        "${CMAKE_BUILD_TYPE}")
  endif()
endif()

if(ENGINE_ISAS)
  kvattn_add_dispatch(kernels ISAS ${ENGINE_ISAS} PRECISIONS u8 u4)
else()
  add_library(kernels INTERFACE)
  target_link_libraries(kernels INTERFACE kvattn::kvattn)
endif()

find_package(OpenMP REQUIRED)
link_libraries(kernels OpenMP::OpenMP_CXX)
add_executable(decode ${KVATTN_EXAMPLES}/decode.cpp)
add_subdirectory(tests)
