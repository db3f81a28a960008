# Only .ci/fuzz.sh builds it, with clang.
add_executable(kvattn-fuzz EXCLUDE_FROM_ALL fuzz.cpp)
target_include_directories(kvattn-fuzz PRIVATE ..)
target_link_libraries(kvattn-fuzz PRIVATE kvattn_kernels)
target_compile_options(kvattn-fuzz PRIVATE -fsanitize=fuzzer)
target_link_options(kvattn-fuzz PRIVATE -fsanitize=fuzzer)
