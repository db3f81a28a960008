add_executable(conformance ${KVATTN_EXAMPLES}/conformance.cpp)
target_link_libraries(conformance PRIVATE kvattn::testing GTest::gtest_main)
