add_executable(engine_tests ../../../examples/conformance.cpp)
target_link_libraries(engine_tests PRIVATE kvattn::testing GTest::gtest_main)
