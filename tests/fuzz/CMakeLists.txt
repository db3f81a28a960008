# Only .ci/fuzz.sh builds these, with clang.
add_compile_options(-fsanitize=fuzzer)
add_link_options(-fsanitize=fuzzer)

add_executable(kvattn-fuzz EXCLUDE_FROM_ALL fuzz.cpp)
target_include_directories(kvattn-fuzz PRIVATE ..)
target_link_libraries(kvattn-fuzz PRIVATE kvattn_kernels)

if(KVATTN_BUILD_TUNER)
  # The reader is compiled again, as libFuzzer must see its branches. It is linted once.
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/bench/tune/config/*.cpp)
  add_library(kvattn_fuzzed_reader OBJECT EXCLUDE_FROM_ALL ${sources}
              ${PROJECT_SOURCE_DIR}/bench/tune/model.cpp)
  set_target_properties(kvattn_fuzzed_reader PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                        EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(kvattn_fuzzed_reader PUBLIC kvattn_bench_common
                        PRIVATE nlohmann_json::nlohmann_json RapidJSON)
  add_executable(kvattn-fuzz-model-config EXCLUDE_FROM_ALL model_config.cpp)
  target_link_libraries(kvattn-fuzz-model-config PRIVATE kvattn_fuzzed_reader)
endif()
