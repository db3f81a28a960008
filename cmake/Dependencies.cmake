# Finds each dependency on the system, or else downloads a pinned release.
include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

# For each package: the target that it defines, the oldest version that works, a URL, its SHA-256.
set(kvattn_pin_xsimd xsimd 8.1 https://github.com/xtensor-stack/xsimd/archive/14.2.0.tar.gz
    21e841ab684b05331e81e7f782431753a029ef7b7d9d6d3ddab837e7782a40ee)
set(kvattn_pin_Eigen3 Eigen3::Eigen 3.4
    https://gitlab.com/libeigen/eigen/-/archive/5.0.1/eigen-5.0.1.tar.gz
    e9c326dc8c05cd1e044c71f30f1b2e34a6161a3b6ecf445d56b53ff1669e3dec)
set(kvattn_pin_GTest GTest::gtest 1.11
    https://github.com/google/googletest/archive/refs/tags/v1.18.0.tar.gz
    6e3191c1455468b3fc35a417fb565c1c5071aee1b7e7f85e30cf48a98d37d8b5)
set(kvattn_pin_benchmark benchmark::benchmark 1.6
    https://github.com/google/benchmark/archive/v1.9.5.tar.gz
    9631341c82bac4a288bef951f8b26b41f69021794184ece969f8473977eaa340)
set(kvattn_pin_CLI11 CLI11::CLI11 2.1 https://github.com/CLIUtils/CLI11/archive/v2.7.2.tar.gz
    46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da)
set(kvattn_pin_nlohmann_json nlohmann_json::nlohmann_json 3.10
    https://github.com/nlohmann/json/archive/v3.12.0.tar.gz
    4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)
set(kvattn_pin_RapidJSON RapidJSON 1.1
    https://github.com/Tencent/rapidjson/archive/24b5e7a8b27f42fa16b96fc70aade9106cf7102f.tar.gz
    2d2601a82d2d3b7e143a3c8d43ef616671391034bc46891a9816b79cf2d3e7a8)
set(kvattn_pin_fmt fmt::fmt 8.1 https://github.com/fmtlib/fmt/archive/12.2.0.tar.gz
    8b852bb5aa6e7d8564f9e81394055395dd1d1936d38dfd3a17792a02bebd7af0)
set(kvattn_pin_ggml ggml::ggml 0.9 https://github.com/ggml-org/ggml/archive/refs/tags/v0.25.0.tar.gz
    9ec0856008c30a22026559e36601a88af64b7d5d04e332e0d4542d4285831488)

# Downloads a package. Further arguments go to FetchContent_Declare.
function(kvattn_fetch name)
  list(GET kvattn_pin_${name} 2 url)
  list(GET kvattn_pin_${name} 3 sha256)
  string(TOUPPER ${name} upper)
  if(NOT FETCHCONTENT_SOURCE_DIR_${upper})
    message(NOTICE "kvattn: found no usable ${name}; downloading ${url}")
  endif()
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(BENCHMARK_ENABLE_TESTING OFF)
  set(BENCHMARK_ENABLE_INSTALL OFF)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(${name} URL ${url} URL_HASH SHA256=${sha256} ${ARGN})
  FetchContent_MakeAvailable(${name})
  string(TOLOWER ${name} lower)
  set(kvattn_fetched_dir ${${lower}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

# Looks for a package, unless its target exists. In a parent project, every directory can then link
# the package's targets, such as GTest::gtest_main.
function(kvattn_find name target oldest severity)
  if(TARGET ${target})
    return()
  endif()
  get_directory_property(before IMPORTED_TARGETS)
  # Asking for a version would also reject newer major versions.
  find_package(${name} CONFIG QUIET)
  if(${name}_FOUND AND ${name}_VERSION AND ${name}_VERSION VERSION_LESS oldest)
    message(${severity} "kvattn needs ${name} ${oldest} or later, and found ${${name}_VERSION}. "
                     "To do without that one, pass -DCMAKE_DISABLE_FIND_PACKAGE_${name}=ON.")
  endif()
  if(name STREQUAL RapidJSON AND RapidJSON_FOUND AND NOT TARGET RapidJSON)  # as its last release is
    add_library(RapidJSON INTERFACE IMPORTED)
    target_include_directories(RapidJSON INTERFACE ${RAPIDJSON_INCLUDE_DIRS})
  endif()
  get_directory_property(found IMPORTED_TARGETS)
  list(REMOVE_ITEM found ${before} "")
  if(found)
    set_target_properties(${found} PROPERTIES IMPORTED_GLOBAL TRUE)
  endif()
endfunction()

# Defines the package's target, unless the parent project has. With FETCH off it may stay undefined.
function(kvattn_dependency name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" FETCH "")
  list(GET kvattn_pin_${name} 0 target)
  list(GET kvattn_pin_${name} 1 oldest)
  if(DEFINED arg_FETCH AND NOT arg_FETCH)
    # Last of all, as the parent may yet define the target, which an imported one would hide.
    cmake_language(EVAL CODE "cmake_language(DEFER DIRECTORY [[${CMAKE_SOURCE_DIR}]]
                              CALL kvattn_find ${name} ${target} ${oldest} STATUS)")
    return()
  endif()
  kvattn_find(${name} ${target} ${oldest} FATAL_ERROR)
  if(TARGET ${target})
    return()
  elseif(name MATCHES "^(Eigen3|RapidJSON)$")
    # Only their headers: their own builds would add their tests and libraries to ours.
    kvattn_fetch(${name} SOURCE_SUBDIR none)
    add_library(${target} INTERFACE IMPORTED GLOBAL)
    if(name STREQUAL RapidJSON)
      string(APPEND kvattn_fetched_dir /include)
    endif()
    target_include_directories(${target} INTERFACE ${kvattn_fetched_dir})
  else()
    kvattn_fetch(${name})
  endif()
endfunction()

# Gives xsimd's include directory, or nothing. Debian's target links a library that it lacks.
function(kvattn_find_xsimd result)
  list(GET kvattn_pin_xsimd 1 oldest)
  if(NOT TARGET xsimd)
    find_package(xsimd CONFIG QUIET)
  endif()
  set(directory "")
  if(TARGET xsimd AND NOT (xsimd_VERSION AND xsimd_VERSION VERSION_LESS oldest))
    get_target_property(directory xsimd INTERFACE_INCLUDE_DIRECTORIES)
  endif()
  set(${result} "${directory}" PARENT_SCOPE)
endfunction()
