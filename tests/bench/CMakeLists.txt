kvattn_glob(sources *_test.cpp)
add_executable(kvattn-tests-tuner ${sources})
kvattn_batch(kvattn-tests-tuner)
target_compile_definitions(kvattn-tests-tuner
                           PRIVATE "KVATTN_CONFIGS=\"${PROJECT_SOURCE_DIR}/examples/configs\"")
target_link_libraries(kvattn-tests-tuner PRIVATE kvattn_tuner GTest::gmock GTest::gtest_main)
target_compile_options(kvattn-tests-tuner PRIVATE $<$<CONFIG:Release>:-O0>)
kvattn_add_gtest(tuner.parts kvattn-tests-tuner --gtest_brief=1)

add_test(NAME tuner.program
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/program_test.sh $<TARGET_FILE:kvattn-tune>
                 ${CMAKE_CXX_COMPILER} ${kvattn_user_flags})
