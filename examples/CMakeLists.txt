foreach(example decode own_memory paged shared_prefix two_caches)
  add_executable(example-${example} ${example}.cpp)
  target_link_libraries(example-${example} PRIVATE kvattn_program kvattn_quick_build)
  target_compile_options(example-${example} PRIVATE ${kvattn_native_flag})
  add_test(NAME example.${example} COMMAND example-${example})
endforeach()

add_executable(example-conformance conformance.cpp)
target_link_libraries(example-conformance PRIVATE kvattn_program kvattn::testing GTest::gtest_main
                      kvattn_quick_build)
target_compile_options(example-conformance PRIVATE ${kvattn_native_flag})
add_test(NAME example.conformance COMMAND example-conformance --gtest_brief=1)
